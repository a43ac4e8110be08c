"""Hamiltonian Monte Carlo."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.samplers.state import State, leapfrog, metropolis
from ebm.tensors import normal_like


@dataclass(frozen=True)
class HMC:
    """A leapfrog trajectory from fresh momentum, accepted by Metropolis' rule."""

    leapfrog_steps: int = 8
    target_acceptance: float = 0.75

    def step(
        self, energy: EnergyFunction, state: State, size: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        momentum = normal_like(state.x, generator)
        proposed, log_ratio = leapfrog(energy, state, momentum, size, self.leapfrog_steps)
        return metropolis(state, proposed, log_ratio, generator)
