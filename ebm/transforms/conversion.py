"""Between users' frames and arrays, and a schema's values.

A cell that the model does not change is never rebuilt from its value: it is carried over.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ebm.errors import EBMError
from ebm.frames import arrow_cells, as_frame, is_arrow, like, native
from ebm.tensors import as_rows
from ebm.transforms import temporal
from ebm.transforms.celltypes import CellType, as_categorical
from ebm.transforms.columns import UNSEEN, Column
from ebm.transforms.labels import KEYS, code_key, find_columns, find_labels

if TYPE_CHECKING:
    from ebm.transforms.schema import Schema

LARGEST_EXACT_INTEGER = 2**53


def needs_frame(schema: "Schema") -> bool:
    """Whether some column's cells are more than numbers."""
    pairs = zip(schema.columns, schema.cell_types, strict=True)
    return any(column.is_text or kind.width or kind.temporal for column, kind in pairs)


def column_labels(schema: "Schema") -> list[Any]:
    """The columns' names as the training frame had them, integers and all."""
    labels = [
        name if kind.label is None else kind.label
        for name, kind in zip(schema.names, schema.cell_types, strict=True)
    ]
    return [tuple(label) if isinstance(label, list) else label for label in labels]


def positions(schema: "Schema", frame: Any) -> list[int]:
    """Where each of the schema's columns is in `frame`."""
    by_label = any(kind.label is not None for kind in schema.cell_types)
    if by_label and not set(schema.names) <= set(map(str, frame.columns)):
        by_label = list(frame.columns) != list(range(len(schema.columns)))  # pandas' "no names"
    if schema.named and (by_label or any(isinstance(name, str) for name in frame.columns)):
        return find_columns(schema.names, list(frame.columns))
    if frame.shape[1] != len(schema.columns):
        raise EBMError(f"Expected {len(schema.columns)} columns, got {frame.shape[1]}.")
    return list(range(len(schema.columns)))


def to_values(schema: "Schema", data: Any) -> Tensor:
    data = as_frame(data)
    if hasattr(data, "to_frame") and schema.named and len(schema.columns) > 1:  # one row
        data = data.to_frame().T
    if hasattr(data, "columns"):
        values = _from_frame(schema, data, positions(schema, data))
    elif needs_frame(schema):
        import pandas as pd

        frame = pd.DataFrame(np.atleast_2d(np.asarray(data, dtype=object)), dtype=object)
        values = _from_frame(schema, frame, positions(replace(schema, named=False), frame))
    else:
        values = as_rows(data, len(schema.columns), schema.shape).clone()
    for j, column in enumerate(schema.columns):
        if values[:, j].isinf().any():
            raise EBMError(f"Column {column.name!r} holds an infinite value.")
        if column.categories and not column.is_text:
            values[:, j] = _numeric_codes(
                column, values[:, j], 1e-15 if schema.temporal(j) else 1e-6
            )
    return values


def given_values(schema: "Schema", data: Any, optional: list[int] | None = None) -> Tensor:
    """From a mapping or a frame of some columns; with `optional`, only those may be absent."""
    data = as_frame(data)
    if isinstance(data, Mapping):
        row = np.full((1, len(schema.columns)), np.nan, dtype=object)
        for j, value in zip(
            find_columns([*map(str, data)], schema.names), data.values(), strict=True
        ):
            row[0, j] = value
        return to_values(schema, row) if data else torch.from_numpy(row.astype(float))
    if not hasattr(data, "columns"):
        return to_values(schema, data)
    if optional is None:
        places = dict(enumerate(find_columns([*map(str, data.columns)], schema.names)))
        data = data.set_axis([schema.names[j] for j in places.values()], axis=1)
        return to_values(replace(schema, named=True), data.reindex(columns=schema.names))
    return to_values(schema, data.assign(**{schema.names[j]: math.nan for j in optional}))


def _from_frame(schema: "Schema", frame: Any, places: list[int]) -> Tensor:
    parts = zip(schema.columns, schema.cell_types, places, strict=True)
    return torch.stack([_from_series(c, kind, native(frame.iloc[:, j])) for c, kind, j in parts], 1)


