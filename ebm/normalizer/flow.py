"""Normalised log-densities from the probability-flow ODE, which needs no log Z."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction, derivatives

STEPS, MOST_ATTEMPTS, SHORTEST_STEP = 10, 80, 0.003
GAUSSIAN_SHARE = 1e-9
TOLERANCE = 0.01  # on the root mean square gap between a step and its midpoint-rule twin


def _wide(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def _runge_kutta(
    net: EnergyFunction, u: Tensor, t: Tensor, h: Tensor, v: Tensor
) -> tuple[Tensor, ...]:
    """The move in u, the change in log volume, and the error, for each row's own t and step h."""
    rates, volume = [torch.zeros_like(u)], torch.zeros_like(t, dtype=torch.float64)
    for share, weight in ((0, 1), (0.5, 2), (0.5, 2), (1, 1)):
        at, sigma = u + _wide(share * h, u) * rates[-1], (t + share * h).exp()
        spread, variance = _wide((1 + sigma**2).sqrt(), u), sigma**2
        found = derivatives(net, at * spread, sigma, v[None])
        assert found.curvature is not None
        rates.append(_wide(variance, u) * (found.gradient - at / spread) / spread)
        divergence = variance * (found.curvature.double() - u[0].numel() / (1 + variance))
        volume += divergence * (h * weight / 6)
    _, first, second, third, fourth = rates
    move = (first + 2 * second + 2 * third + fourth) * _wide(h / 6, u)
    return move, volume, (move - _wide(h, u) * second).flatten(1).square().mean(1).sqrt()


@torch.no_grad()
def flow_log_density(
    net: EnergyFunction,
    y: Tensor,
    ends: tuple[float, float],
    probe: Callable[[Tensor], Tensor],
    steps: int = STEPS,
) -> Tensor:
    """log p(y) = log N(u at the top) + ∫ div(du/dt) dt + a constant, in at least `steps` steps.

    Here u = y / √(1 + σ²) and t = log σ, in which a unit Gaussian stands still. The divergence is
    Hutchinson's estimate, from a `probe(rows)` of ±1 for each step. This is the density of what the
    flow samples, whether or not the levels of E agree with one another.

    Each row shortens its own steps as it needs. Far from the data the flow can run away, and the
    row then counts as one that it never samples. So that every row has a finite value, a minute
    share of the mass goes to a unit Gaussian.
    """
    d, (low, high) = y[0].numel(), map(math.log, ends)
    longest, u = (high - low) / steps * (1 + 1e-5), y / math.hypot(1, ends[0])
    left, h = y.new_full((len(y),), high - low), y.new_full((len(y),), longest)
    volume = torch.full_like(left, -d * math.log(math.hypot(1, ends[0])), dtype=torch.float64)
    for _ in range(MOST_ATTEMPTS + steps):
        if not len(rows := ((left > 0) & (h > SHORTEST_STEP * longest)).nonzero()[:, 0]):
            break
        step = h[rows].minimum(left[rows])
        move, change, error = _runge_kutta(net, u[rows], high - left[rows], step, probe(rows).to(y))
        good = error < TOLERANCE
        u[rows[good]] += move[good]
        volume[rows[good]] += change[good]
        left[rows[good]] -= step[good]
        growth = (0.8 * (TOLERANCE / error) ** (1 / 3)).nan_to_num(0).clamp(0.1, 2)
        h[rows] = (step * growth).clamp(max=longest)
    flow = (volume + _log_normal(u)).masked_fill(left > 0, -math.inf)
    return flow.logaddexp(_log_normal(y) + math.log(GAUSSIAN_SHARE))


def _log_normal(u: Tensor) -> Tensor:
    return -(u.double().square().flatten(1).sum(1) + u[0].numel() * math.log(2 * math.pi)) / 2
