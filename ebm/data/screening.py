"""Cells and files that would quietly mislead training."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ebm.errors import EBMError
from ebm.transforms.robust import FEWEST_POOLED, fences
from ebm.transforms.schema import Schema

# Any more far-off cells than this are a population of their own, which the model should learn.
WILD_SHARE, FEW_WILD, MOST_WILD = 0.01, 4, 20
MOST_NAMED = 5
NEW_LABEL_SHARE = 0.01  # beyond what the rare labels of the training rows foretell


def without_wild_cells(frame: pd.DataFrame, source: str = "") -> tuple[pd.DataFrame, list[str]]:
    """The frame with its typos and stray codes made gaps, and a note on each such column."""
    most = max(min(FEW_WILD, len(frame) // 15), min(MOST_WILD, int(WILD_SHARE * len(frame))))
    frame, notes = frame.copy(deep=False), []
    for name in frame.columns[frame.dtypes == np.float64]:
        cells = frame[name]
        low, high = fences(torch.tensor(cells.to_numpy()), most)
        wild = cells[((cells < low) | (cells > high)) & np.isfinite(cells)]
        if len(wild):
            frame[name] = cells.mask(cells.index.isin(wild.index))
            named = [f"{v:.15g} in data row {i + 1}" for i, v in wild.iloc[:MOST_NAMED].items()]
            notes.append(
                f"Column {name!r}{source} has {len(wild)} cell(s) far from all others, which "
                f"count as empty: {', '.join(named)}."
            )
    return frame, notes


def check_labels(schema: Schema, train: Tensor, frame: pd.DataFrame, split: str) -> None:
    """Refuse a validation or test file that spells its categories, or constants, another way."""
    unseen = schema.unseen(schema.values(frame))[:, : len(schema.columns)]
    for j in (unseen.sum(0) >= min(FEWEST_POOLED, len(frame))).nonzero()[:, 0].tolist():
        column, counts = schema.columns[j], train[:, j].unique(return_counts=True)[1]
        expected = (int((counts == 1).sum()) + 1) / len(train) if column.categories else 0.0
        if unseen[:, j].double().mean() > 3 * expected + NEW_LABEL_SHARE:
            new = frame[column.name][unseen[:, j].numpy()].value_counts().index[:MOST_NAMED]
            known = ", ".join(map(repr, column.categories[:MOST_NAMED])) or column.describe()
            raise EBMError(
                f"In the {split} file, {int(unseen[:, j].sum())} rows of column {column.name!r} "
                f"hold values that training never saw: {', '.join(map(repr, new.tolist()))} "
                f"(training has: {known}). Make them agree, or use data.exclude=[...]."
            )
