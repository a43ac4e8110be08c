"""The sampler for binary tables."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.distributions.proposal import bridge
from ebm.errors import EBMError
from ebm.samplers.chains import Mover, anneal, resample
from ebm.samplers.flips import GibbsFlip, InformedFlip, WithPairs
from ebm.samplers.jump import Jump
from ebm.samplers.strategies import Target, in_crowds
from ebm.tensors import is_count

TEMPERATURES, JUMPS, TRIES, MOST_FLIPS = 32, 8, 4, 256


@dataclass(frozen=True)
class Gibbs:
    """Temper from a Bernoulli mixture to the energy, resampling on the way, then flip bits.

    Each of the two stages makes `sweeps` proposals for every column up to 256, by `InformedFlip`
    or, without `informed`, by plain Gibbs updates. Global jumps part the copies left by resampling.
    """

    sweeps: int = 2
    informed: bool = True

    def __post_init__(self) -> None:
        if not is_count(self.sweeps):
            raise EBMError(f"sweeps must be a positive integer, not {self.sweeps!r}.")

    @torch.no_grad()
    def draw(self, target: Target, n: int, generator: torch.Generator) -> Tensor:
        energy, mixture, _ = target
        mover = Mover(WithPairs(InformedFlip() if self.informed else GibbsFlip()), generator)
        flips, path = (
            self.sweeps * min(mixture.dim, MOST_FLIPS),
            bridge(mixture, energy, TEMPERATURES),
        )

        def crowd(size: int) -> Tensor:
            start, moves = mixture.sample(size, generator), math.ceil(flips / TEMPERATURES)
            state, log_weights = anneal(path, start, mover, moves, resampling=True)
            state = state.take(resample(log_weights, size, generator))
            for _ in range(JUMPS):
                state = Jump(mixture, TRIES).step(energy, state, generator)
                for _ in range(math.ceil(flips / JUMPS)):
                    state = mover.move(energy, state)
            return state.x

        return in_crowds(crowd, n, mixture.dim)
