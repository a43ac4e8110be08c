"""Independence Metropolis-Hastings."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import Energy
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
