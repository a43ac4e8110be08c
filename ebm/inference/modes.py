"""Clusters, as the basins of the density's modes."""

import math

import torch
from torch import Tensor

from ebm.derivatives import EnergyFunction
from ebm.errors import EBMError
from ebm.inference.latent import Latent
from ebm.operations import Composed
from ebm.samplers.state import State
from ebm.transforms.transform import Transform

STEPS, LONGEST_STRIDE, SAME_MODE = 300, 0.1, 0.15
PATH_POINTS, NEIGHBOURS = 32, 8
CELLS, SMOOTHING = 4096, 0.15  # the latter in robust standard deviations


class SmoothedWarp:
    """From linearly whitened coordinates c to the network's, with the Jacobian's share of −log p.

    The warp makes every column unimodal, so modes must be sought in front of it. It is smoothed
    first, or each ripple that rounding leaves in a column would be a mode.
    """

    def __init__(self, transform: Transform, x: Tensor) -> None:
        self.transform = transform
        z = self._standardised(x)
        self.start = z.amin(0).clamp(min=-100) - 1
        self.width = (z.amax(0).clamp(max=100) + 1 - self.start) / CELLS
        edges = self.start + torch.arange(CELLS + 1)[:, None] * self.width
        w = self.transform.columnwise(edges * self.transform.scale + self.transform.centre)[0]
        rises = []
        for rise, width in zip(w.diff(dim=0).T, self.width.tolist(), strict=True):
            reach = math.ceil(4 * SMOOTHING / width)
            kernel = (-((torch.arange(-reach, reach + 1) * width / SMOOTHING) ** 2) / 2).softmax(0)
            padded = torch.cat([rise[:1].expand(reach), rise, rise[-1:].expand(reach)])
            rises.append(padded.unfold(0, len(kernel), 1) @ kernel.double())
        smooth = torch.stack(rises, 1)
        self.log_slopes, self.w = smooth.log(), smooth.cumsum(0)
        self.w += (w[1:] - self.w).median(0).values

    def _standardised(self, x: Tensor) -> Tensor:
        return (x - self.transform.centre) / self.transform.scale

    def coordinates(self, x: Tensor) -> Tensor:
        inside = self._standardised(x).clamp(self.start, self.start + CELLS * self.width)
        return inside @ self.transform.matrix

    def rows(self, c: Tensor) -> Tensor:
        return c @ self.transform.inverse_matrix * self.transform.scale + self.transform.centre

    def _read(self, table: Tensor, c: Tensor) -> Tensor:
        position = (c @ self.transform.inverse_matrix - self.start) / self.width - 1
        cell = position.detach().floor().clamp(0, CELLS - 2).long()
        return table.gather(0, cell).lerp(table.gather(0, cell + 1), position - cell)

    def __call__(self, c: Tensor) -> tuple[Tensor, Tensor]:
        return self._read(self.w, c) @ self.transform.matrix, -self._read(self.log_slopes, c).sum(1)


def descend(energy: EnergyFunction, start: Tensor) -> Tensor:
    """Gradient descent in strides short enough to stay in a basin, each row with its own rate."""
    state, rate = State.at(energy, start), torch.full_like(start[:, :1], 0.01)
    for _ in range(STEPS):
        stride = (rate * state.gradient).renorm(2, 0, LONGEST_STRIDE)
        proposed = State.at(energy, state.x - stride)
        better = proposed.value < state.value
        state = state.moved(proposed, better)
        rate = (rate * torch.where(better[:, None], 1.3, 0.4)).clamp(max=10)
        if stride.abs().max() < 1e-4:
            break
    return state.x


def cluster(latent: Latent, x: Tensor, depth: float) -> tuple[Tensor, Tensor]:
    """Labels, largest cluster first, and each cluster's mode.

    A peak joins a higher one unless the straight path between them dips `depth` nats below it.
    """
    if latent.transform.support:
        raise EBMError("Clusters need a density without edges; train with loss=ssm.")
    if not len(x):
        return torch.empty(0, dtype=torch.long), x
    warp = SmoothedWarp(latent.transform, x)
    landscape = Composed(latent.energy, warp)
    ends = descend(landscape, warp.coordinates(x))
    energies, labels = landscape(ends), torch.full((len(x),), -1)
    along = torch.linspace(0, 1, PATH_POINTS, dtype=ends.dtype)[:, None, None]
    peaks: list[int] = []  # rows whose ends are distinct, highest first
    modes: list[int] = []  # those of them that lead a cluster
    while (labels < 0).any():
        peak = int(energies.masked_fill(labels >= 0, math.inf).argmin())
        distances, label = (ends - ends[peak]).norm(dim=1), len(modes)
        if peaks:
            near = torch.tensor(peaks)[distances[peaks].argsort()[:NEIGHBOURS]]
            path = ends[peak].lerp(ends[near], along).flatten(0, 1)
            barrier, easiest = landscape(path).view(PATH_POINTS, -1).amax(0).min(0)
            label = int(labels[near[easiest]]) if barrier - energies[peak] < depth else label
        peaks.append(peak)
        modes += [peak] * (label == len(modes))
        labels[(labels < 0) & (distances < SAME_MODE)] = label
    order = labels.bincount().argsort(descending=True, stable=True)
    return order.argsort()[labels], warp.rows(ends[modes][order])