def _from_series(column: Column, kind: CellType, series: Any) -> Tensor:
    if column.is_text:
        codes, labels = series.factorize()  # an empty cell gets −1, so the NaN at the end
        found = find_labels(labels, column.categories, (*KEYS, code_key) if kind.is_code else KEYS)
        table = np.array([*(j if j >= 0 else UNSEEN for j in found), math.nan])
        return torch.from_numpy(table[codes])
    if kind.temporal:
        try:
            return torch.tensor(temporal.to_seconds(series, kind))
        except EBMError as error:
            raise EBMError(f"Column {column.name!r}: {error}") from error
    try:
        if series.dtype == "category":
            series = series.astype(object)
        return torch.tensor(series.to_numpy(dtype=np.float64, na_value=np.nan))
    except (TypeError, ValueError) as error:
        raise EBMError(f"Column {column.name!r} must hold numbers: {error}") from error


def _numeric_codes(column: Column, cells: Tensor, tolerance: float) -> Tensor:
    categories = cells.new_tensor(column.categories)
    nearest = torch.bucketize(cells.contiguous(), (categories[1:] + categories[:-1]) / 2)
    known = torch.isclose(cells, categories[nearest], rtol=tolerance, atol=0)
    return torch.where(cells.isnan(), cells, torch.where(known, nearest, UNSEEN))


def labels_of(column: Column, cells: Tensor) -> Any:
    return np.array(column.categories)[cells.long().numpy()] if column.categories else cells.numpy()


def _narrowed(column: Column, labels: np.ndarray) -> np.ndarray:
    """As integers, if the column holds whole numbers."""
    if labels.dtype.kind != "f" or not (column.decimals == 0 or column.categories):
        return labels
    whole = (labels == labels.round()).all() and (abs(labels) < LARGEST_EXACT_INTEGER).all()
    return labels.astype(np.int64) if whole else labels


def _cast(kind: CellType, labels: np.ndarray) -> Any:
    return temporal.from_seconds(labels, kind) if kind.temporal else kind.cast(labels)


def to_array(schema: "Schema", values: Tensor) -> Any:
    if needs_frame(schema):
        return to_frame(schema, values)
    rows = np.stack(
        [c.numbers(v).numpy() for c, v in zip(schema.columns, values.T, strict=True)], 1
    )
    return rows.reshape(-1, *schema.shape) if schema.shape else rows


def to_frame(schema: "Schema", values: Tensor) -> Any:
    import pandas as pd

    frame = pd.DataFrame(to_series(schema, values))
    if schema.shape:
        frame.attrs["row_shape"] = tuple(schema.shape)
    return frame.set_axis(pd.Index(column_labels(schema)), axis=1)


def to_series(schema: "Schema", values: Tensor) -> dict[str, Any]:
    series = {}
    for column, kind, cells in zip(schema.columns, schema.cell_types, values.T, strict=True):
        empty = cells.isnan()
        labels = labels_of(
            column,
            cells.nan_to_num(float(cells.nanmedian().nan_to_num())) if empty.any() else cells,
        )
        if not column.categories:
            labels = kind.clip(labels)
        cast = _cast(kind, _narrowed(column, labels))
        series[column.name] = _with_gaps(cast, empty.numpy()) if empty.any() else cast
    return series


def _with_gaps(series: Any, empty: np.ndarray) -> Any:
    """NumPy's integers and booleans cannot be empty, so they become pandas' own."""
    plain = isinstance(series.dtype, np.dtype) and series.dtype.kind in "iub"
    return (series.convert_dtypes() if plain else series).mask(empty)


def written_into(schema: "Schema", data: Any, values: Tensor, where: Tensor) -> Any:
    frame = as_frame(data)
    if not hasattr(frame, "columns"):
        return _written_into_array(schema, data, values, where)
    result = frame.copy()
    for j, place in enumerate(positions(schema, frame)):
        if (chosen := where[:, j]).any():
            column = schema.columns[j]
            labels = _narrowed(column, labels_of(column, values[chosen, j]))
            series = with_cells(frame.iloc[:, place], chosen.numpy(), labels, schema.cell_types[j])
            result.isetitem(place, series)
    return like(data, result)


