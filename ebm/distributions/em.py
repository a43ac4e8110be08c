"""Expectation-maximisation for Gaussian mixtures.

A Gaussian's log-density is linear in the statistics T(x) = (1, x, xxᵀ), and its update needs only
their weighted sums. So each step of EM is two matrix products over T, whatever the number of
components. Rows should be standardised, so that the expanded square keeps its precision.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ebm.distributions.mixture import Mixture
from ebm.tensors import UNDERFLOW

CHUNK_ROWS, CHUNK_VALUES, CACHED_VALUES = 2048, 2**23, 2**26


class Statistics:
    """T(x) of fixed weighted rows, for full or diagonal covariances."""

    def __init__(self, x: Tensor, weights: Tensor, diagonal: bool) -> None:
        self.x, self.weights, self.diagonal = x, weights, diagonal
        d = x.shape[1]
        self.pairs = torch.arange(d).expand(2, d) if diagonal else torch.triu_indices(d, d)
        self.chunk_rows = max(1, min(CHUNK_ROWS, CHUNK_VALUES // self.pairs.shape[1]))
        fits = len(x) * self.pairs.shape[1] <= CACHED_VALUES
        self._cache = list(self._compute()) if fits else None

    def _compute(self) -> Iterable[Tensor]:
        for rows in self.x.split(self.chunk_rows):
            columns = rows.T.contiguous()
            products = columns[self.pairs[0]] * columns[self.pairs[1]]
            yield torch.cat([torch.ones_like(columns[:1]), columns, products])

    def chunks(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Pairs of T, shaped (statistics, rows), and the rows' weights."""
        return zip(self._cache or self._compute(), self.weights.split(self.chunk_rows), strict=True)

    def coefficients(self, mixture: Mixture) -> Tensor:
        """Θ with log p(x, k) = Θₖ · T(x)."""
        i, j = self.pairs
        if self.diagonal and ((variances := mixture.covariances[:, i, j]) > 0).all():
            linear, products = mixture.means / variances, -0.5 / variances  # with no d³ factorising
            log_scales = mixture.weights.log() - variances.log().sum(1) / 2
        else:
            (precisions, pulls), log_scales = mixture.natural_parameters, mixture.log_scales
            linear, products = pulls.T, precisions[i, j].T * torch.where(i == j, -0.5, -1.0)
        quadratic = (linear * mixture.means).sum(1) + mixture.dim * math.log(2 * math.pi)
        return torch.cat([(log_scales - quadratic / 2)[:, None], linear, products], 1)

    def maximise(self, sums: Tensor, ridge: float | Tensor) -> Mixture:
        d = self.x.shape[1]
        sums = sums[sums[:, 0] > 1e-10 * sums[:, 0].sum()]
        moments = sums / sums[:, :1]
        means = moments[:, 1 : d + 1]
        i, j = self.pairs
        covariances = sums.new_zeros(len(sums), d, d)
        covariances[:, i, j] = covariances[:, j, i] = (
            moments[:, d + 1 :] - means[:, i] * means[:, j]
        )
        covariances.diagonal(dim1=1, dim2=2).add_(ridge)
        return Mixture(sums[:, 0] / sums[:, 0].sum(), means, covariances)


def em_step(
    statistics: Statistics, mixture: Mixture, ridge: float | Tensor
) -> tuple[Mixture, float]:
    """The next mixture, and the mean log-likelihood of the given one."""
    coefficients = statistics.coefficients(mixture)
    sums, total = torch.zeros_like(coefficients), 0.0
    for features, weights in statistics.chunks():
        joint = coefficients @ features
        peak = joint.amax(0)
        # After the shift float32 is exact enough.
        shares = joint.sub_(peak).float().clamp_(min=UNDERFLOW).exp_()
        totals = shares.sum(0).double()
        total += float((peak + totals.log()) @ weights)
        sums.addmm_(joint.copy_(shares).mul_(weights / totals), features.T)
    return statistics.maximise(sums, ridge), total / float(statistics.weights.sum())


def initial_mixture(
    statistics: Statistics, size: int, ridge: float, generator: torch.Generator
) -> Mixture:
    """The cells of a few k-means steps from k-means++ seeds."""
    count = min(len(statistics.x), 100 * size + 2000)
    subset = torch.randperm(len(statistics.x), generator=generator)[:count]
    x, weights = statistics.x[subset], statistics.weights[subset] + 1e-300
    centres, gaps = x[:0], torch.ones_like(weights)
    for _ in range(size):
        seed = x[torch.multinomial(weights * (gaps + 1e-12), 1, generator=generator)]
        distances = (x - seed).square().sum(1)
        gaps = torch.minimum(gaps, distances) if len(centres) else distances
        centres = torch.cat([centres, seed])

    def cell_sums(rows: Tensor, terms: Tensor) -> Tensor:
        """Of `terms`, over the `rows` that are nearest to each centre."""
        nearest = torch.addmm(centres.square().sum(1), rows, centres.T, alpha=-2).min(1).indices
        return terms.new_zeros(len(terms), size).index_add_(1, nearest, terms).T

    weighted = torch.cat([weights[None], x.T * weights])
    for _ in range(10):
        mass, totals = cell_sums(x, weighted).tensor_split([1], 1)
        centres = torch.where(mass > 0, totals / mass, centres)
    sums = x.new_zeros(size, 1 + x.shape[1] + statistics.pairs.shape[1])
    for features, row_weights in statistics.chunks():
        sums += cell_sums(features[1 : x.shape[1] + 1].T, features * row_weights)
    return statistics.maximise(sums, ridge)


def run_em(
    statistics: Statistics, mixture: Mixture, ridge: float, max_iter: int, tol: float
) -> tuple[Mixture, float]:
    """Iterate until the mean log-likelihood gains less than `tol`; return it too."""
    likelihood = -math.inf
    for _ in range(max_iter):
        previous = likelihood
        mixture, likelihood = em_step(statistics, mixture, ridge)
        if abs(likelihood - previous) < tol:
            break
    return mixture, likelihood
