"""A trained network at one noise level, as an energy over transformed rows."""

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ebm.derivatives import Derivatives, derivatives, energy
from ebm.nets import built_in
from ebm.tensors import in_chunks
from ebm.transforms.support import Chart

CHUNK_ROWS = 512  # keeps a small network's activations in cache
FARTHEST = 1e12  # beyond this a float32 energy would overflow


@dataclass(frozen=True)
class Wall:
    """½(distance beyond `radius`)², in standard deviations: zero wherever there are data.

    Score matching says nothing about an energy far from the data. The wall makes any network of
    at most linear descent integrable, and closes off stray wells out there.
    """

    centre: Tensor
    scale: Tensor
    radius: float

    @classmethod
    def around(cls, y: Tensor) -> "Wall":
        centre, scale = y.mean(0).float(), y.std(0).float().clamp(min=1e-12)
        farthest = float(((y - centre) / scale).norm(dim=1).max())
        # Rounded up, so as not to give the farthest row away.
        return cls(centre, scale, max(math.ceil(farthest) + 1.0, math.sqrt(y.shape[1]) + 3))

    def __call__(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The wall's energy and its gradient."""
        offset = (y - self.centre) / self.scale
        distance = offset.norm(dim=1, keepdim=True).clamp(min=self.radius)
        beyond = distance - self.radius
        return beyond[:, 0] ** 2 / 2, beyond / distance * offset / self.scale


@dataclass(frozen=True)
class Level:
    """y ↦ E(ky, σ) + wall(y).

    Noise widens standardised rows by k = √(1 + σ²). With `rescale` that is undone, so a Gaussian is
    exact at every σ, and a larger σ smooths the density without inflating it. With a `chart`,
    the network and the wall see bounded rows, and the energy includes their Jacobian.
    """

    net: nn.Module
    sigma: float
    rescale: bool
    wall: Wall
    chart: Chart | None = None

    def at(self, sigma: float) -> "Level":
        return replace(self, sigma=sigma)

    def precise(self) -> "Level":
        """With a built-in network in float64, so that rounding cannot tie a row to its batch."""
        if type(self.net) not in built_in().values():
            return self
        return replace(self, net=copy.deepcopy(self.net).double())

    @property
    def stretch(self) -> float:
        return math.sqrt(1 + self.sigma**2) if self.rescale else 1.0

    def inputs(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """What the network is called with, on its own device and in its own precision."""
        rows = (self.chart(y)[0] if self.chart else y * self.stretch).to(
            next(self.net.parameters())
        )
        return rows, torch.full_like(rows[:, 0], self.sigma)

    def _chunk(self, y: Tensor) -> Tensor:
        y = y.clamp(-FARTHEST, FARTHEST)
        value = energy(self.net, *self.inputs(y)).cpu().to(y)
        if self.chart:
            rows, log_det, _, _ = self.chart(y)
            return value + (self.wall(rows)[0] - log_det).to(y)
        return value + self.wall(y)[0]

    @torch.no_grad()
    def __call__(self, y: Tensor) -> Tensor:
        return in_chunks(self._chunk, y, CHUNK_ROWS) if len(y) else y[:, 0]

    @torch.no_grad()
    def sweep(self, y: Tensor, *_ignored: object) -> Derivatives:
        y = y.clamp(-FARTHEST, FARTHEST)
        found = derivatives(self.net, *self.inputs(y))
        value, gradient = found.value.cpu().to(y), found.gradient.cpu().to(y) * self.stretch
        if self.chart:
            rows, log_det, slopes, bends = self.chart(y)
            height, slope = self.wall(rows)
            gradient = ((gradient + slope) * slopes - bends) @ self.chart.matrix.T
            return Derivatives(value + (height - log_det).to(y), gradient.to(y), None, None)
        height, slope = self.wall(y)
        return Derivatives(value + height, gradient + slope, None, None)
