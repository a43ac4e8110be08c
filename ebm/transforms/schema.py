"""A table's columns together: named data ↔ values ↔ continuous coordinates.

Values are float64 (rows, columns), with a category as its index and an empty cell as NaN. The
model's *variables* are the columns and then any parts of them. Each variable is derived, discrete,
or an axis of the energy's coordinates x.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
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
    parts: list[Column] = field(default_factory=list)
    discrete: list[int] = field(default_factory=list)  # variables, in the order they are drawn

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

    @property
    def variables(self) -> list[Column]:
        return self.columns + self.parts

    @cached_property
    def modelled(self) -> list[int]:
        """The variable of each coordinate."""
        free = (j for j, column in enumerate(self.variables) if column.kind != "derived")
        return sorted(set(free) - set(self.discrete))

    @cached_property
    def axes(self) -> list[Column]:
        return [self.variables[j] for j in self.modelled]

    @property
    def is_format_1(self) -> bool:
        return not self.types

    @property
    def is_binary(self) -> bool:
        return not self.discrete and all(len(column.categories) == 2 for column in self.axes)

    def temporal(self, j: int) -> str | None:
        """One of date, datetime, time and duration, if column j's values are seconds."""
        return self.cell_types[j].temporal

    def describe(self, j: int) -> str:
        column, temporal = self.columns[j], self.temporal(j)
        if temporal and column.kind not in ("derived", "categorical"):
            return temporal
        if column.is_split:
            pieces = [name.removeprefix(f"{column.name}: ") for name in column.formula]
            return f"{temporal or 'a sum'}, from {', '.join(pieces)}"
        ties = [f"often equal to {self.variables[k].name}" for k in column.ties]
        role = ["discrete"] if j in self.discrete and not column.categories else []
        return ", ".join([column.describe(), *role, *ties])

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

    def expanded(self, values: Tensor) -> Tensor:
        """From values of the columns to those of all variables."""
        if values.shape[1] == len(self.variables):
            return values
        parts = [column.part.of(values, self) for column in self.parts if column.part]
        return torch.cat([values, torch.stack(parts, 1)], 1)

    def encode(self, values: Tensor, position: Tensor | None = None) -> Tensor:
        """Coordinates at `position` in each cell, or at its centre. Unseen categories are empty."""
        cells = (values := self.expanded(values))[:, self.modelled]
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
        pairs = zip(self.axes, values[:, self.modelled].T, strict=True)
        return torch.stack([column.log_stretch(cells) for column, cells in pairs]).sum(0)

    def decode(self, x: Tensor, valid: bool = True) -> Tensor:
        """Values of the variables. Those that the axes do not fix are empty."""
        values = x.new_full((len(x), len(self.variables)), math.nan)
        for j, column, axis in zip(self.modelled, self.axes, x.T, strict=True):
            values[:, j] = column.decode(axis, valid or bool(column.categories))
        return self.with_derived(values)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {column.name: j for j, column in enumerate(self.variables)}

    @cached_property
    def _derived(self) -> list[tuple[int, Column]]:
        """Each after those that it is computed from."""
        derived = {c.name: c for c in self.variables if c.kind == "derived"}
        order = TopologicalSorter({name: c.formula for name, c in derived.items()}).static_order()
        return [(self._positions[name], derived[name]) for name in order if name in derived]

    def with_derived(self, values: Tensor) -> Tensor:
        values = values.clone()
        for j, column in self._derived:
            values[:, j] = column.snap(self._derive(column, values))
        return values

    def snapped(self, values: Tensor) -> Tensor:
        """Valid values near these. A column's parts follow it here, and not it its parts."""
        values = values.clone()
        for j, column in enumerate(self.columns):
            if column.kind != "derived" or column.is_split:
                cells, unit = values[:, j], self.cell_types[j].unit
                if column.is_split and self.temporal(j):
                    cells = (cells / unit).round() * unit
                values[:, j] = column.settled(cells)
        for j, column in self._derived:
            if j < len(self.columns) and not column.is_split:
                values[:, j] = column.snap(self._derive(column, values))
        return self.expanded(values[:, : len(self.columns)])

    def _derive(self, column: Column, values: Tensor) -> Tensor:
        total, variables = values.new_full((len(values),), column.origin), self.variables
        for name, slope in column.formula.items():
            j = self._positions[name]
            total = total + slope * variables[j].numbers(values[:, j])
        return total

    def unseen(self, values: Tensor) -> Tensor:
        """Cells unlike any in training: a new category, or a broken constant or formula."""
        values = self.expanded(values)
        cells = (values == UNSEEN) & torch.tensor([bool(c.categories) for c in self.variables])
        for j, column in self._derived:
            if not column.categories and not column.is_split:
                cells[:, j] = (values[:, j] - self._derive(column, values)).abs() > column.tolerance
        return cells
