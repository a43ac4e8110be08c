"""Independence Metropolis-Hastings."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import Energy
from ebm.samplers.mala import MALA
from ebm.samplers.proposal import Tractable
from ebm.samplers.state import State, metropolis


@dataclass(frozen=True)
class Jump:
    """Propose a fresh draw from `proposal`. Unlike a local move, it can cross between modes."""

    proposal: Tractable

    def step(
        self, energy: Energy, state: State, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        proposed = State.at(energy, self.proposal.sample(len(state.x), generator).to(state.x))
        gains = [self.proposal(each.x) - each.value for each in (proposed, state)]
        return metropolis(state, proposed, gains[0] - gains[1], generator)


@dataclass(frozen=True)
class Guided:
    """A `Jump`, then a MALA step: far quicker to mix than either, given a fair proposal."""

    proposal: Tractable
    target_acceptance: float = MALA.target_acceptance

    def step(
        self, energy: Energy, state: State, size: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        state, _ = Jump(self.proposal).step(energy, state, generator)
        return MALA().step(energy, state, size, generator)
