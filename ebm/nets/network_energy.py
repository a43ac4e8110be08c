"""A trained network at one noise level, as an energy over transformed rows."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ebm.derivatives import Derivatives, derivatives, energy
from ebm.nets import built_in
from ebm.operations import Composed
from ebm.tensors import in_chunks, recording_if_needed
from ebm.transforms.support import Chart
from ebm.transforms.transform import isotropic_moments

CHUNK_ROWS = 2048  # keeps a small network's activations in cache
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
    def around(cls, y: Tensor, isotropic: bool = False) -> "Wall":
        centre, scale = y.mean(0).float(), y.std(0).float().clamp(min=1e-12)
        if isotropic:
            centre, scale = (each.expand_as(centre).float() for each in isotropic_moments(y))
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
class NetworkEnergy:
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
    shape: Sequence[int] = ()  # of the network's rows, unless they are flat
    context: Tensor | None = None  # one row

    def at(self, sigma: float) -> "NetworkEnergy":
        return replace(self, sigma=sigma)

    def precise(self) -> "NetworkEnergy":
        """With a built-in network in float64, so that rounding cannot tie a row to its batch."""
        if type(self.net) not in built_in().values():
            return self
        return replace(self, net=copy.deepcopy(self.net).double())

    @property
    def stretch(self) -> float:
        return math.sqrt(1 + self.sigma**2) if self.rescale else 1.0

    def inputs(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """What the network is called with, on its own device and in its own precision."""
        rows = self.chart(y)[0] if self.chart else y * self.stretch
        rows = rows.to(next(self.net.parameters()))
        sigma = torch.full_like(rows[:, 0], self.sigma)
        return rows.view(-1, *self.shape) if self.shape else rows, sigma

    def _value(self, y: Tensor) -> Tensor:
        y = y.clamp(-FARTHEST, FARTHEST)
        if self.chart:
            return Composed(replace(self, chart=None, rescale=False), self.chart)(y)
        return energy(self.net, *self.inputs(y), self.context).to(y) + self.wall(y)[0].to(y)

    def __call__(self, y: Tensor) -> Tensor:
        with recording_if_needed(y):
            return in_chunks(self._value, y, CHUNK_ROWS) if len(y) else y[:, 0]

    @torch.no_grad()
    def sweep(self, y: Tensor, *_ignored: object) -> Derivatives:
        y = y.clamp(-FARTHEST, FARTHEST)
        if self.chart:
            return Composed(replace(self, chart=None, rescale=False), self.chart).sweep(y)
        parts = [
            derivatives(self.net, *self.inputs(rows), context=self.context)
            for rows in y.split(CHUNK_ROWS)
        ]
        value = torch.cat([part.value for part in parts]).to(y)
        gradient = torch.cat([part.gradient for part in parts]).to(y)
        height, slope = self.wall(y)
        return Derivatives(value + height, gradient.view_as(y) * self.stretch + slope, None, None)
