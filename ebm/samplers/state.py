"""The state of many chains, and what every transition must offer."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction, derivatives
from ebm.tensors import uniform_like


class State(NamedTuple):
    x: Tensor  # (chains, d)
    value: Tensor  # E(x)
    gradient: Tensor  # ∇E(x)

    @classmethod
    def at(cls, energy: EnergyFunction, x: Tensor) -> "State":
        return cls(x, *derivatives(energy, x)[:2])

    def take(self, index: Tensor) -> "State":
        return State(self.x[index], self.value[index], self.gradient[index])

    def moved(self, to: "State", where: Tensor) -> "State":
        rows = where[:, None]
        return State(
            torch.where(rows, to.x, self.x),
            torch.where(where, to.value, self.value),
            torch.where(rows, to.gradient, self.gradient),
        )


class Kernel(Protocol):
    @property
    def target_acceptance(self) -> float: ...

    def step(
        self, energy: EnergyFunction, state: State, size: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor]:
        """One transition with step `size` (chains, 1); also each chain's acceptance probability."""


def acceptance(log_ratio: Tensor) -> Tensor:
    """min(1, ratio), and zero for a proposal that is not finite."""
    return torch.where(log_ratio.isfinite(), log_ratio.clamp(max=0).exp(), 0.0)


def metropolis(
    state: State, proposed: State, log_ratio: Tensor, generator: torch.Generator
) -> tuple[State, Tensor]:
    probability = acceptance(log_ratio)
    return state.moved(proposed, uniform_like(probability, generator) < probability), probability


def leapfrog(
    energy: EnergyFunction, state: State, momentum: Tensor, size: Tensor, steps: int
) -> tuple[State, Tensor]:
    """Follow Hamilton's equations; return the end and the log Metropolis ratio.

    One step is Langevin's proposal x − ½h²∇E + hp.
    """
    start = state.value + momentum.square().sum(1) / 2
    for _ in range(steps):
        momentum = momentum - size / 2 * state.gradient
        state = State.at(energy, state.x + size * momentum)
        momentum = momentum - size / 2 * state.gradient
    return state, start - state.value - momentum.square().sum(1) / 2
