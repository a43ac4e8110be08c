"""Independence Metropolis-Hastings."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.distributions.proposal import Proposal, log_ratio
from ebm.samplers.mala import MALA
from ebm.samplers.state import State, acceptance
from ebm.tensors import uniform_like


@dataclass(frozen=True)
class Jump:
    """Propose `tries` fresh draws in turn. Unlike a local move, this can cross between modes."""

    proposal: Proposal
    tries: int = 1

    def step(self, energy: EnergyFunction, state: State, generator: torch.Generator) -> State:
        """The draws do not depend on the state, so all tries share one pass, with no gradient."""
        x, n = state.x, len(state.x)
        drawn = self.proposal.sample(self.tries * n, generator).to(x)
        gains = log_ratio(energy, self.proposal, drawn)
        held = self.proposal(x) - state.value
        for rows, gain in zip(drawn.split(n), gains.split(n), strict=True):
            moves = uniform_like(gain, generator) < acceptance(gain - held)
            x, held = torch.where(moves[:, None], rows, x), torch.where(moves, gain, held)
        return State.at(energy, x)


@dataclass(frozen=True)
class Guided:
    """A `Jump`, then a MALA step: far quicker to mix than either, given a fair proposal."""

    proposal: Proposal
    tries: int = 4
    target_acceptance: float = MALA.target_acceptance

    def step(
        self, energy: EnergyFunction, state: State, size: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        state = Jump(self.proposal, self.tries).step(energy, state, generator)
        return MALA().step(energy, state, size, generator)
