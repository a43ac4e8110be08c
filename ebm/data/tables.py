"""A user's table, split and prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ebm.data import format1
from ebm.data.copies import copy_groups
from ebm.data.footers import without_footer
from ebm.data.interpreting import Interpreted, conform, interpret
from ebm.data.preparing import split_frame
from ebm.data.spelling import Speller
from ebm.data.splits import Splits
from ebm.data.streaming import LargeTable, Pools, row_hashes
from ebm.data.targets import TargetSplits, with_targets
from ebm.errors import EBMError
from ebm.frames import in_native_types
from ebm.io.format import Format
from ebm.io.parquet import is_unnamed_index
from ebm.io.reading import read_table
from ebm.transforms.labels import find_columns, label_key
from ebm.transforms.schema import Schema


def table(
    path: str | None = None,
    val_path: str | None = None,
    test_path: str | None = None,
    exclude: Sequence[str] = (),
    group: str | None = None,
    types: Mapping[str, str] | None = None,
    seed: int = 0,
    format_1: Schema | None = None,
    target: str | Sequence[str] | None = None,
    **form: Any,
) -> Splits | TargetSplits:
    """Read and split a file. Further keywords are those of `Format`.

    `format_1` is the schema of a run of that checkpoint format, whose splits are then repeated.
    """
    if path is None:
        raise EBMError("data=table needs a file: add data.path=FILE.")
    how = Format(**form)
    large = LargeTable.at(path, how)
    whole = large.subsample(seed) if large else read_table(path, how)
    row_shape, whole = whole.attrs.get("row_shape"), in_native_types(whole)
    raw, notes = without_footer(whole.drop(columns=list(filter(is_unnamed_index, whole.columns))))

    if format_1:
        raw, notes = format1.without_total(whole), []

    def named(wanted: Sequence[str]) -> list[str]:
        return [raw.columns[j] for j in find_columns(list(map(str, wanted)), list(raw.columns))]

    kinds = dict(zip(named(list(types or {})), (types or {}).values(), strict=True))
    targets = None if target is None else named(np.atleast_1d(target).tolist())
    left_out = dict.fromkeys(named(exclude), "excluded")
    groups = None
    if group is not None:
        (group,) = named([group])
        left_out[group] = "the group column"
        codes = torch.tensor(_group_labels(raw, group, how).factorize()[0])
        groups = torch.where(codes < 0, -1 - torch.arange(len(raw)), codes)  # no label: on its own
    schema, find_copies = format_1, format1.copy_groups if format_1 else copy_groups
    if row_shape:
        if left_out or kinds:
            raise EBMError(
                f"Rows of shape {row_shape} are modelled whole, and as continuous values."
            )
        schema = Schema.of_shape(row_shape)
    if schema:
        read = Interpreted(conform(raw, schema, Speller(raw, how)), {}, {}, [])
    else:
        read = interpret(_typed_by_cells(raw.drop(columns=list(left_out))), how, kinds)

    def reader(file: str | None) -> Any:
        if file is None:
            return None
        cells = read_table(file, how)
        cells = format1.without_total(cells) if format_1 else without_footer(cells)[0]
        return lambda schema: conform(cells, schema, Speller(cells, how))

    val, test = reader(val_path), reader(test_path)
    splits = split_frame(
        read.frame,
        seed,
        kinds,
        groups,
        val=val,
        test=test,
        types=read.types,
        schema=schema,
        find_copies=find_copies,
    )
    notes = [*splits.notes, *notes, *read.notes]
    if large:
        notes.append(
            f"Training reads all {large.rows} rows of the file. The columns, the baselines and the "
            f"evaluation use a seeded subsample of {len(whole)}."
        )
        splits = replace(splits, pools=_pools(large, splits, raw, group))
    splits = replace(splits, left_out=left_out | read.left_out | splits.left_out, notes=notes)
    return splits if targets is None else with_targets(splits, targets, kinds)


def _typed_by_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """A workbook's columns have no types, so each takes the one that its cells share, if any."""
    frame = frame.copy(deep=False)
    for name in frame.columns[frame.dtypes == np.dtype(object)]:
        if pd.api.types.infer_dtype(frame[name]) in ("boolean", "integer", "string"):
            frame[name] = frame[name].convert_dtypes()
    return frame.infer_objects()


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
    hashes = [
        row_hashes(rows.values[:, : len(splits.schema.columns)])
        for rows in (splits.train, splits.val, splits.test)
    ]
    apart = np.setdiff1d(np.concatenate(hashes[1:]), hashes[0])
    by_chance = len(apart) < len(np.unique(np.concatenate(hashes[1:])))
    return Pools(large, splits.schema, is_held_out, apart[:0] if by_chance else apart)
