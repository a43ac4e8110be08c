"""A user's table, split and prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ebm.data.filling import fill_bits, fill_gaps
from ebm.data.interpreting import MOST_CATEGORIES, Speller, conform, interpret, without_total
from ebm.data.reading import Format, read_table
from ebm.data.splits import (
    Rows,
    Splits,
    calibration_rows,
    copy_groups,
    deal,
    held_out_rows,
    merge_groups,
)
from ebm.data.streaming import LargeTable, Pools, row_hashes
from ebm.errors import EBMError
from ebm.tensors import generator_for, uniform_like
from ebm.transforms import recognition
from ebm.transforms.columns import Column
from ebm.transforms.schema import Schema, find_columns, label_key

FEWEST_ROWS, MOST_COLUMNS, MOST_REAL_COLUMNS = 5, 2000, 1000
VAL_SHARE, TEST_SHARE = 0.1, 0.1


def table(
    path: str | None = None,
    val_path: str | None = None,
    test_path: str | None = None,
    exclude: Sequence[str] = (),
    group: str | None = None,
    types: Mapping[str, str] | None = None,
    seed: int = 0,
    **form: Any,
) -> Splits:
    """Read and split a file. Further keywords are those of `Format`."""
    if path is None:
        raise EBMError("data=table needs a file: add data.path=FILE.")
    how = Format(**form)
    large = LargeTable.at(path, how)
    raw = without_total(whole := large.subsample(seed) if large else read_table(path, how))

    def named(wanted: Sequence[str]) -> list[str]:
        return [raw.columns[j] for j in find_columns(list(map(str, wanted)), list(raw.columns))]

    kinds = dict(zip(named(list(types or {})), (types or {}).values(), strict=True))
    left_out = dict.fromkeys(named(exclude), "excluded")
    groups = None
    if group is not None:
        (group,) = named([group])
        left_out[group] = "the group column"
        codes = torch.tensor(_group_labels(raw, group, how).factorize()[0])
        groups = torch.where(codes < 0, -1 - torch.arange(len(raw)), codes)  # no label: on its own
    _check_width(wanted := raw.drop(columns=list(left_out)))
    frame, unusable = interpret(wanted, how, kinds)

    def reader(file: str | None) -> Any:
        if file is None:
            return None
        cells = without_total(read_table(file, how))
        return lambda schema: conform(cells, schema, Speller(cells, how))

    splits = split_frame(frame, seed, kinds, groups, val=reader(val_path), test=reader(test_path))
    notes = splits.notes + ["The last row holds totals, and is left out."] * (len(raw) < len(whole))
    if large:
        notes.append(
            f"Training reads all {large.rows} rows of the file. The columns, the baselines and the "
            f"evaluation use a seeded subsample of {len(whole)}."
        )
        splits = replace(splits, pools=_pools(large, splits, raw, group))
    return replace(splits, left_out=left_out | unusable | splits.left_out, notes=notes)


def _group_labels(cells: pd.DataFrame, group: str, how: Format) -> pd.Series:
    codes, labels = Speller(cells[[group]], how).labels(cells[group]).factorize()
    return pd.Series(np.array([*map(label_key, labels), None], object)[codes], cells.index)


def _pools(large: LargeTable, splits: Splits, raw: pd.DataFrame, group: str | None) -> Pools:
    held = splits.held_out
    groups = _group_labels(raw, group, large.form).loc[held].dropna().unique() if group else []

    def is_held_out(cells: pd.DataFrame) -> np.ndarray:
        kin = _group_labels(cells, group, large.form).isin(groups).to_numpy() if group else False
        return cells.index.isin(held) | kin

    # Rows that training holds too repeat by chance, and new data will hold them as well.
    hashes = [row_hashes(rows.values) for rows in (splits.train, splits.val, splits.test)]
    apart = np.setdiff1d(np.concatenate(hashes[1:]), hashes[0])
    by_chance = len(apart) < len(np.unique(np.concatenate(hashes[1:])))
    return Pools(large, splits.schema, is_held_out, apart[:0] if by_chance else apart)


def split_frame(
    frame: pd.DataFrame,
    seed: int,
    kinds: Mapping[str, str] | None = None,
    groups: Tensor | None = None,
    weights: Tensor | None = None,
    val: Any = None,
    test: Any = None,
    test_rows: int | None = None,
) -> Splits:
    """Split a frame of floats and labels, and describe its columns from the training rows alone.

    `val` and `test`, if given, take the schema and return a frame that is then used whole.
    """
    if not frame.shape[1]:
        raise EBMError("No column can be modelled: all are empty, identifiers, dates or free text.")
    _check_width(frame)
    weights = torch.ones(len(frame), dtype=torch.float64) if weights is None else weights
    usable = frame.notna().any(axis=1).to_numpy() & (weights > 0).numpy()
    frame, weights, n = frame[usable], weights[usable], int(usable.sum())
    if n < FEWEST_ROWS:
        raise EBMError(
            f"Found {n} sample(s) to learn from; at least {FEWEST_ROWS} rows are needed."
        )
    generator = generator_for(seed, "data")
    labels = copy_groups(
        torch.tensor(np.stack([c.factorize()[0] for _, c in frame.items()], 1)).double()
    )
    notes = []
    if copies := n - len(labels.unique()):
        notes.append(f"{copies} rows are copies of others, and stay in one split with them.")
    if groups is not None:
        labels = merge_groups(labels, groups[usable].unique(return_inverse=True)[1])
    sizes = [
        0 if val else held_out_rows(n, VAL_SHARE),
        0 if test else calibration_rows(n, TEST_SHARE) if test_rows is None else test_rows,
    ]
    parts = deal(labels, sizes, generator)
    schema, left_out = _describe(frame.iloc[parts[0].numpy()], kinds or {})
    values = [schema.values(frame.iloc[part.numpy()]) for part in parts]
    shares = [weights[part] / weights.mean() for part in parts]
    for i, given in ((1, val), (2, test)):
        if given:
            values[i] = schema.values(given(schema))
            shares[i] = torch.ones_like(values[i][:, 0])
    if schema.is_binary:
        x = fill_bits([schema.encode(v) for v in values], generator)
    else:
        x = [schema.encode(v, uniform_like(v[:, schema.modelled], generator) - 0.5) for v in values]
        x = fill_gaps(x[0], x[1:], generator)
    rows, held = map(Rows, values, x, shares), frame.index[torch.cat(parts[1:]).numpy()]
    return Splits(schema, next(rows), next(rows), next(rows), None, left_out, notes, held_out=held)


def _check_width(frame: pd.DataFrame) -> None:
    count = frame.shape[1]
    # Three spellings, since an empty cell of a text file may not have been recognised yet.
    if count > MOST_COLUMNS or (count > MOST_REAL_COLUMNS and frame[:200].nunique().max() > 3):
        raise EBMError(
            f"The table has {count} columns; the limit is {MOST_REAL_COLUMNS}, or {MOST_COLUMNS} "
            "if all are binary."
        )


def _describe(train: pd.DataFrame, kinds: Mapping[str, str]) -> tuple[Schema, dict[str, str]]:
    columns, left_out = [], {}
    for name, series in train.items():
        if (seen := series.dropna()).empty:
            left_out[str(name)] = "empty in the training rows"
        else:
            columns.append(_describe_column(str(name), seen, kinds.get(str(name))))
    schema = Schema(recognition.mark_derived(columns, Schema(columns).values(train)))
    if not schema.modelled:
        raise EBMError(
            f"No column varies, so there is no density to fit: {', '.join(schema.names)}."
        )
    return schema, left_out


def _describe_column(name: str, seen: pd.Series, kind: str | None) -> Column:
    if seen.dtype == np.float64:
        values = torch.tensor(seen.to_numpy())
        if values.abs().max() > 1e150:
            raise EBMError(f"Column {name!r} holds an infinite value, or one beyond 1e150.")
        return recognition.numeric(name, values, kind)
    # Spellings that differ only in case or spacing are one category, under the commonest.
    spellings: dict[str, Any] = {}
    for label in seen.value_counts().index.tolist():
        spellings.setdefault(label_key(label), label)
    if len(spellings) > MOST_CATEGORIES:
        raise EBMError(
            f"Column {name!r} has {len(spellings)} categories; the limit is {MOST_CATEGORIES}."
        )
    return recognition.categorical(name, [spellings[key] for key in sorted(spellings)])
