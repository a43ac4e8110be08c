"""Unadjusted Langevin dynamics."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.samplers.state import State, acceptance, leapfrog
from ebm.tensors import normal_like


@dataclass(frozen=True)
class Langevin:
    """x′ = x − ½h²∇E + hz, with no Metropolis test, so samples are slightly too wide.

    The step is tuned on the acceptance that the test would have given, which bounds that bias.
    """

    target_acceptance: float = 0.99

    def step(
        self, energy: EnergyFunction, state: State, size: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        proposed, log_ratio = leapfrog(energy, state, normal_like(state.x, generator), size, 1)
        probability = acceptance(log_ratio)
        return state.moved(proposed, probability > 0), probability  # stay put rather than diverge