def _written_into_array(schema: "Schema", data: Any, values: Tensor, where: Tensor) -> np.ndarray:
    if needs_frame(schema):
        result = np.array(data, dtype=object)
    elif type(data) is np.ndarray and (data.dtype.kind == "f" or not where.any()):
        result = data.copy()
    else:
        result = as_rows(data, len(schema.columns), schema.shape).numpy().copy()
    result = result.reshape(where.shape)
    for j, column in enumerate(schema.columns):
        if (chosen := where[:, j]).any():
            labels = _narrowed(column, labels_of(column, values[chosen, j]))
            if result.dtype == object:
                labels = _cast(schema.cell_types[j], labels).to_numpy(object)
            result[chosen.numpy(), j] = labels
    return result.reshape(-1, *schema.shape) if schema.shape else result


def with_cells(series: Any, chosen: np.ndarray, labels: np.ndarray, trained: CellType) -> Any:
    """`series` with `labels` in the rows `chosen`, in its own type if that can hold them."""
    import pandas as pd

    if is_arrow(series):
        return _with_arrow_cells(series, chosen, labels, trained)
    if trained.temporal:
        series = series.astype(object) if series.dtype == "category" else series
        new = temporal.from_seconds(labels, temporal.type_like(series, trained))
        if temporal.typed_kind(series) and series.dtype.kind in "mM":
            new = new.astype(series.dtype)
    elif series.dtype == "category":
        new = as_categorical(labels, series.dtype)
        series = series.cat.set_categories(new.cat.categories)
    else:
        new = _type_for(series, labels, trained).cast(labels)
    if series.dtype == object:
        new = new.astype(object)
    elif new.dtype != series.dtype:
        if series.isna().all():  # pandas gave it a type for want of any cell
            return (
                new.set_axis(np.flatnonzero(chosen))
                .reindex(range(len(series)))
                .set_axis(series.index)
            )
        wider: Any = object
        if series.dtype.kind in "iuf" and new.dtype.kind in "iuf":
            wider = np.float64 if isinstance(series.dtype, np.dtype) else pd.Float64Dtype()
        elif pd.api.types.is_string_dtype(new) and isinstance(series.dtype, pd.StringDtype):
            wider = series.dtype
        series, new = series.astype(wider), new.astype(wider)
    series = series.copy()
    series.iloc[np.flatnonzero(chosen)] = new.array
    return series


def _type_for(series: Any, labels: np.ndarray, trained: CellType) -> CellType:
    """The series' own type, unless it has no cells to tell by."""
    own = CellType.of(series)
    if own.holds == "string":
        return replace(own, width=trained.width)
    untyped = series.dtype == object or (series.dtype == np.float64 and labels.dtype.kind in "Ub")
    return trained if untyped and series.isna().all() else own


def _with_arrow_cells(
    series: Any, chosen: np.ndarray, labels: np.ndarray, trained: CellType
) -> Any:
    import pandas as pd
    import pyarrow as pa

    old = arrow_cells(series)
    if pa.types.is_decimal(old.type):  # for a stretch of gaps, which shows no places
        trained = CellType("object", "decimal", places=old.type.scale)
    filled = with_cells(native(series), chosen, labels, trained)
    try:
        if pa.types.is_dictionary(old.type):  # whole, since joining two would change the order
            cells = arrow_cells(filled).cast(old.type)
        else:
            new = arrow_cells(filled[chosen]).cast(old.type)
            order = np.arange(len(old))
            order[chosen] = len(old) + np.arange(len(new))
            cells = pa.chunked_array(old.chunks + new.chunks).take(order)
    except pa.ArrowException:  # such as fractions among integers
        cells = arrow_cells(filled)
    return pd.Series(pd.arrays.ArrowExtensionArray(cells), series.index, name=series.name)
