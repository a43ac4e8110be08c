"""Small densities that are known exactly, because each is a Gaussian mixture."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ebm.data.splits import Rows, Splits
from ebm.distributions.mixture import Mixture
from ebm.errors import EBMError
from ebm.tensors import generator_for
from ebm.transforms.schema import Schema

# Fresh rows cost nothing, and this many tell models 0.002 nats apart.
TEST_ROWS = 20_000


def _blobs(
    means: Tensor | list[list[float]], std: float, weights: list[float] | None = None
) -> Mixture:
    centres = torch.as_tensor(means, dtype=torch.float64)
    count, d = centres.shape
    shares = centres.new_tensor(weights or [1 / count] * count)
    return Mixture(shares, centres, (std**2 * torch.eye(d).double()).repeat(count, 1, 1))


def _arc(radius: float | Tensor, angles: Tensor) -> Tensor:
    return torch.view_as_real(radius * torch.polar(torch.ones_like(angles), angles))


def _circle(radius: float, count: int) -> Tensor:
    return _arc(radius, torch.arange(count) * (2 * math.pi / count))


def _spirals() -> Mixture:
    angles = torch.linspace(0.005, 1, 300).sqrt() * 3 * math.pi
    arm = _arc(angles / 3, angles)
    return _blobs(torch.cat([arm, -arm]), 0.15)


def _moons() -> Mixture:
    moon = _arc(1.0, torch.linspace(0, math.pi, 100)) - torch.tensor([0.5, 0.25])
    return _blobs(torch.cat([moon, -moon]), 0.1)


TOYS: dict[str, Callable[[], Mixture]] = {
    "spirals": _spirals,
    "moons": _moons,
    "rings": lambda: _blobs(torch.cat([_circle(1.0, 80), _circle(2.0, 160)]), 0.12),
    "eight_gaussians": lambda: _blobs(_circle(2.0, 8), 0.2),
    "separated": lambda: _blobs([[-4.0, -4.0], [4.0, 4.0]], 1.0, [0.8, 0.2]),
    "two_gaussians": lambda: _blobs([[0.0], [5.0]], 1.0, [0.3, 0.7]),
    "gaussian": lambda: _blobs([[0.0]], 2.0),
}


def toy(name: str, rows: int = 10_000, seed: int = 0) -> Splits:
    """`rows` training rows, half as many for validation, and 20,000 for testing."""
    if name not in TOYS:
        raise EBMError(f"Unknown toy {name!r}; choose from {', '.join(TOYS)}.")
    if rows < 10:
        raise EBMError(f"data.rows must be at least 10, not {rows}.")
    truth, generator = TOYS[name](), generator_for(seed, "data")
    draws = [truth.sample(n, generator) for n in (rows, rows // 2, TEST_ROWS)]
    train, val, test = map(Rows.exact, draws)
    return Splits(Schema.continuous(["x", "y"][: truth.dim]), train, val, test, truth)
