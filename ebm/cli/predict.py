"""ebm predict, and ebm sample for a model of targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from ebm.cli.config import Settings
from ebm.cli.objects import share
from ebm.cli.opening import open_checkpoint
from ebm.cli.rowwise import Chunk, stream
from ebm.data.interpreting import conform
from ebm.data.spelling import Speller
from ebm.errors import EBMError
from ebm.io.format import Format
from ebm.models.conditional import ConditionalCategory, ConditionalDensity
from ebm.transforms.labels import find_columns
from ebm.transforms.schema import Schema


def _frame(schema: Schema, values: np.ndarray) -> pd.DataFrame:
    frame: pd.DataFrame = schema.frame(torch.from_numpy(values).double())
    return frame.set_axis(schema.names, axis=1)


def _category(model: ConditionalCategory, rows: pd.DataFrame) -> dict[str, Any]:
    chances, (name,) = model.probabilities(rows), model.targets.schema.names
    likeliest = _frame(model.targets.schema, chances.argmax(1)[:, None])[name]
    return {f"{name}_predicted": likeliest.array, f"{name}_probability": chances.max(1)}


def _numbers(model: ConditionalDensity, rows: pd.DataFrame, coverage: float) -> dict[str, Any]:
    schema, columns = model.targets.schema, {}
    means, ends = model.summarise(rows, [(1 - coverage) / 2, (1 + coverage) / 2])
    for j, (name, column) in enumerate(zip(schema.names, schema.columns, strict=True)):
        for part, values in (("predicted", means), ("lower", ends[:, 0]), ("upper", ends[:, 1])):
            cells = values[:, j]
            if schema.temporal(j):
                alone = Schema([column], types={name: schema.types[name]})
                cells = _frame(alone, column.snap(torch.tensor(cells)).numpy()[:, None])[name].array
            columns[f"{name}_{part}"] = cells
    return columns


def run(settings: Settings) -> None:
    coverage, opened = share(settings, "coverage"), open_checkpoint(settings, with_targets=True)
    if not opened.has_targets:
        raise EBMError(
            "This model has no target; train one with data.target=COLUMN. A model of a whole "
            "table fills empty cells with ebm impute."
        )

    def work(chunk: Chunk) -> None:
        if isinstance(opened.model, ConditionalCategory):
            chunk.add(_category(opened.model, chunk.rows))
        else:
            chunk.add(_numbers(opened.model, chunk.rows, coverage))

    stream(settings, opened, "predictions", work)


def samples(
    model: ConditionalCategory | ConditionalDensity,
    given: Mapping[str, Any],
    n: int,
    seed: int | None,
) -> pd.DataFrame:
    """n draws of the targets, for one row that `given` spells out."""
    names = model.schema.names
    places = find_columns(list(map(str, given)), names)
    if absent := [name for j, name in enumerate(names) if j not in places]:
        wanted = " ".join(f"given.{name}=VALUE" for name in absent)
        raise EBMError(f"This model samples its targets given every other column; add {wanted}.")
    cells = pd.DataFrame([list(given.values())], columns=[names[j] for j in places])
    drawn = model.sample(conform(cells, model.schema, Speller(cells, Format())), n, seed)[0]
    if isinstance(model, ConditionalCategory):
        return pd.DataFrame({model.targets.schema.names[0]: drawn})
    return _frame(model.targets.schema, drawn)
