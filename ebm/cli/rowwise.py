"""What score, impute and denoise share: stream a file through a model, keeping every row."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_string_dtype
from torch import Tensor

from ebm.cli.config import Settings
from ebm.cli.opening import Opened, output_path
from ebm.data.interpreting import Speller, conform, match
from ebm.data.reading import Format, read_chunks
from ebm.data.writing import write_table
from ebm.errors import EBMError
from ebm.transforms.schema import Schema

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chunk:
    cells: pd.DataFrame  # as in the file; the result is built on this
    rows: pd.DataFrame  # the model's columns, as numbers and labels
    schema: Schema

    def put(self, values: Tensor, where: Tensor) -> None:
        """Write `values` into the file's own columns, at the cells `where`."""
        names = match(self.cells, self.schema)
        modelled = self.cells[names].set_axis(self.schema.names, axis=1)
        self.cells[names] = self.schema.written_into(modelled, values, where).set_axis(
            names, axis=1
        )

    def add(self, columns: dict[str, Any]) -> None:
        if taken := [name for name in columns if name in self.cells]:
            raise EBMError(f"The input already has a column {taken[0]!r}; rename or remove it.")
        for name, column in columns.items():
            self.cells[name] = column


def stream(settings: Settings, opened: Opened, suffix: str, work: Callable[[Chunk], None]) -> None:
    source = Path(settings.required("input", "FILE"))
    _, stored, density = opened
    out = output_path(settings, stored, source.with_name(f"{source.stem}-{suffix}.csv"))
    # Words for an empty cell belong to the data; the rest of the format belongs to each file.
    missing = stored.get("config", {}).get("data", {}).get("missing", [])
    form = Format(**settings["data"] | {"missing": [*missing, *settings["data"]["missing"]]})
    count = 0

    def frames() -> Iterator[pd.DataFrame]:
        nonlocal count
        speller = None
        for cells in read_chunks(source, form):
            speller = speller or Speller(cells, form)
            rows = conform(cells, density.schema, speller)
            # Numbers keep their spelling, unless the output is typed or would mix decimal marks.
            if out.suffix.lower() not in (".csv", ".tsv") or speller.has_decimal_commas():
                for column, name in zip(
                    density.schema.columns, match(cells, density.schema), strict=True
                ):
                    if not column.is_text and is_string_dtype(cells[name]):
                        cells[name] = rows[column.name]
            work(Chunk(cells, rows, density.schema))
            count += len(cells)
            yield cells

    write_table(out, frames())
    log.info("Wrote %d rows to %s", count, out)
