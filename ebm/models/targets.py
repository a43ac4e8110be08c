"""Targets, between their recorded values and the rows that a network sees."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ebm.models.features import have_long_tails
from ebm.tensors import generator_for, uniform_like
from ebm.transforms.schema import Schema
from ebm.transforms.transform import Transform

CELL_POINTS = 16


def _coordinates(schema: Schema, values: Tensor, positions: Tensor) -> Tensor:
    parts = zip(schema.columns, values.T, positions.T, strict=True)
    return torch.stack([column.encode(cells, at) for column, cells, at in parts], 1)


@dataclass(frozen=True)
class OneHot:
    """A target with categories."""

    schema: Schema

    @property
    def dim(self) -> int:
        return len(self.schema.columns[0].categories)

    def encode(self, values: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """As `Targets.encode`. A probability needs no Jacobian."""
        return (values == torch.arange(self.dim)).double(), values.new_zeros(len(values))


@dataclass(frozen=True)
class Targets:
    """Numbers. A rounded value stands for its cell, and a heap for a wide one, not a spike."""

    schema: Schema
    transform: Transform

    @classmethod
    def fit(cls, schema: Schema, values: Tensor, kind: str = "auto") -> "Targets":
        x = _coordinates(schema, values, uniform_like(values, generator_for(0, "targets")) - 0.5)
        if kind == "auto":
            kind = "warp" if have_long_tails(x).any() else "whiten"
        return cls(schema, Transform.fit(x, kind))

    @property
    def dim(self) -> int:
        return len(self.schema.columns)

    def encode(self, values: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """y at a random place in each value's cell, and log |det ∂y/∂value|."""
        positions = uniform_like(values, generator) - 0.5
        return self.transform.forward(_coordinates(self.schema, values, positions))

    def unscaled(self, y: Tensor) -> Tensor:
        """(..., dim) in the data's units, but still with a gap opened for each heap."""
        return self.transform.inverse(y.reshape(-1, self.dim)).view(y.shape)

    def decode(self, x: Tensor, valid: bool = True) -> Tensor:
        """Values from `unscaled` points. Unless `valid`, they are not rounded to their grid."""
        parts = zip(self.schema.columns, x.unbind(-1), strict=True)
        return torch.stack([column.decode(cells, valid) for column, cells in parts], -1)

    def log_prob(self, values: Tensor, log_density: Callable[[Tensor], Tensor]) -> Tensor:
        """The mean density over the cell of each row of `values`, in the data's units.

        `log_density` takes points (n, B, dim), as the network sees them.
        """
        has_cells = any(column.step or column.atoms for column in self.schema.columns)
        count = CELL_POINTS if has_cells else 1
        lattice = torch.quasirandom.SobolEngine(self.dim).draw(count, dtype=values.dtype)
        positions = (lattice + 0.5 / count - 0.5).repeat_interleave(len(values), 0)
        x = _coordinates(self.schema, values.repeat(count, 1), positions)
        y, log_det = (part.unflatten(0, (count, -1)) for part in self.transform.forward(x))
        return (log_density(y) + log_det).logsumexp(0) - math.log(count)
