"""The probability-flow ODE dy/dσ = σ∇E(y, σ), which carries each noise level to the next."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction, derivatives
from ebm.errors import EBMError
from ebm.operations import Bound, flattened
from ebm.samplers.chains import Mover
from ebm.samplers.mala import MALA
from ebm.samplers.state import State
from ebm.tensors import is_count, normal_like

CROWDING = 7  # levels are even in σ^(1/7), as in Karras et al. 2022


def levels(ends: tuple[float, float], count: int) -> list[float]:
    """From the top of the ladder to its bottom."""
    low, high = (sigma ** (1 / CROWDING) for sigma in ends)
    return [(high + (low - high) * i / (count - 1)) ** CROWDING for i in range(count)]


def denoised(net: EnergyFunction, y: Tensor, sigma: float | Tensor) -> Tensor:
    """Tweedie's formula: the posterior mean of the clean rows is y − σ²∇E."""
    sigmas = torch.as_tensor(sigma).to(y).expand(len(y))
    return y - sigmas.view(-1, *[1] * (y.ndim - 1)) ** 2 * derivatives(net, y, sigmas).gradient


@dataclass(frozen=True)
class Flow:
    """Follow the ODE from noise in `steps` evaluations, by DPM-Solver++(2M) (Lu et al. 2022).

    `corrections` MALA moves at each level pull the samples toward that level's own density.
    """

    steps: int = 32
    corrections: int = 0

    def __post_init__(self) -> None:
        if not (is_count(self.steps, 2) and is_count(self.corrections, 0)):
            raise EBMError("The flow needs two or more steps, and no negative corrections.")

    @torch.no_grad()
    def descend(
        self,
        net: EnergyFunction,
        like: Tensor,
        ends: tuple[float, float],
        generator: torch.Generator,
    ) -> Tensor:
        """Samples shaped `like`, of unit-variance data."""
        y = normal_like(like, generator) * math.hypot(1, ends[1])
        mover = Mover(MALA(), generator, size=like[0].numel() ** (-1 / 6))
        earlier, earlier_fall = None, 0.0
        for sigma, lower in itertools.pairwise(levels(ends, self.steps)):
            aim = clean = denoised(net, y, sigma)
            fall = math.log(sigma / lower)
            if earlier is not None:
                aim = clean + (clean - earlier) * (fall / (2 * earlier_fall))
            y, earlier, earlier_fall = aim.lerp(y, lower / sigma), clean, fall
            if self.corrections:
                level = flattened(Bound(net, lower), y.shape[1:])
                mover.size *= lower
                state = start = State.at(level, y.flatten(1))
                for _ in range(self.corrections):
                    state = mover.move(level, state, gain=0.3)
                # The last estimate moves along, or the next step would extrapolate from the jump.
                jump = state.x - start.x - lower**2 * (state.gradient - start.gradient)
                earlier = clean + jump.view_as(y)
                y, mover.size = state.x.view_as(y), mover.size / lower
        return denoised(net, y, ends[0])
