"""A user's table, split and prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ebm.data.interpreting import Speller, conform, interpret, without_total
from ebm.data.preparing import check_width, split_frame
from ebm.data.reading import Format, read_table
from ebm.data.splits import (
    Splits,
)
from ebm.data.streaming import LargeTable, Pools, row_hashes
from ebm.errors import EBMError
from ebm.transforms.schema import find_columns, label_key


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
    check_width(wanted := raw.drop(columns=list(left_out)))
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
