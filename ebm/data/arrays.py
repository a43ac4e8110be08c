"""Training, validation and test rows from data that are already in memory."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ebm.data.interpreting import interpret
from ebm.data.preparing import split_frame
from ebm.data.splits import Splits
from ebm.errors import EBMError
from ebm.io.format import Format
from ebm.transforms.schema import Schema


def make_splits(
    rows: pd.DataFrame | ArrayLike, seed: int = 0, types: Mapping[str, str] | None = None
) -> Splits:
    """Split rows as `data=table` splits a file's: a tenth each for validation and testing.

    `rows` is a DataFrame, which may hold categories and gaps, or an array (n, *shape).
    `types` maps a column's name to continuous, rounded, integer or categorical.
    """
    schema = None
    if not isinstance(rows, pd.DataFrame):
        values = np.atleast_1d(rows)
        schema = Schema.of_shape(values.shape[1:]) if values.ndim > 2 else None
        rows = pd.DataFrame(values.reshape(len(values), -1))
        rows = rows.rename(columns=lambda j: f"column_{j + 1}")
    cells, kinds = rows.reset_index(drop=True).rename(columns=str), dict(types or {})
    if absent := kinds.keys() - set(cells.columns):
        raise EBMError(f"No column named {min(absent)!r}.")
    read = interpret(cells, Format(), kinds)
    splits = split_frame(read.frame, seed, kinds, types=read.types, schema=schema)
    return replace(splits, left_out=read.left_out | splits.left_out)
