"""From a frame of numbers and labels to training, validation and test rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ebm.data.copies import copy_groups
from ebm.data.describing import describe_columns
from ebm.data.filling import fill_bits, fill_gaps
from ebm.data.screening import check_labels, without_wild_cells
from ebm.data.splits import (
    Rows,
    Splits,
    calibration_rows,
    deal,
    held_out_rows,
    merge_groups,
)
from ebm.errors import EBMError
from ebm.tensors import generator_for, uniform_like
from ebm.transforms.formulas import mark_derived
from ebm.transforms.robust import FEWEST_POOLED
from ebm.transforms.schema import Schema
from ebm.transforms.structure import arranged, rank_maps

FEWEST_ROWS, MOST_COLUMNS, MOST_REAL_COLUMNS = 5, 2000, 1000
VAL_SHARE, TEST_SHARE = 0.1, 0.1


def split_frame(
    frame: pd.DataFrame,
    seed: int,
    kinds: Mapping[str, str] | None = None,
    groups: Tensor | None = None,
    weights: Tensor | None = None,
    val: Any = None,
    test: Any = None,
    test_rows: int | None = None,
    types: Mapping[str, dict[str, Any]] | None = None,
    schema: Schema | None = None,
    find_copies: Callable[[Tensor], Tensor] = copy_groups,
) -> Splits:
    """Split a frame of floats and labels, and describe its columns unless `schema` does.

    `val` and `test`, if given, take the schema and return a frame that is then used whole.
    """
    if not frame.shape[1]:
        raise EBMError("No column can be modelled: all are empty, identifiers or free text.")
    check_width(frame)
    weights = torch.ones(len(frame), dtype=torch.float64) if weights is None else weights
    usable = frame.notna().any(axis=1).to_numpy() & (weights > 0).numpy()
    frame, weights, n = frame[usable], weights[usable], int(usable.sum())
    if n < FEWEST_ROWS:
        raise EBMError(
            f"Found {n} sample(s) to learn from; at least {FEWEST_ROWS} rows are needed."
        )
    generator = generator_for(seed, "data")
    labels = find_copies(torch.tensor(np.stack([c.factorize()[0] for _, c in frame.items()], 1)))
    screened = schema is None
    frame, notes = without_wild_cells(frame) if screened else (frame, [])
    if copies := n - len(labels.unique()):
        notes.append(f"{copies} rows are copies of others, and stay in one split with them.")
    if groups is not None:
        labels = merge_groups(labels, groups[usable].unique(return_inverse=True)[1])
    sizes = [
        0 if val else held_out_rows(n, VAL_SHARE),
        0 if test else calibration_rows(n, TEST_SHARE) if test_rows is None else test_rows,
    ]
    parts = deal(labels, sizes, generator)
    schema, left_out = (schema, {}) if schema else _describe(frame, parts[0], kinds or {}, types)
    if not schema.modelled:
        raise EBMError(
            f"No column varies, so there is no density to fit: {', '.join(schema.names)}."
        )
    values = [schema.values(frame.iloc[part.numpy()]) for part in parts]
    shares = [weights[part] / weights.mean() for part in parts]
    for i, split, given in ((1, "validation", val), (2, "test", test)):
        if given:
            cells = given(schema)
            if screened:
                cells, more = without_wild_cells(cells, f" of the {split} file")
                check_labels(schema, values[0], cells, split)
                notes += more
            values[i] = schema.values(cells)
            shares[i] = torch.ones_like(values[i][:, 0])
    values = [schema.expanded(each) for each in values]
    if schema.is_binary:
        x = fill_bits([schema.encode(v) for v in values], generator)
    else:
        x = [schema.encode(v, uniform_like(v[:, schema.modelled], generator) - 0.5) for v in values]
        x = fill_gaps(x[0], x[1:], rank_maps(schema, values[0], shares[0]), generator)
    rows, held = map(Rows, values, x, shares), frame.index[torch.cat(parts[1:]).numpy()]
    return Splits(schema, next(rows), next(rows), next(rows), None, left_out, notes, held_out=held)


def _describe(
    frame: pd.DataFrame,
    train: Tensor,
    kinds: Mapping[str, str],
    types: Mapping[str, dict[str, Any]] | None,
) -> tuple[Schema, dict[str, str]]:
    """From the training rows, but any row can add a category, or refute a formula."""
    scarce = frame.columns[frame.count() < FEWEST_POOLED]
    frame = frame.drop(columns=scarce)
    schema, left_out = describe_columns(frame.iloc[train.numpy()], kinds, types)
    left_out |= dict.fromkeys(scarce, f"fewer than {FEWEST_POOLED} values")
    if not schema.columns:
        return schema, left_out
    refuted = schema.unseen(schema.values(frame)).any(0).tolist()
    columns = [
        describe_columns(frame[[column.name]], kinds, types)[0].columns[0] if widened else column
        for column, widened in zip(schema.columns, refuted, strict=True)
    ]
    schema = replace(schema, columns=columns)
    schema = replace(schema, columns=mark_derived(columns, values := schema.values(frame)))
    return arranged(schema, values[train], values), left_out


def check_width(frame: pd.DataFrame) -> None:
    count = frame.shape[1]
    # Three spellings, since an empty cell of a text file may not have been recognised yet.
    if count > MOST_COLUMNS or (count > MOST_REAL_COLUMNS and frame[:200].nunique().max() > 3):
        raise EBMError(
            f"The table has {count} columns; the limit is {MOST_REAL_COLUMNS}, or {MOST_COLUMNS} "
            "if all are binary."
        )
