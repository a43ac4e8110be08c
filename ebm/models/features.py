"""Columns of any kind, with gaps, as the context of a network."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ebm.tensors import generator_for
from ebm.transforms.robust import FEWEST_POOLED
from ebm.transforms.schema import Schema
from ebm.transforms.transform import Transform

DAY = 86_400.0
PERIODS = {"time": [DAY], "date": [7 * DAY, 365.2425 * DAY]}
PERIODS["datetime"] = PERIODS["time"] + PERIODS["date"]
MOST_LEVELS, MOST_FITTED_ROWS = 256, 50_000
LARGEST_SKEW, LARGEST_KURTOSIS = 1.0, 6.0
FARTHEST = 8.0  # in standard deviations
RIDGE = 0.01


def have_long_tails(x: Tensor) -> Tensor:
    """For each column of `x`, whether a linear scale would crowd most rows into a small stretch."""
    z = (x - x.mean(0)) / x.std(0)
    return (z.pow(3).mean(0).abs() > LARGEST_SKEW) | (z.pow(4).mean(0) > LARGEST_KURTOSIS)


@dataclass(frozen=True)
class Features:
    """Numbers are whitened, categories are one-hot, and dates also give their phases.

    A gap counts as the column's mean and, if training met gaps there, sets a flag. A rare or new
    category sets no input.
    """

    schema: Schema
    levels: dict[int, list[int]]  # by column, the categories that have an input
    flagged: list[int]  # the columns whose gaps have one
    scalings: list[tuple[list[int], Transform]]  # of the columns of numbers
    whitening: Tensor

    @classmethod
    def fit(cls, schema: Schema, values: Tensor) -> "Features":
        values, levels, numbers = values[:MOST_FITTED_ROWS], {}, []
        filled, generator = values.clone(), generator_for(0, "features")
        for j, column in enumerate(schema.columns):
            gaps = values[:, j].isnan()
            seen = values[~gaps, j]
            if column.categories:
                counts, codes = seen.long().bincount().sort(descending=True, stable=True)
                levels[j] = codes[counts >= FEWEST_POOLED][:MOST_LEVELS].tolist()
            elif len(seen.unique()) > 1:
                numbers.append(j)
                picks = torch.randint(len(seen), (int(gaps.sum()),), generator=generator)
                filled[gaps, j] = seen[picks]
        long = have_long_tails(filled) & (len(values) >= 4 * FEWEST_POOLED)
        kinds = {
            "standardize": [j for j in numbers if not long[j]],
            "warp": [j for j in numbers if long[j]],
        }
        scalings = [(js, Transform.fit(filled[:, js], kind)) for kind, js in kinds.items() if js]
        flagged = (values.isnan().sum(0) >= FEWEST_POOLED).nonzero()[:, 0].tolist()
        features = cls(schema, levels, flagged, scalings, torch.empty(0))
        z = features._scaled(values)
        std = z.square().mean(0).sqrt().clamp(min=1e-3)
        spectrum, axes = torch.linalg.eigh((z / std).T @ (z / std) / len(z))
        # With few rows a column, the thin directions are mostly noise.
        gains = (spectrum + RIDGE + z.shape[1] / len(z)).rsqrt()
        return replace(features, whitening=(axes * gains) @ axes.T / std[:, None])

    @property
    def size(self) -> int:
        return self(torch.zeros(1, len(self.schema.columns), dtype=torch.float64)).shape[1]

    def _scaled(self, values: Tensor) -> Tensor:
        parts = [scaling.columnwise(values[:, js])[0] for js, scaling in self.scalings]
        return torch.cat([values[:, :0], *parts], 1).nan_to_num()

    def __call__(self, values: Tensor) -> Tensor:
        """The schema's values (n, columns) to contexts (n, size), in float32."""
        parts = [(self._scaled(values) @ self.whitening).clamp(-FARTHEST, FARTHEST)]
        parts += [values[:, [j]] == values.new_tensor(codes) for j, codes in self.levels.items()]
        parts.append(values[:, self.flagged].isnan())
        for j in range(values.shape[1]):
            if periods := PERIODS.get(self.schema.temporal(j) or ""):
                lengths = values.new_tensor(periods)
                angles = 2 * math.pi * (values[:, [j]] % lengths) / lengths
                parts += [angles.sin().nan_to_num(), angles.cos().nan_to_num()]
        context = torch.cat([part.float() for part in parts], 1)
        # Columns that tell nothing leave p(y) itself to be learnt, and a network needs some input.
        return context if context.shape[1] else context.new_zeros(len(context), 1)
