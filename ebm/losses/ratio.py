"""Ratio matching for binary data (Hyvärinen 2007)."""

import torch
from torch import Tensor

from ebm.arguments import wanted
from ebm.derivatives import EnergyFunction, axes, energy
from ebm.distributions.bernoulli import BitMixture
from ebm.errors import EBMError
from ebm.losses.objective import Objective
from ebm.losses.persistent import ContrastiveDivergence
from ebm.losses.ranking import ranking_loss
from ebm.tensors import generator_for, is_count

MOST_FLIPS, DRAWS_A_ROW, MOST_CHAIN_STEPS = 100, 8, 16


class RatioMatching(Objective):
    """The mean of Σⱼ sigmoid(E(x) − E(x with bit j flipped))², for x of zeros and ones.

    All the flips go through the network in one batch. Given `flips`, each row gets only that many,
    evenly spaced from a random start, which is unbiased for the same value.

    Flips cannot compare rows that are many bits apart, such as two categories of a one-hot code. So
    `prepare` takes a mixture q, and adds `contrast` times two terms. One is the ranking form of NCE
    (Ma and Collins 2018): the mean of softplus(log Σ w(draws of q) − log w(x)), w = exp(−E) / q.
    The other is contrastive divergence, whose chains find and fill wells that q never reaches.
    """

    suits = ("binary",)
    takes_noise = needs_curvature = False
    samples = True

    def __init__(self, flips: int | None = None, contrast: float = 1.0) -> None:
        super().__init__()
        if flips is not None and not is_count(flips):
            raise EBMError(f"flips must be a positive integer, not {flips!r}.")
        if not contrast >= 0:
            raise EBMError(f"contrast must not be negative, as {contrast!r} is.")
        self.flips, self.contrast = flips, contrast
        self.mixture: BitMixture | None = None
        self.persistent = ContrastiveDivergence()

    def prepare(self, mixture: BitMixture, batch_size: int) -> None:
        self.flips, self.mixture = self.flips or MOST_FLIPS, mixture
        self.persistent.steps = min(MOST_CHAIN_STEPS, 1 + mixture.dim // 4)
        self.persistent.prepare(mixture, batch_size)

    def forward(self, net: EnergyFunction, x: Tensor, context: Tensor | None = None) -> Tensor:
        conditional = context is not None and wanted(net).context
        d = x[0].numel()
        count = min(self.flips or d, d)
        if count == d:
            masks = axes(x)
        else:
            starts = torch.randint(d, (len(x),), device=x.device)
            bits = (starts + torch.arange(count, device=x.device)[:, None] * d // count) % d
            masks = x.new_zeros(count, len(x), d).scatter_(2, bits[..., None], 1).view(-1, *x.shape)
        # Each row's flips are a whole batch apart, so they meet the same member of an ensemble.
        rows = torch.cat([x, (x - masks).abs().flatten(0, 1)])
        energies = energy(net, rows, None, context).view(-1, len(x))
        local = (energies[0] - energies[1:]).sigmoid().square().mean() * d
        if self.mixture is None or not self.contrast or conditional:  # its draws have no context
            return local
        self.mixture = mixture = self.mixture.to(x.device)
        drawn = mixture.sample(DRAWS_A_ROW * len(x), generator_for(None, device=x.device))
        ranking = ranking_loss(mixture(x) - energies[0], mixture(drawn) - energy(net, drawn))
        return local + self.contrast * (ranking + self.persistent(net, x))
