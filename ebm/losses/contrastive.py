"""Noise-contrastive estimation and its kin in the Bregman family (Gutmann and Hirayama 2011)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ebm.arguments import wanted
from ebm.derivatives import EnergyFunction, energy
from ebm.distributions.gmm import GMM
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed
from ebm.errors import EBMError
from ebm.losses.objective import Objective
from ebm.tensors import generator_for, is_count

STEEPEST = 10.0


def _exp(a: Tensor) -> Tensor:
    """Continued along its tangent, so that one wild ratio cannot overflow."""
    return a.clamp(max=STEEPEST).exp() * (1 + (a - STEEPEST).clamp(min=0))


# For each convex Ψ: rΨ′(r) − Ψ(r) and −Ψ′(r), as functions of a = log r.
GENERATORS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "logistic": (softplus, lambda a: softplus(-a)),  # Ψ = r log r − (1 + r) log(1 + r)
    "kl": (_exp, torch.neg),  # Ψ = r log r − r: likelihood, with Z by importance sampling
    "hellinger": (lambda a: _exp(a / 2), lambda a: _exp(-a / 2)),  # Ψ = −2√r
}


class NoiseContrastive(Objective):
    """ν · mean over noise of (rΨ′ − Ψ)(r) − mean over data of Ψ′(r), where r = exp(−E − c) / νq.

    This is a Bregman divergence between r and its true value, less a constant, so E + c tends to
    −log p and the parameter c, `log_z`, to the normaliser: optimise it with the network's own. q is
    the mixture `noise`, by default one fitted to the first rows seen, and ν is `ratio`.
    """

    suits = ("real",)
    takes_noise = needs_curvature = False
    samples = True

    def __init__(
        self, generator: str = "logistic", ratio: int = 2, noise: Mixture | None = None
    ) -> None:
        super().__init__()
        if generator not in GENERATORS:
            raise EBMError(f"Unknown generator {generator!r}; choose from {', '.join(GENERATORS)}.")
        if not is_count(ratio):
            raise EBMError(f"ratio must be a positive integer, not {ratio!r}.")
        self.generator, self.ratio, self.noise = generator, ratio, noise
        self.log_z = nn.Parameter(torch.zeros(()))

    def prepare(self, mixture: Mixture, batch_size: int) -> None:
        self.noise = self.noise or mixture
        self.log_z.data.fill_(mixture.dim / 2 * math.log(2 * math.pi))  # of a unit Gaussian

    def forward(self, net: EnergyFunction, x: Tensor, context: Tensor | None = None) -> Tensor:
        if context is not None and wanted(net).context:
            raise EBMError("loss=nce learns one normaliser, and each context needs its own.")
        self.noise = (self.noise or GMM(max_components=8).fit(x.flatten(1)).mixture_).to(x.device)
        noise = HeavyTailed(self.noise)  # its heavy tails let the loss see beyond the data
        drawn = noise.sample(self.ratio * len(x), generator_for(None, device=x.device)).to(x)
        rows = torch.cat([x, drawn.view(-1, *x.shape[1:])])
        a = noise(rows.detach().flatten(1)) - energy(net, rows) - self.log_z - math.log(self.ratio)
        on_noise, on_data = GENERATORS[self.generator]
        return self.ratio * on_noise(a[len(x) :]).mean() + on_data(a[: len(x)]).mean()
