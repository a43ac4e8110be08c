"""Transitions on rows of zeros and ones. They have no step size, so they ignore it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.samplers.state import State, metropolis
from ebm.tensors import uniform_like

FARTHEST_PAIR = 24


def _flipped(energy: EnergyFunction, x: Tensor, bits: Tensor) -> State:
    return State.at(energy, x.scatter(1, bits, 1 - x.gather(1, bits)))


@dataclass(frozen=True)
class GibbsFlip:
    """Redraw one random bit of each chain from its conditional."""

    target_acceptance: float = 0.5

    def step(
        self, energy: EnergyFunction, state: State, size: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        bits = torch.randint(state.x.shape[1], size.shape, generator=generator, device=size.device)
        proposed = _flipped(energy, state.x, bits)
        chance = (state.value - proposed.value).sigmoid().nan_to_num()
        return state.moved(proposed, uniform_like(chance, generator) < chance), chance


@dataclass(frozen=True)
class InformedFlip:
    """Gibbs with gradients (Grathwohl et al. 2021): propose the flips that ∇E says are likely."""

    target_acceptance: float = 0.5

    def step(
        self, energy: EnergyFunction, state: State, size: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        def log_choices(at: State) -> Tensor:
            return ((2 * at.x - 1) * at.gradient / 2).nan_to_num().log_softmax(1)

        there = log_choices(state)
        bits = torch.searchsorted(there.exp().cumsum(1), uniform_like(there[:, :1], generator))
        bits = bits.clamp(max=there.shape[1] - 1)
        proposed = _flipped(energy, state.x, bits)
        back = (log_choices(proposed) - there).gather(1, bits)[:, 0]
        return metropolis(state, proposed, state.value - proposed.value + back, generator)


@dataclass(frozen=True)
class WithPairs:
    """A single flip by `kernel`, then a Metropolis flip of two nearby bits at once.

    Columns of a one-hot code lie side by side, and no single flip changes the category.
    """

    kernel: GibbsFlip | InformedFlip = field(default_factory=InformedFlip)
    target_acceptance: float = 0.5

    def step(
        self, energy: EnergyFunction, state: State, size: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        state, d = self.kernel.step(energy, state, size, generator)[0], state.x.shape[1]
        first = torch.randint(d, size.shape, generator=generator, device=size.device)
        gap = (FARTHEST_PAIR ** uniform_like(size, generator) ** 2).long()
        proposed = _flipped(energy, state.x, torch.cat([first, (first + gap) % d], 1))
        return metropolis(state, proposed, state.value - proposed.value, generator)
