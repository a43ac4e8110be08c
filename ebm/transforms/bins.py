"""A histogram of one column's coordinate, in which every heap has a bin of its own."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ebm.transforms.columns import Column
from ebm.transforms.robust import FEWEST_POOLED

FEWEST_INTERVALS, MOST_INTERVALS = 8, 64
TAIL_INDEX = 3.0
STRAY_ROWS = 0.5  # imagined, so that no value is impossible


@dataclass(frozen=True)
class Bins:
    """The density is uniform between `edges`, and falls as a power beyond them.

    Bin 0 and the last bin are the two tails, so there is one more bin than there are edges.
    """

    edges: Tensor
    masses: Tensor
    single: Tensor  # whether a bin holds just one value
    tail_scales: Tensor  # (2,)

    def __len__(self) -> int:
        return len(self.masses)

    def locate(self, x: Tensor) -> Tensor:
        """The bin of each coordinate; −1 for an empty cell."""
        return torch.searchsorted(self.edges, x.detach().contiguous()).masked_fill(x.isnan(), -1)

    @cached_property
    def _spans(self) -> tuple[Tensor, Tensor]:
        """Where each bin is measured from, and its width. A lower tail's is negative."""
        low, high = self.tail_scales[:, None]
        return torch.cat([self.edges[:1], self.edges]), torch.cat([-low, self.edges.diff(), high])

    def within(self, x: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
        """The share of its bin below x, or for a tail beyond it, and the log pdf in the bin."""
        start, width = (each[bins] for each in self._spans)
        offset, tail = (x - start) / width, (bins == 0) | (bins == len(self) - 1)
        log_excess = (offset.clamp(min=0) / TAIL_INDEX).log1p() * tail
        share = torch.where(tail, (-TAIL_INDEX * log_excess).exp(), offset)
        return share, -(TAIL_INDEX + 1) * log_excess - width.abs().log()

    def point(self, bins: Tensor, share: Tensor) -> Tensor:
        """The inverse of `within`."""
        start, width = (each[bins] for each in self._spans)
        excess = TAIL_INDEX * (share.clamp(min=1e-300) ** (-1 / TAIL_INDEX) - 1)
        return start + width * torch.where((bins == 0) | (bins == len(self) - 1), excess, share)

    @cached_property
    def _below(self) -> Tensor:
        return self.masses.cumsum(0) - self.masses

    def cdf(self, x: Tensor) -> Tensor:
        share = self.within(x, bins := self.locate(x))[0]
        share = torch.where(bins == len(self) - 1, 1 - share, share)
        return self._below[bins] + self.masses[bins] * share

    def to_normal(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """w = Φ⁻¹(F(x)), which is a unit Gaussian, and log dw/dx."""
        bins = self.locate(x)
        (share, log_pdf), upper = self.within(x, bins), bins == len(self) - 1
        mass = (self._below[bins] * ~upper + self.masses[bins] * share).clamp(min=1e-300)
        w = torch.special.ndtri(mass) * (1 - 2 * upper.double())
        return w, self.masses[bins].log() + log_pdf + (w * w + math.log(2 * math.pi)) / 2

    def from_normal(self, w: Tensor) -> Tensor:
        below = _normal_cdf(w)
        bins = torch.searchsorted(self._below, below.detach().contiguous(), right=True) - 1
        mass = torch.where(bins == len(self) - 1, _normal_cdf(-w), below - self._below[bins])
        return self.point(bins, (mass / self.masses[bins]).clamp(0, 1))

    @classmethod
    def of_categories(cls, codes: Tensor, weights: Tensor, count: int) -> "Bins":
        counts = (codes.long() + 1).bincount(weights, count + 2) + STRAY_ROWS
        counts[[0, -1]] = 1e-9
        single = torch.ones(count + 2, dtype=torch.bool)
        edges = torch.arange(count + 1).double() - 0.5
        return cls(edges, counts / counts.sum(), single, edges.new_ones(2))

    @classmethod
    def fit(cls, column: Column, cells: Tensor, weights: Tensor) -> "Bins":
        known = cells >= 0 if column.categories else cells.isfinite()
        cells, weights = cells[known], weights[known]
        if column.categories:
            return cls.of_categories(cells, weights, len(column.categories))
        distinct, counts = cells.unique(return_counts=True)
        singles = cells.new_tensor(column.atoms)
        if column.step and len(distinct) <= MOST_INTERVALS:
            singles = torch.cat([singles, distinct[counts >= FEWEST_POOLED]]).unique()
        alone = torch.isin(cells, singles)
        enough = int((~alone).sum()) >= 2 * FEWEST_POOLED
        smooth = _smooth(column, cells[~alone] if enough else cells)
        free = torch.cat([smooth.edges, _near_bounds(column, smooth)])
        free = free[((free[:, None] - singles).abs() > 0.75 * column.step).all(1)]
        sides = [(free, 0.0), (singles, -0.5), (singles, 0.5)]
        edges, order = torch.cat([column.encode(at, side) for at, side in sides]).sort()
        in_units = torch.cat([at + side * column.step for at, side in sides])[order]
        fresh = torch.cat([edges.new_ones(1).bool(), edges.diff() > column.step / 100])
        edges, in_units = edges[fresh], in_units[fresh]

        masses = smooth.cdf(in_units).diff(prepend=edges.new_zeros(1), append=edges.new_ones(1))
        for tail, inner, beyond in (
            (0, 1, in_units[0] <= column.low),
            (-1, -2, in_units[-1] >= column.high),
        ):
            if beyond:
                masses[inner], masses[tail] = masses[inner] + masses[tail], masses[tail] / 1000
        places = torch.searchsorted(edges, column.encode(cells[alone], 0.0))
        heaps = places.bincount(weights[alone], len(masses))
        rest = weights[~alone].sum()
        masses = masses.clamp(min=1e-9).masked_fill(heaps > 0, 0)
        masses = heaps + (rest / masses.sum() + STRAY_ROWS) * masses
        scales = (
            smooth.tail_scales + (in_units - smooth.edges[[0, -1], None]).abs()[[0, 1], [0, -1]]
        )
        return cls(edges, masses / masses.sum(), heaps > 0, scales)


def _normal_cdf(w: Tensor) -> Tensor:
    """Exact far into the lower tail, which torch's `ndtr` is not."""
    return (-w / math.sqrt(2)).erfc() / 2


def _smooth(column: Column, cells: Tensor) -> Bins:
    """Quantile bins in the column's own units, finer toward the ends. Edges pool five rows."""
    ordered, n = cells.sort().values, len(cells)
    count = min(MOST_INTERVALS, max(FEWEST_INTERVALS, round(1.5 * math.sqrt(n))))
    even = torch.linspace(0, 1, count + 1).double()
    pooled = ordered.unfold(0, min(n, FEWEST_POOLED), FEWEST_POOLED).mean(1)
    pooled[-1] = ordered[-FEWEST_POOLED:].mean()
    places = even.lerp((1 - (math.pi * even).cos()) / 2, 0.85) * (len(pooled) - 1)
    edges = pooled[places.round().long()]
    if column.step:  # between the points of the grid, and outward at the two ends
        steps = (edges - column.origin) / column.step
        steps = torch.cat(
            [steps[:1].round() - 0.5, steps[1:-1].floor() + 0.5, steps[-1:].round() + 0.5]
        )
        edges = column.origin + column.step * steps
    edges = edges.unique()
    if len(edges) < 2:
        edges = edges + cells.std().nan_to_num().clamp(min=1e-9) * edges.new_tensor([-1, 1])
    counts = torch.searchsorted(edges, cells).bincount(minlength=len(edges) + 1) + STRAY_ROWS
    # A tail falls off as fast as it must to start at the density of its neighbour.
    scales = edges.diff()[[0, -1]] * (counts[[0, -1]] / counts[[1, -2]]).clamp(0.3, 1)
    return Bins(
        edges, counts.double() / counts.sum(), counts < 0, scales.clamp(min=column.step / 2)
    )


def _near_bounds(column: Column, smooth: Bins) -> Tensor:
    bounds = smooth.edges.new_tensor([column.low - column.step / 2, column.high + column.step / 2])
    return bounds[(bounds - smooth.edges[[0, -1]]).abs() < 5 * smooth.tail_scales]
