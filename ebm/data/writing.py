"""Write a stream of frames, in the format that the file's name asks for."""

import csv
from collections.abc import Iterable
from datetime import date
from numbers import Number
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from pandas.api.types import is_numeric_dtype, is_scalar

from ebm.errors import EBMError
from ebm.files import replacing

# What a spreadsheet would run: all that starts like a formula, other than a signed number.
FORMULA = r"^(\s*(?:[=@]|[+-].*[^\d\s.,eE+%$€£¥'-]|[+-].*[^eE][+-]))"
WORKBOOK_ROWS = 1_048_575


def write_table(path: Path, frames: Iterable[pd.DataFrame]) -> None:
    writers = {
        ".csv": _text,
        ".tsv": _text,
        ".parquet": _parquet,
        ".xlsx": _workbook,
        ".npy": _array,
    }
    if path.suffix.lower() not in writers:
        raise EBMError(f"out= must end in one of {', '.join(writers)}, not {path.name!r}.")
    with replacing(path) as draft:
        writers[path.suffix.lower()](draft, frames)


def _escaped(cells: pd.Series) -> pd.Series:
    if is_numeric_dtype(cells):
        return cells
    return cells.astype("string").str.replace(FORMULA, r"'\1", regex=True)


def _text(path: Path, frames: Iterable[pd.DataFrame]) -> None:
    separator = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open("w", encoding="utf-8", newline="") as file:
        for i, frame in enumerate(frames):
            if not i:
                writer = csv.writer(file, delimiter=separator, lineterminator="\n")
                writer.writerow(_escaped(pd.Series(frame.columns)))
            safe = pd.DataFrame({name: _escaped(cells) for name, cells in frame.items()})
            safe.to_csv(file, sep=separator, header=False, index=False, lineterminator="\n")


def _parquet(path: Path, frames: Iterable[pd.DataFrame]) -> None:
    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))


def _workbook(path: Path, frames: Iterable[pd.DataFrame]) -> None:
    from openpyxl import Workbook  # slow to import, and seldom wanted
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils.exceptions import IllegalCharacterError

    book, written = Workbook(write_only=True), 0
    sheet = book.create_sheet()

    def cell(value: object) -> object:
        if is_scalar(value) and pd.isna(value):
            return None
        if isinstance(value, Number | np.bool_ | date) and not getattr(value, "tzinfo", None):
            return value
        try:
            text = WriteOnlyCell(sheet, str(value))
        except IllegalCharacterError as error:
            raise EBMError(f"A workbook cannot hold the text {value!r}; write CSV.") from error
        text.data_type = "s"  # never a formula
        return text

    for frame in frames:
        if not written:
            sheet.append(list(map(cell, frame.columns)))
        if (written := written + len(frame)) > WORKBOOK_ROWS:
            raise EBMError(f"A sheet holds at most {WORKBOOK_ROWS} rows; write CSV or Parquet.")
        for row in frame.itertuples(index=False):
            sheet.append(list(map(cell, row)))
    book.save(path)


def _array(path: Path, frames: Iterable[pd.DataFrame]) -> None:
    try:
        array = np.concatenate([frame.to_numpy(np.float64, na_value=np.nan) for frame in frames])
    except EBMError:
        raise
    except ValueError as error:
        raise EBMError(f"An NPY file holds only numbers; write CSV or Parquet: {error}") from error
    with path.open("wb") as file:
        np.save(file, array)
