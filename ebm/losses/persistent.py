"""Persistent contrastive divergence (Tieleman 2008)."""

import torch
from torch import Tensor

from ebm.arguments import wanted
from ebm.derivatives import EnergyFunction, energy
from ebm.distributions.bernoulli import BitMixture
from ebm.distributions.mixture import Mixture
from ebm.distributions.proposal import HeavyTailed, Proposal
from ebm.errors import EBMError
from ebm.losses.objective import Objective
from ebm.operations import flattened
from ebm.samplers.chains import LARGEST_STEP, jitter
from ebm.samplers.flips import WithPairs
from ebm.samplers.jump import Jump
from ebm.samplers.mala import MALA
from ebm.samplers.state import State
from ebm.tensors import generator_for, is_count

TUNING_GAIN = 0.1


def _proposal(mixture: Mixture | BitMixture) -> Proposal:
    return mixture if isinstance(mixture, BitMixture) else HeavyTailed(mixture)


class ContrastiveDivergence(Objective):
    """Mean E over the data less mean E over chains that follow the model.

    Its gradient is that of the negative log-likelihood, as far as the chains keep up. Each call
    moves them `steps` MALA steps. After `prepare` they also try a jump to a draw from the mixture,
    without which separate modes would keep whatever share of chains they started with. With a
    mixture of bits, the steps are flips.
    """

    suits = ("real",)
    takes_noise = needs_curvature = False
    samples = True
    chains: Tensor
    step_size: Tensor

    def __init__(self, steps: int = 2) -> None:
        super().__init__()
        if not is_count(steps):
            raise EBMError(f"steps must be a positive integer, not {steps!r}.")
        self.steps = steps
        self.mixture: Mixture | BitMixture | None = None
        self.register_buffer("chains", torch.empty(0))
        self.register_buffer("step_size", torch.tensor(0.5))

    def prepare(self, mixture: Mixture | BitMixture, batch_size: int) -> None:
        # Never training rows: a chain that had not moved would put one in the checkpoint.
        self.mixture, self.chains = mixture, _proposal(mixture).sample(batch_size, generator_for(0))

    def forward(self, net: EnergyFunction, x: Tensor, context: Tensor | None = None) -> Tensor:
        if context is not None and wanted(net).context:
            raise EBMError("loss=cd keeps its chains between batches, so it takes no context.")
        if not len(self.chains):
            self.chains = torch.randn_like(x).flatten(1)
        flat = flattened(net, x.shape[1:])
        with torch.no_grad():
            generator = generator_for(None, device=x.device)
            kernel = WithPairs() if isinstance(self.mixture, BitMixture) else MALA()
            state, size = State.at(flat, self.chains.to(x)), self.step_size.to(x)
            if self.mixture:
                self.mixture = self.mixture.to(x.device)
                state = Jump(_proposal(self.mixture)).step(flat, state, generator)
            for _ in range(self.steps):
                # As `Mover` does, but the step stays on the device.
                sizes = size * jitter(state.value, generator)
                state, accepted = kernel.step(flat, state, sizes, generator)
                size = size * (TUNING_GAIN * (accepted.mean() - kernel.target_acceptance)).exp()
            self.chains, self.step_size = state.x, size.clamp(max=LARGEST_STEP)
        return energy(net, x).mean() - energy(flat, self.chains).mean()
