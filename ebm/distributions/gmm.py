"""Gaussian mixtures fitted by maximum likelihood."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from ebm.distributions.em import Statistics, initial_mixture, run_em
from ebm.distributions.mixture import Mixture
from ebm.distributions.tuning import finite_rows, tuning_split
from ebm.errors import EBMError
from ebm.tensors import generator_for

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 90, 128)
RIDGES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1)
PATIENCE, WIDEST_SCALE = 2, 30


def _scale(cells: Tensor) -> Tensor:
    """The standard deviation, unless that dwarfs the width of the column's dense stretches."""
    std, distinct = cells.std(correction=0), cells[:: len(cells) // 20_000 + 1].unique()
    if len(distinct) < 30:
        return torch.where(std > 0, std, 1.0)
    window = len(distinct) // 10  # the middle tenth of a Gaussian is a quarter of a σ wide
    local = 4 * (distinct[window:] - distinct[:-window]).quantile(0.1)
    return std.minimum(WIDEST_SCALE * local)


class GMM:
    """p(x) = Σₖ πₖ N(x; μₖ, Σₖ), by EM with restarts.

    Whichever of `n_components`, `covariance` ("full" or "diag") and `ridge` is omitted is chosen by
    held-out likelihood; a given size alone means full covariances and a negligible ridge. The
    ridge is added to each variance, as a share of its column's variance or, where far-apart
    clusters or wild cells inflate that, of about a thousand times the variance within a cluster.
    """

    def __init__(
        self,
        n_components: int | None = None,
        covariance: str | None = None,
        ridge: float | None = None,
        restarts: int = 3,
        max_components: int = SIZES[-1],
        max_iter: int = 200,
        tol: float = 3e-4,
        random_state: int | None = 0,
    ) -> None:
        if covariance not in (None, "full", "diag"):
            raise EBMError(f"covariance must be 'full' or 'diag', not {covariance!r}.")
        if ridge is not None and not ridge >= 0:
            raise EBMError(f"The ridge must not be negative, as {ridge!r} is.")
        self.n_components, self.covariance, self.ridge = n_components, covariance, ridge
        self.restarts, self.max_components = restarts, max_components
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    def fit(self, x: Any, validation: Any = None, sample_weight: Tensor | None = None) -> Self:
        """Fit to `x`. Tuning uses `validation`, or else holds out a fifth of `x` and refits."""
        x = finite_rows(x)
        if not 1 <= (1 if self.n_components is None else self.n_components) <= len(x):
            raise EBMError(f"Cannot fit {self.n_components} components to {len(x)} rows.")
        weights = torch.ones(len(x)) if sample_weight is None else torch.as_tensor(sample_weight)
        weights = weights.double()
        centre, scale = x.median(0).values, torch.stack([_scale(cells) for cells in x.T])
        self.scale_ = scale
        z = (x - centre) / scale
        self._generator = generator_for(self.random_state)
        if self.n_components is not None:
            self.covariance_, self.ridge_ = self.covariance or "full", self._ridge_or(RIDGES[0])
            statistics = Statistics(z, weights, self.covariance_ == "diag")
            fits = [self._fit(statistics, self.n_components) for _ in range(self.restarts)]
            best = max(fits, key=lambda fit: fit[1])[0]
        elif validation is not None:
            held = (finite_rows(validation, x.shape[1]) - centre) / scale
            best = self._tune(z, weights, held, torch.ones_like(held[:, 0]))
        else:
            kept, held = tuning_split(torch.cat([z, weights[:, None]], 1), None, self.random_state)
            best = self._tune(kept[:, :-1], kept[:, -1], held[:, :-1], held[:, -1])
            best = self._refine(Statistics(z, weights, self.covariance_ == "diag"), best)[0]
        covariances = best.covariances * scale * scale[:, None]
        self.mixture_ = Mixture(best.weights, best.means * scale + centre, covariances)
        self.n_components_ = len(best.weights)
        return self

    def _ridge_or(self, default: float) -> float:
        return default if self.ridge is None else self.ridge

    def _refine(self, statistics: Statistics, start: Mixture) -> tuple[Mixture, float]:
        return run_em(statistics, start, self.ridge_, self.max_iter, self.tol)

    def _fit(self, statistics: Statistics, size: int) -> tuple[Mixture, float]:
        start = initial_mixture(statistics, size, self.ridge_, self._generator)
        return self._refine(statistics, start)

    def _tune(self, z: Tensor, weights: Tensor, held: Tensor, held_weights: Tensor) -> Mixture:
        def held_out_score(mixture: Mixture) -> float:
            return float(mixture.log_prob(held) @ held_weights)

        def best_size(statistics: Statistics) -> tuple[Mixture, Statistics]:
            best, best_score, misses = None, -math.inf, 0
            for size in SIZES:
                if size > min(self.max_components, len(z)) or misses > PATIENCE:
                    break
                mixture = self._fit(statistics, size)[0]
                score, misses = held_out_score(mixture), misses + 1
                if best is None or score > best_score:
                    best, best_score, misses = mixture, score, 0
            assert best is not None
            return best, statistics

        self.ridge_ = self._ridge_or(RIDGES[1])
        kinds = [self.covariance] if self.covariance else ["full", "diag"][: z.shape[1]]
        searches = [best_size(Statistics(z, weights, kind == "diag")) for kind in kinds]
        best, statistics = max(searches, key=lambda search: held_out_score(search[0]))
        self.covariance_ = "diag" if statistics.diagonal else "full"
        restarts = [self._fit(statistics, len(best.weights))[0] for _ in range(self.restarts - 1)]
        best = max([best, *restarts], key=held_out_score)
        if self.ridge is None:
            refits = {r: run_em(statistics, best, r, self.max_iter, self.tol)[0] for r in RIDGES}
            self.ridge_ = max(refits, key=lambda ridge: held_out_score(refits[ridge]))
            best = refits[self.ridge_]
        return best

    @property
    def weights_(self) -> Tensor:
        return self.mixture_.weights

    @property
    def means_(self) -> Tensor:
        return self.mixture_.means

    @property
    def covariances_(self) -> Tensor:
        return self.mixture_.covariances

    def score_samples(self, x: Any) -> Tensor:
        """log p(x) of each row."""
        return self.mixture_.log_prob(finite_rows(x, self.mixture_.dim))

    def predict_proba(self, x: Any) -> Tensor:
        """The posterior p(k | x): (rows, components)."""
        return self.mixture_.log_joint(finite_rows(x, self.mixture_.dim)).softmax(1)

    def sample(self, n: int = 1, seed: int | None = None) -> Tensor:
        return self.mixture_.sample(n, generator_for(seed))
