"""What every trained model of a table offers, whether its columns are real or binary."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebm.errors import EBMError, NormalizerError
from ebm.inference.conformal import Conformal, calibrated
from ebm.inference.impute import Imputed
from ebm.normalizer import LogZ
from ebm.tensors import generator_for, in_chunks, sample_count
from ebm.transforms.schema import Schema, find_columns

CHUNK_ROWS, CHUNK_VALUES, MOST_REDRAWS = 8192, 2**19, 8


class TableModel:
    """Methods take an array or tensor with the columns in order, or a DataFrame with names."""

    schema: Schema
    training_rows: int
    normalizer: LogZ | None
    outliers: Conformal | None

    def _estimate_log_z(self, seed: int) -> LogZ:
        raise NotImplementedError

    def _log_density(self, values: Tensor) -> Tensor:
        """log p + log Z of the cells that are neither empty nor unseen."""
        raise NotImplementedError

    def _draw(self, x: Tensor, n: int, sampler: Any, generator: torch.Generator) -> Tensor:
        """n completions of one row of coordinates, whose NaNs are free."""
        raise NotImplementedError

    def _imputed(self, values: Tensor, coverage: float) -> Imputed:
        raise NotImplementedError

    def scores(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def calibrate(self, ordinary: Tensor, untouched: Tensor) -> None:
        """Set up outlier scores from `ordinary` values, and p-values from `untouched` ones."""
        raise NotImplementedError

    @property
    def columns(self) -> list[str]:
        return self.schema.names

    @property
    def log_z(self) -> LogZ:
        """Estimated at first use for a checkpoint saved in mid-run."""
        return self.normalizer or self.normalize()

    def normalize(self, seed: int = 0) -> LogZ:
        self.normalizer = self._estimate_log_z(seed)
        return self.normalizer

    def novelty(self, values: Tensor) -> Tensor:
        """What training never met gets the chance of one more row, by the rule of succession."""
        return self.schema.unseen(values).sum(1) * math.log(self.training_rows + 2)

    def energy(self, x: Any) -> np.ndarray:
        """−log p(x) up to a constant. It needs no normaliser."""
        values = self.schema.values(x)
        rows = min(CHUNK_ROWS, CHUNK_VALUES // values.shape[1])
        return (self.novelty(values) - in_chunks(self._log_density, values, rows)).numpy()

    def log_prob(self, x: Any) -> np.ndarray:
        """log p of each row, in nats."""
        if not self.log_z.converged:
            raise NormalizerError(
                f"log Z has not converged: {self.log_z.failure}. "
                "The unnormalised energy and samples are still available."
            )
        return -self.energy(x) - self.log_z.value

    def sample(
        self,
        n: int = 1,
        seed: int | None = None,
        given: Mapping[str, Any] | None = None,
        sampler: Any = None,
    ) -> Any:
        """An array (n, columns), or a DataFrame if a column holds text. `given` fixes columns."""
        return self.schema.array(self.sample_values(n, seed, given, sampler))

    def sample_values(
        self,
        n: int,
        seed: int | None = None,
        given: Mapping[str, Any] | None = None,
        sampler: Any = None,
    ) -> Tensor:
        if not isinstance(given or {}, Mapping):
            raise EBMError("given must map columns to values, as in given.COLUMN=VALUE.")
        row = self._given_row(given or {})
        schema, generator, kept = self.schema, generator_for(seed), row[:0]
        low, high = row.new_tensor([(c.low, c.high) for c in schema.columns]).T
        computed = torch.tensor([bool(column.formula) for column in schema.columns])
        size = n = sample_count(n)
        for _ in range(MOST_REDRAWS):
            x = self._draw(schema.encode(row), size, sampler, generator)
            if not x.isfinite().all():
                raise EBMError(
                    "The sampler reached values that are not finite; the model is broken."
                )
            values = schema.with_derived(torch.where(row.isnan(), schema.decode(x), row))
            # Clamping a computed column to its range would break its formula, so we draw again.
            kept = torch.cat(
                [kept, values[~(((values < low) | (values > high)) & computed).any(1)]]
            )
            if len(kept) >= n:
                return kept[:n]
            size = min(4 * n, math.ceil(1.5 * (n - len(kept)) * n / (len(kept) + 1))) + 16
        raise EBMError("Hardly any sample keeps the computed columns within their range.")

    def _given_row(self, given: Mapping[str, Any]) -> Tensor:
        if not given:
            return torch.full((1, len(self.columns)), math.nan, dtype=torch.float64)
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
                known = ", ".join(map(str, column.categories)) or column.describe()
                raise EBMError(f"{row[0, j]!r} is not a value of {column.name!r} ({known}).")
        return values

    @property
    def outlier_rule(self) -> Conformal:
        return calibrated(self.outliers)

    def outlier_score(self, x: Any) -> np.ndarray:
        """Higher is stranger."""
        return self.scores(self.schema.values(x)).numpy()

    def p_value(self, x: Any) -> np.ndarray:
        """For a row like the training data, P(p ≤ α) ≤ α."""
        return self.outlier_rule.p_values(self.scores(self.schema.values(x))).numpy()

    def blame(self, x: Any) -> np.ndarray:
        """How far a row's outlier score falls when each cell is blanked: (rows, columns)."""
        values = self.schema.values(x)
        blanks = torch.eye(values.shape[1], dtype=torch.bool)
        without = [self.scores(values.masked_fill(blank, math.nan)) for blank in blanks]
        return (self.scores(values)[:, None] - torch.stack(without, 1)).numpy()

    def impute_values(self, values: Tensor, coverage: float) -> Imputed:
        if not isinstance(coverage, float) or not 0 < coverage < 1:
            raise EBMError(f"coverage must lie between 0 and 1, not {coverage!r}.")
        return self._imputed(values, coverage)

    def impute(self, x: Any, coverage: float = 0.9) -> tuple[Any, Any, Any]:
        """`x` with its gaps filled, and the lower and upper ends of each cell's interval."""
        values = self.schema.values(x)
        found = self.impute_values(values, coverage)
        filled, lower, upper = (self.schema.written_into(x, each, values.isnan()) for each in found)
        return filled, lower, upper
