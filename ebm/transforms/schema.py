"""A table's columns together: named data ↔ values ↔ continuous coordinates.

Values are float64 (rows, columns), with a category as its index and an empty cell as NaN.
Coordinates x have one axis for each column that is not derived.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ebm.transforms import conversion
from ebm.transforms.celltypes import CellType
from ebm.transforms.columns import UNSEEN, Column
from ebm.transforms.labels import find_columns

__all__ = ["Schema", "find_columns"]


@dataclass(frozen=True)
class Schema:
    columns: list[Column]
    named: bool = True  # False for a bare array, whose columns match by position
    shape: Sequence[int] = ()  # of a row, unless it is flat
    # By name, the fields of each column's `CellType`. Checkpoints of format 1 have none.
    types: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def continuous(cls, names: Sequence[str]) -> "Schema":
        return cls([Column(name, "continuous") for name in names], types={n: {} for n in names})

    @cached_property
    def cell_types(self) -> list[CellType]:
        return [CellType(**self.types.get(name, {})) for name in self.names]

    @classmethod
    def of_shape(cls, shape: Sequence[int]) -> "Schema":
        columns = [Column(f"column_{j + 1}", "continuous") for j in range(math.prod(shape))]
        types: dict[str, dict[str, Any]] = {column.name: {} for column in columns}
        return cls(columns, False, list(shape) if len(shape) > 1 else [], types)

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def modelled(self) -> list[int]:
        """The column of each coordinate."""
        return [j for j, column in enumerate(self.columns) if column.kind != "derived"]

    @cached_property
    def axes(self) -> list[Column]:
        return [self.columns[j] for j in self.modelled]

    @property
    def is_binary(self) -> bool:
        return all(len(column.categories) == 2 for column in self.axes)

    def temporal(self, j: int) -> str | None:
        """One of date, datetime, time and duration, if column j's values are seconds."""
        return self.cell_types[j].temporal

    def values(self, data: Any) -> Tensor:
        """From a pandas, polars or Arrow table, matched by name, or from an array, in order."""
        return conversion.to_values(self, data)

    def written_into(self, data: Any, values: Tensor, where: Tensor) -> Any:
        """A copy of `data` in which only the cells `where` have changed, to `values`."""
        return conversion.written_into(self, data, values, where)

    def array(self, values: Tensor) -> Any:
        """An array of numbers, or a DataFrame if a column holds anything else."""
        return conversion.to_array(self, values)

    def frame(self, values: Tensor) -> Any:
        """A DataFrame with the training columns' own names and types."""
        return conversion.to_frame(self, values)

    def encode(self, values: Tensor, position: Tensor | None = None) -> Tensor:
        """Coordinates at `position` in each cell, or at its centre. Unseen categories are empty."""
        cells = values[:, self.modelled]
        position = torch.zeros_like(cells) if position is None else position
        x = [c.encode(v, p) for c, v, p in zip(self.axes, cells.T, position.T, strict=True)]
        return torch.stack(x, 1).masked_fill(self.unseen(values)[:, self.modelled], math.nan)

    def along_axes(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Differentiable coordinates of the modelled columns alone, and each cell's stretch."""
        pairs = list(zip(self.axes, cells.T, strict=True))
        x = torch.stack([column.encode(each, 0.0) for column, each in pairs], 1)
        return x, torch.stack([column.log_stretch(each) for column, each in pairs], 1)

    def from_axes(self, x: Tensor) -> Tensor:
        """The inverse of `along_axes`, which does not round."""
        return torch.stack(
            [c.decode(each, False) for c, each in zip(self.axes, x.T, strict=True)], 1
        )

    def log_stretch(self, values: Tensor) -> Tensor:
        pairs = zip(self.columns, values.T, strict=True)
        return torch.stack([column.log_stretch(cells) for column, cells in pairs]).sum(0)

    def decode(self, x: Tensor, valid: bool = True) -> Tensor:
        values = x.new_zeros(len(x), len(self.columns))
        for j, column, axis in zip(self.modelled, self.axes, x.T, strict=True):
            values[:, j] = column.decode(axis, valid or bool(column.categories))
        return self.with_derived(values)

    def with_derived(self, values: Tensor) -> Tensor:
        values = values.clone()
        for j, column in enumerate(self.columns):
            if column.kind == "derived":
                values[:, j] = column.snap(self._derive(column, values))
        return values

    def _derive(self, column: Column, values: Tensor) -> Tensor:
        total = values.new_full((len(values),), column.origin)
        for name, slope in column.formula.items():
            j = self.names.index(name)
            total = total + slope * self.columns[j].numbers(values[:, j])
        return total

    def unseen(self, values: Tensor) -> Tensor:
        """Cells unlike any in training: a new category, or a broken constant or formula."""
        cells = torch.zeros_like(values, dtype=torch.bool)
        for j, column in enumerate(self.columns):
            if column.categories:
                cells[:, j] = values[:, j] == UNSEEN
            elif column.kind == "derived":
                cells[:, j] = (values[:, j] - self._derive(column, values)).abs() > column.tolerance
        return cells
