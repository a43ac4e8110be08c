"""A histogram density on a regular grid."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from ebm.distributions.tuning import finite_rows, tuning_split
from ebm.errors import EBMError
from ebm.tensors import generator_for, normal_like, uniform_like

BIN_COUNTS = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, 90, 128, 181, 256)


class Histogram:
    """p(x) = (rows in x's cell) / (rows · cell volume), storing occupied cells only.

    `bins` cells span each column's range; if omitted, their number is chosen by held-out
    likelihood. `offset` shifts the grid by that share of a cell. One pseudo-row is spread as a
    broad Gaussian, so that an empty cell does not score −∞.
    """

    def __init__(
        self, bins: int | None = None, offset: float = 0.0, random_state: int | None = 0
    ) -> None:
        if bins is not None and bins < 1:
            raise EBMError(f"A histogram needs at least one bin, not {bins}.")
        self.bins, self.offset, self.random_state = bins, offset, random_state

    def fit(self, x: Any, validation: Any = None) -> Self:
        x = finite_rows(x)
        self.bins_ = self.bins or self._tune(*tuning_split(x, validation, self.random_state))
        low, high = x.aminmax(dim=0)
        span = torch.where(high > low, high - low, 1.0)
        self.width_ = span * (1 + 1e-9) / self.bins_  # the largest row falls inside the last cell
        self.origin_ = low - self.offset * self.width_
        self.cells_, self.counts_ = self._cell(x).unique(dim=0, return_counts=True)
        self._background = torch.distributions.Normal((low + high) / 2, span)
        return self

    def _tune(self, rows: Tensor, held: Tensor) -> int:
        def held_out_score(bins: int) -> float:
            return float(Histogram(bins, self.offset).fit(rows).score_samples(held).mean())

        return max(BIN_COUNTS, key=held_out_score)

    def _cell(self, x: Tensor) -> Tensor:
        return ((x - self.origin_) / self.width_).floor()

    def score_samples(self, x: Any) -> Tensor:
        x = finite_rows(x, len(self.width_))
        known = len(self.cells_)
        cells, label = torch.cat([self.cells_, self._cell(x)]).unique(dim=0, return_inverse=True)
        counts = x.new_zeros(len(cells)).index_copy_(0, label[:known], self.counts_.double())
        inside = counts[label[known:]].log() - self.width_.log().sum()
        background = self._background.log_prob(x).sum(1)
        return torch.logaddexp(inside, background) - math.log(int(self.counts_.sum()) + 1)

    def sample(self, n: int = 1, seed: int | None = None) -> Tensor:
        generator = generator_for(seed)
        mass = torch.cat([self.counts_.double(), torch.ones(1)])
        chosen = torch.multinomial(mass, n, replacement=True, generator=generator)
        cells = self.cells_[chosen % len(self.cells_)]
        inside = self.origin_ + (cells + uniform_like(cells, generator)) * self.width_
        background = self._background.loc + self._background.scale * normal_like(cells, generator)
        return torch.where(chosen[:, None] == len(self.cells_), background, inside)
