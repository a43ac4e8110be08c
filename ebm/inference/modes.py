"""Clusters, as the basins of the density's modes."""

import math

import torch
from torch import Tensor

from ebm.derivatives import Derivatives, Energy, derivatives
from ebm.errors import EBMError
from ebm.inference.latent import Latent
from ebm.samplers.state import State

STEPS, LONGEST_STRIDE, SAME_MODE = 300, 0.1, 0.15
PATH_POINTS, NEIGHBOURS = 32, 8
CELLS, SMOOTHING = 4096, 0.15  # the latter in robust standard deviations


class Landscape:
    """−log p in the data's own units, over linearly whitened coordinates c.

    The warp makes every column unimodal, so modes must be sought in front of it. It is smoothed
    first, or each ripple that rounding leaves in a column would be a mode.
    """

    def __init__(self, latent: Latent, x: Tensor) -> None:
        self.level, self.transform = latent.level, latent.transform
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

    def _read(self, table: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """The table's value and slope in each column."""
        position = (c @ self.transform.inverse_matrix - self.start) / self.width - 1
        cell = position.floor().clamp(0, CELLS - 2).long()
        left, right = table.gather(0, cell), table.gather(0, cell + 1)
        return left.lerp(right, position - cell), (right - left) / self.width

    def __call__(self, c: Tensor) -> Tensor:
        y = self._read(self.w, c)[0] @ self.transform.matrix
        return self.level(y) - self._read(self.log_slopes, c)[0].sum(1)

    def sweep(self, c: Tensor, *_: object) -> Derivatives:
        (w, slope), (log_slope, bend) = self._read(self.w, c), self._read(self.log_slopes, c)
        found = derivatives(self.level, w @ self.transform.matrix)
        by_column = found.gradient @ self.transform.matrix.T * slope - bend
        gradient = by_column @ self.transform.inverse_matrix.T
        return Derivatives(found.value - log_slope.sum(1), gradient, None, None)


def descend(energy: Energy, start: Tensor) -> Tensor:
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
    landscape = Landscape(latent, x)
    ends = descend(landscape, landscape.coordinates(x))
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
    return order.argsort()[labels], landscape.rows(ends[modes][order])
