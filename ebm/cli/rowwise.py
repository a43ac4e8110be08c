"""What score, impute and denoise share: stream a file through a model, keeping every row."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ebm.cli.config import Settings
from ebm.cli.opening import Opened, output_path
from ebm.data.interpreting import conform, match
from ebm.data.retyping import as_spelt_in, for_output
from ebm.data.spelling import Speller
from ebm.errors import EBMError
from ebm.frames import native
from ebm.io.format import Format
from ebm.io.reading import arrow_schema, read_chunks
from ebm.io.writing import write_table
from ebm.transforms import temporal
from ebm.transforms.schema import Schema

log = logging.getLogger(__name__)


@dataclass
class Chunk:
    cells: pd.DataFrame  # as in the file; the result is built on this
    rows: pd.DataFrame  # the model's columns, as numbers and labels
    schema: Schema

    def put(self, values: Tensor, where: Tensor) -> None:
        """Write `values` into the file's own columns, at the cells `where`."""
        names = match(self.cells, self.schema)
        modelled = self.cells[names].set_axis(self.schema.names, axis=1)
        written = self.schema.written_into(modelled, values, where)
        for j in where.any(0).nonzero()[:, 0].tolist():
            self.cells[names[j]] = written.iloc[:, j]

    def dates_like(self, j: int, seconds: np.ndarray) -> Any:
        """`seconds`, which may have gaps, in the type and spelling of the file's column j."""
        own = native(self.cells[match(self.cells, self.schema)[j]])
        kind = temporal.type_like(own, self.schema.cell_types[j])
        return temporal.from_seconds(np.nan_to_num(seconds), kind).mask(np.isnan(seconds))

    def add(self, columns: dict[str, Any]) -> None:
        if taken := [name for name in columns if name in self.cells]:
            raise EBMError(f"The input already has a column {taken[0]!r}; rename or remove it.")
        self.cells = pd.concat([self.cells, pd.DataFrame(columns, self.cells.index)], axis=1)


def stream(settings: Settings, opened: Opened, suffix: str, work: Callable[[Chunk], None]) -> None:
    source = Path(settings.required("input", "FILE")).expanduser().absolute()
    stored, schema = opened.stored, opened.model.schema
    stem = re.sub(r"(?i)\.(csv|tsv|txt)$", "", source.stem)  # of a compressed file
    out = output_path(settings, stored, source.with_name(f"{stem}-{suffix}.csv"))
    # Words for an empty cell belong to the data; the rest of the format belongs to each file.
    missing = stored.get("config", {}).get("data", {}).get("missing", [])
    form = Format(**settings["data"] | {"missing": [*missing, *settings["data"]["missing"]]})
    count = 0

    def frames() -> Iterator[pd.DataFrame]:
        nonlocal count
        speller = None
        for cells in read_chunks(source, form):
            speller = speller or Speller(cells, form)
            rows = conform(cells, schema, speller)
            spelt = as_spelt_in(cells, schema, speller)
            cells = for_output(cells, rows, schema, speller, out.suffix.lower())
            chunk = Chunk(cells.reset_index(drop=True), rows.reset_index(drop=True), spelt)
            work(chunk)
            count += len(cells)
            yield chunk.cells

    write_table(out, frames(), arrow_schema(source))
    log.info("Wrote %d rows to %s", count, out)
