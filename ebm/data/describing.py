"""The schema of a frame of numbers and labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ebm.data.interpreting import MOST_CATEGORIES
from ebm.errors import EBMError
from ebm.transforms import recognition
from ebm.transforms.columns import Column
from ebm.transforms.labels import label_key
from ebm.transforms.schema import Schema


def describe_columns(
    train: pd.DataFrame, kinds: Mapping[str, str], types: Mapping[str, dict[str, Any]] | None = None
) -> tuple[Schema, dict[str, str]]:
    columns, left_out = [], {}
    for name, series in train.items():
        if (seen := series.dropna()).empty:
            left_out[str(name)] = "empty in the training rows"
        else:
            column = _describe_column(str(name), seen, kinds.get(str(name)))
            columns.append(_on_its_grid(column, (types or {}).get(column.name, {})))
    known = {column.name: (types or {}).get(column.name, {}) for column in columns}
    return Schema(columns, types=known), left_out


def _on_its_grid(column: Column, cell_type: dict[str, Any]) -> Column:
    """A date stands for its whole day, even if no date recurs to show it."""
    unit = float(cell_type.get("unit", 1))
    if column.kind != "integer" or column.step >= unit:
        return column
    width = max(column.atom_width, unit) if column.atoms else 0.0
    return replace(column, step=unit, origin=0.0, atom_width=width)


def _describe_column(name: str, seen: pd.Series, kind: str | None) -> Column:
    if seen.dtype == np.float64:
        values = torch.tensor(seen.to_numpy())
        if values.abs().max() > 1e150:
            raise EBMError(f"Column {name!r} holds an infinite value, or one beyond 1e150.")
        return recognition.numeric(name, values, kind)
    categories = sorted(
        seen.drop_duplicates().tolist(), key=lambda category: (label_key(category), str(category))
    )
    if len(categories) > MOST_CATEGORIES:
        raise EBMError(
            f"Column {name!r} has {len(categories)} categories; the limit is {MOST_CATEGORIES}."
        )
    return recognition.categorical(name, categories)
