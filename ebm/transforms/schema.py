"""A table's columns together: named data ↔ values ↔ continuous coordinates.

Values are float64 (rows, columns), with a category as its index and an empty cell as NaN.
Coordinates x have one axis for each column that is not derived.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebm.errors import EBMError
from ebm.tensors import as_rows
from ebm.transforms.columns import UNSEEN, Column


def label_key(label: object) -> str:
    """Names and categories match whatever their letter case, spacing and Unicode form."""
    text = unicodedata.normalize("NFKC", str(label)).casefold()
    text = " ".join(text.replace("_", " ").split())
    # One empty cell is enough for pandas to turn the code 7 into 7.0, or True into 1.
    return {"true": "1", "false": "0"}.get(text) or re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def find_columns(wanted: Sequence[str], present: Sequence[object]) -> list[int]:
    """The position of each wanted name; an exact match wins over a loose one."""
    exact = {str(name): j for j, name in enumerate(present)}
    loose = {label_key(name): j for j, name in enumerate(present)}
    found = [exact.get(name, loose.get(label_key(name), -1)) for name in wanted]
    if absent := [repr(name) for name, j in zip(wanted, found, strict=True) if j < 0]:
        raise EBMError(
            f"No column named {', '.join(absent)}. The columns are: {', '.join(map(str, present))}."
        )
    return found


@dataclass(frozen=True)
class Schema:
    columns: list[Column]
    named: bool = True  # False for a bare array, whose columns match by position
    shape: Sequence[int] = ()  # of a row, unless it is flat

    @classmethod
    def continuous(cls, names: Sequence[str]) -> "Schema":
        return cls([Column(name, "continuous") for name in names])

    @classmethod
    def of_shape(cls, shape: Sequence[int]) -> "Schema":
        columns = [Column(f"column_{j + 1}", "continuous") for j in range(math.prod(shape))]
        return cls(columns, named=False, shape=list(shape) if len(shape) > 1 else [])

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
        return all(len(column.levels) == 2 for column in self.axes)

    def values(self, data: Any) -> Tensor:
        """From a DataFrame, matched by name, or from an array with the columns in order."""
        if hasattr(data, "to_frame") and self.named and len(self.columns) > 1:  # a Series: one row
            data = data.to_frame().T
        if hasattr(data, "columns"):
            pairs = zip(self.columns, self._positions(data), strict=True)
            values = torch.stack([_from_series(c, data.iloc[:, j]) for c, j in pairs], 1)
        elif any(column.is_text for column in self.columns):
            import pandas as pd

            return self.values(pd.DataFrame(np.atleast_2d(np.asarray(data, dtype=object))))
        else:
            values = as_rows(data, len(self.columns)).clone()
        for j, column in enumerate(self.columns):
            if values[:, j].isinf().any():
                raise EBMError(f"Column {column.name!r} holds an infinite value.")
            if column.levels and not column.is_text:
                values[:, j] = _numeric_codes(column, values[:, j])
        return values

    def _positions(self, frame: Any) -> list[int]:
        if self.named and any(isinstance(name, str) for name in frame.columns):
            return find_columns(self.names, frame.columns)
        if frame.shape[1] != len(self.columns):
            raise EBMError(f"Expected {len(self.columns)} columns, got {frame.shape[1]}.")
        return list(range(len(self.columns)))

    def written_into(self, data: Any, values: Tensor, where: Tensor) -> Any:
        """A copy of `data` in which only the cells `where` have changed, to `values`."""
        if hasattr(data, "columns"):
            result, positions = data.copy(), self._positions(data)
        else:
            text = any(column.is_text for column in self.columns)
            result = np.array(data, dtype=object) if text else as_rows(data).numpy().copy()
            result, positions = result.reshape(where.shape), list(range(len(self.columns)))
        for column, j, cells, chosen in zip(
            self.columns, positions, values.T, where.T, strict=True
        ):
            if chosen.any():
                new = _typed(column, cells[chosen])
                if hasattr(data, "columns"):
                    result.isetitem(j, _with_cells(data.iloc[:, j], chosen.numpy(), new))
                else:
                    result[chosen.numpy(), j] = new
        return result

    def array(self, values: Tensor) -> Any:
        """An array of numbers, or a DataFrame if a column holds text."""
        if any(column.is_text for column in self.columns):
            return self.frame(values)
        return np.stack([labels_of(c, v) for c, v in zip(self.columns, values.T, strict=True)], 1)

    def frame(self, values: Tensor) -> Any:
        import pandas as pd

        return pd.DataFrame(self.series(values))

    def series(self, values: Tensor) -> dict[str, Any]:
        """Each column as an array of its own type."""
        return {c.name: _typed(c, cells) for c, cells in zip(self.columns, values.T, strict=True)}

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
            values[:, j] = column.decode(axis, valid or bool(column.levels))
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
            if column.levels:
                cells[:, j] = values[:, j] == UNSEEN
            elif column.kind == "derived":
                cells[:, j] = (values[:, j] - self._derive(column, values)).abs() > column.tolerance
        return cells


def _from_series(column: Column, series: Any) -> Tensor:
    if column.is_text:
        index = {label_key(level): float(code) for code, level in enumerate(column.levels)}
        codes, labels = series.factorize()  # an empty cell gets −1, so the NaN at the end
        table = np.array([*(index.get(label_key(label), UNSEEN) for label in labels), math.nan])
        return torch.from_numpy(table[codes])
    try:
        return torch.tensor(series.to_numpy(dtype=np.float64, na_value=np.nan))
    except (TypeError, ValueError) as error:
        raise EBMError(f"Column {column.name!r} must hold numbers: {error}") from error


def _numeric_codes(column: Column, cells: Tensor) -> Tensor:
    levels = cells.new_tensor(column.levels)
    nearest = torch.bucketize(cells.contiguous(), (levels[1:] + levels[:-1]) / 2)
    known = torch.isclose(cells, levels[nearest], rtol=1e-6, atol=0)
    return torch.where(cells.isnan(), cells, torch.where(known, nearest, UNSEEN))


def labels_of(column: Column, cells: Tensor) -> Any:
    return np.array(column.levels)[cells.long().numpy()] if column.levels else cells.numpy()


def _typed(column: Column, cells: Tensor) -> Any:
    labels = labels_of(column, cells)
    whole = column.decimals == 0 or (column.levels and not column.is_text)
    whole = whole and (labels == labels.round()).all() and (abs(labels) < 2**53).all()
    return labels.astype(np.int64) if whole else labels


def _with_cells(series: Any, chosen: np.ndarray, new: np.ndarray) -> Any:
    """`series` with new cells, in its own type if that can hold them."""
    kind = str(series.dtype)
    if kind == "category":
        return _with_cells(series.astype(object).convert_dtypes(), chosen, new).astype("category")
    if kind in ("str", "string") or new.dtype.kind == "U":
        series, new = series if kind == "str" else series.astype("string"), new.astype(str)
    elif new.dtype.kind == "b":
        series = series.astype("boolean")
    elif new.dtype.kind == "f" and kind.lower() == "float32":
        new = new.astype(np.float32)
    elif new.dtype.kind == "f" or kind == "object":
        series = series.astype(np.float64)
    series = series.copy()
    series.iloc[np.flatnonzero(chosen)] = new
    return series
