"""Normalised log-densities from the probability-flow ODE, which needs no log Z."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ebm.derivatives import Energy, derivatives

STEPS = 10


@torch.no_grad()
def flow_log_density(
    net: Energy,
    y: Tensor,
    ends: tuple[float, float],
    probe: Callable[[], Tensor],
    steps: int = STEPS,
) -> Tensor:
    """log p(y) = log N(u at the top) + ∫ div(du/dt) dt + a constant, by classical Runge-Kutta.

    Here u = y / √(1 + σ²) and t = log σ, in which a unit Gaussian stands still. The divergence is
    Hutchinson's estimate, from one `probe()` of ±1 for each step. This is the density of what the
    flow samples, whether or not the levels of E agree with one another.
    """
    d, (low, high) = y[0].numel(), ends

    def velocity(u: Tensor, t: float, v: Tensor) -> tuple[Tensor, Tensor]:
        variance, spread = math.exp(2 * t), math.hypot(1, math.exp(t))
        found = derivatives(net, u * spread, u.new_full((len(u),), math.exp(t)), v[None])
        assert found.curvature is not None
        rate = variance * (found.gradient / spread - u / spread**2)
        return rate, variance * (found.curvature.double() - d / spread**2)

    u = y / math.hypot(1, low)
    volume = y.new_full((len(y),), -d * math.log(math.hypot(1, low)), dtype=torch.float64)
    for t, end in itertools.pairwise(torch.linspace(math.log(low), math.log(high), steps + 1)):
        h, v, rate, move = float(end - t), probe().to(y), torch.zeros_like(u), torch.zeros_like(u)
        for share, weight in ((0, 1), (0.5, 2), (0.5, 2), (1, 1)):
            rate, divergence = velocity(u + share * h * rate, float(t) + share * h, v)
            move, volume = move + rate * (h * weight / 6), volume + divergence * (h * weight / 6)
        u = u + move
    return volume - (u.double().square().flatten(1).sum(1) + d * math.log(2 * math.pi)) / 2
