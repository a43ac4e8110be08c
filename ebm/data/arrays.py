"""Training, validation and test rows from data that are already in memory."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ebm.data.interpreting import interpret
from ebm.data.preparing import split_frame
from ebm.data.reading import Format
from ebm.data.splits import Splits
from ebm.errors import EBMError


def make_splits(
    rows: pd.DataFrame | ArrayLike, seed: int = 0, types: Mapping[str, str] | None = None
) -> Splits:
    """Split rows as `data=table` splits a file's: a tenth each for validation and testing.

    `rows` is a DataFrame, which may hold categories and gaps, or an array of shape (n, d) or (n,).
    `types` maps a column's name to continuous, rounded, integer or categorical.
    """
    if not isinstance(rows, pd.DataFrame):
        values = np.asarray(rows)
        if values.ndim not in (1, 2):
            raise EBMError(f"The rows must have shape (n, d) or (n,), not {values.shape}.")
        rows = pd.DataFrame(values).rename(columns=lambda j: f"column_{j + 1}")
    cells, kinds = rows.reset_index(drop=True).rename(columns=str), dict(types or {})
    if absent := kinds.keys() - set(cells.columns):
        raise EBMError(f"No column named {min(absent)!r}.")
    frame, unusable = interpret(cells, Format(), kinds)
    splits = split_frame(frame, seed, kinds)
    return replace(splits, left_out=unusable | splits.left_out)
