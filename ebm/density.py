"""A trained model as users call it: energy, transform and log Z, in the data's own units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebm.errors import EBMError, NormalizerError
from ebm.inference import gaps, modes
from ebm.inference.conditional import sample_given
from ebm.inference.denoise import denoise, noise_scales
from ebm.inference.impute import impute
from ebm.inference.latent import Latent
from ebm.inference.outliers import OutlierRule
from ebm.normalizer import LogZ, explored_log_z
from ebm.samplers.strategies import Ladder, Sampler
from ebm.tensors import generator_for, in_chunks
from ebm.transforms.schema import Schema, find_columns

CHUNK_ROWS = 8192
CELL_POINTS, GAP_DRAWS = 8, 64


@dataclass
class Density:
    """p(x) = exp(−E(y(x))) · |det ∂y/∂x| / Z.

    Methods take an array or tensor with the columns in order, or a DataFrame, matched by name.
    Empty cells are integrated out. For a category or a heaped value, p is a probability.
    """

    schema: Schema
    latent: Latent
    training_rows: int
    normalizer: LogZ | None = None
    outliers: OutlierRule | None = None

    @property
    def columns(self) -> list[str]:
        return self.schema.names

    @property
    def log_z(self) -> LogZ:
        """Estimated at first use for a checkpoint saved in mid-run."""
        return self.normalizer or self.normalize()

    def normalize(self, seed: int = 0) -> LogZ:
        self.normalizer = explored_log_z(self.latent.target, seed)
        return self.normalizer

    def energy(self, x: Any) -> np.ndarray:
        """−log p(x) up to a constant. It needs no normaliser."""
        return -in_chunks(self._log_density, self.schema.values(x), CHUNK_ROWS).numpy()

    def log_prob(self, x: Any) -> np.ndarray:
        """log p of each row, in nats."""
        if not self.log_z.converged:
            raise NormalizerError(
                f"log Z has not converged: {self.log_z.failure}. "
                "The unnormalised energy and samples are still available."
            )
        return -self.energy(x) - self.log_z.value

    def _log_density(self, values: Tensor) -> Tensor:
        schema, cells = self.schema, values[:, self.schema.modelled]
        latent = self.latent.precise
        # Categories and atoms are cells of the axis: their probability is an average over the cell.
        pairs = zip(schema.axes, cells.T, strict=True)
        in_cell = torch.stack([c.at_atom(v) | bool(c.levels) for c, v in pairs], 1)
        wide, result = in_cell.any(1), values.new_empty(len(values))
        result[~wide] = gaps.marginal_log_density(latent, schema.encode(values[~wide]), GAP_DRAWS)
        if wide.any():
            points = gaps.sobol(CELL_POINTS, cells.shape[1]) - 0.5
            x = torch.cat([schema.encode(values[wide], point * in_cell[wide]) for point in points])
            at_points = gaps.marginal_log_density(latent, x, GAP_DRAWS).view(CELL_POINTS, -1)
            result[wide] = at_points.logsumexp(0) - math.log(CELL_POINTS)
        # What training never met is given the chance of one more row, by the rule of succession.
        novelty = schema.unseen(values).sum(1) * math.log(self.training_rows + 2)
        return result + schema.log_stretch(values) - novelty

    def sample(
        self,
        n: int = 1,
        seed: int | None = None,
        given: Mapping[str, Any] | None = None,
        sampler: Sampler | None = None,
    ) -> Any:
        """An array (n, columns), or a DataFrame if a column holds text. `given` fixes columns."""
        return self.schema.array(self.sample_values(n, seed, given, sampler))

    def sample_values(
        self,
        n: int,
        seed: int | None = None,
        given: Mapping[str, Any] | None = None,
        sampler: Sampler | None = None,
    ) -> Tensor:
        if not isinstance(n, int | np.integer) or n < 1:
            raise EBMError(f"The number of samples must be a positive integer, not {n!r}.")
        sampler, generator, latent = sampler or Ladder(), generator_for(seed), self.latent
        if not hasattr(sampler, "draw"):
            raise EBMError("sampler must be an object such as ebm.samplers.Markov(HMC()).")
        if not isinstance(given or {}, Mapping):
            raise EBMError("given must map columns to values, as in given.COLUMN=VALUE.")
        if not given:
            y = sampler.draw(latent.target, int(n), generator)
            return self.schema.decode(latent.transform.inverse(y))
        row = self._given_row(given)
        values = self.schema.decode(
            sample_given(latent, self.schema.encode(row), n, sampler, generator)
        )
        return self.schema.with_derived(torch.where(row.isnan(), values, row))

    def _given_row(self, given: Mapping[str, Any]) -> Tensor:
        row = np.full((1, len(self.columns)), np.nan, dtype=object)
        chosen = find_columns(list(given), self.columns)
        row[0, chosen] = list(given.values())
        values = self.schema.values(row)
        for j in chosen:
            column, value = self.schema.columns[j], float(values[0, j])
            if column.formula:
                raise EBMError(
                    f"{column.name!r} is {column.describe()}; give those columns instead."
                )
            if self.schema.unseen(values)[0, j] or not column.allows(value):
                known = ", ".join(map(str, column.levels)) or column.describe()
                raise EBMError(f"{row[0, j]!r} is not a value of {column.name!r} ({known}).")
        return values

    def calibrate(self, ordinary: Tensor, untouched: Tensor) -> None:
        """Set up outlier scores from `ordinary` values, and p-values from `untouched` ones."""
        self.outliers = OutlierRule.fit(self.latent, self.schema, ordinary, untouched)

    @property
    def outlier_rule(self) -> OutlierRule:
        if self.outliers is None:
            raise EBMError(
                "Outlier scores need an OutlierDetector, or the best.ckpt of a finished run."
            )
        return self.outliers

    def outlier_score(self, x: Any) -> np.ndarray:
        """Higher is stranger."""
        return self.outlier_rule.scores(self.latent, self.schema, self.schema.values(x)).numpy()

    def p_value(self, x: Any) -> np.ndarray:
        """For a row like the training data, P(p ≤ α) ≤ α."""
        return self.outlier_rule.p_values(torch.from_numpy(self.outlier_score(x))).numpy()

    def blame(self, x: Any) -> np.ndarray:
        """How much each cell adds to its row's outlier score: (rows, columns)."""
        return self.outlier_rule.blame(self.latent, self.schema, self.schema.values(x)).numpy()

    def impute(self, x: Any, coverage: float = 0.9) -> tuple[Any, Any, Any]:
        """`x` with its gaps filled, and the lower and upper ends of each cell's interval."""
        values = self.schema.values(x)
        found = impute(self.latent, self.schema, values, coverage)
        filled, lower, upper = (self.schema.written_into(x, each, values.isnan()) for each in found)
        return filled, lower, upper

    def denoise(self, x: Any, sigma: Any) -> Any:
        """The posterior mean of the clean rows, under Gaussian noise in the data's own units."""
        values = self.schema.values(x)
        clean = denoise(self.latent, self.schema, values, noise_scales(self.schema, sigma))
        return self.schema.written_into(x, clean, (clean != values) & ~values.isnan())

    def cluster(self, x: Any, depth: float = 1.0) -> tuple[np.ndarray, Any]:
        """Each row's cluster and each cluster's mode. Valleys under `depth` nats part nothing."""
        labels, peaks = modes.cluster(self.latent, self._filled(x), depth)
        return labels.numpy(), self.schema.array(self.schema.decode(peaks))

    @torch.no_grad()
    def features(self, x: Any) -> np.ndarray:
        """The network's last hidden layer for each row."""
        level = self.latent.level
        hidden = getattr(level.net, "features", None)
        if hidden is None:
            raise EBMError(f"{type(level.net).__name__} has no features(x, sigma) method.")
        y = self.latent.transform.forward(self._filled(x))[0]
        return in_chunks(lambda rows: hidden(*level.inputs(rows)), y, CHUNK_ROWS).numpy()

    def _filled(self, x: Any) -> Tensor:
        return gaps.fill_centrally(self.latent, self.schema.encode(self.schema.values(x)))
