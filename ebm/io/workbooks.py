"""xlsx workbooks. Each cell keeps its own type. openpyxl is slow to import, and seldom wanted."""

import json
import math
import zipfile
from collections.abc import Iterable
from contextlib import closing
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd

from ebm.errors import EBMError
from ebm.frames import arrow_cells, is_arrow
from ebm.io.cells import ErrorCell

MOST_ROWS, MOST_COLUMNS, MOST_CHARACTERS, MOST_DIGITS = 1_048_575, 16_384, 32_767, 15
FIRST_YEAR = 1900


def read(path: Path, name: str | None) -> list[list[Any]]:
    """A sheet's rows, from its first, all of one length and with None for an empty cell."""
    from openpyxl import load_workbook

    with (
        closing(load_workbook(path, read_only=True, data_only=True)) as results,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        sheet = _chosen_sheet(formulas.worksheets, name)
        results[sheet.title].reset_dimensions()
        rows = [
            list(map(_value, cells, written))
            for cells, written in zip(results[sheet.title].rows, sheet.rows, strict=True)
        ]
    for row in rows:
        while row and row[-1] is None:
            row.pop()
    while rows and not rows[-1]:
        rows.pop()
    width = max(map(len, rows), default=0)
    return [row + [None] * (width - len(row)) for row in rows]


def _chosen_sheet(sheets: list[Any], name: str | None) -> Any:
    by_title = {sheet.title: sheet for sheet in sheets}
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs state them wrongly
    if name is not None:
        if str(name) not in by_title:
            raise EBMError(f"it has no sheet {name!r}, only {', '.join(by_title)}.")
        return by_title[str(name)]
    filled = [
        sheet.title
        for sheet in sheets
        if any(cell is not None for row in sheet.values for cell in row)
    ]
    if len(filled) != 1:
        raise EBMError(f"it holds {len(filled)} filled sheets {filled}; name one with data.sheet=.")
    return by_title[filled[0]]


def _value(cell: Any, written: Any) -> Any:
    from openpyxl.styles.numbers import is_datetime

    value = cell.value
    # A formula whose result is empty text has the type "str".
    if value is None and written.data_type == "f" and cell.data_type != "str":
        raise EBMError(
            f"cell {written.coordinate} holds a formula whose value was never computed. "
            "Open the workbook in a spreadsheet program and save it."
        )
    if cell.data_type == "e" and value is not None:
        return ErrorCell(value)
    if isinstance(value, datetime) and value.time() == time():
        return value.date() if is_datetime(cell.number_format.lower()) == "date" else value
    return None if value == "" else value


def check_replaceable(path: Path) -> None:
    from openpyxl import load_workbook

    if not path.is_file() or not path.stat().st_size:
        return
    try:
        with closing(load_workbook(path, read_only=True)) as book:
            sheets = book.sheetnames
    except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError) as error:
        raise EBMError(
            f"{path} cannot be opened to see what it holds, so it is not replaced; "
            "choose another out=."
        ) from error
    if len(sheets) > 1:
        raise EBMError(
            f"{path} has the sheets {', '.join(sheets)}, which writing would destroy; "
            "choose another out=."
        )


def write(path: Path, frames: Iterable[pd.DataFrame]) -> None:
    from openpyxl import Workbook

    book, written = Workbook(write_only=True), 0
    sheet = book.create_sheet()
    try:
        for number, frame in enumerate(frames):
            written += len(frame)
            if written > MOST_ROWS or frame.shape[1] > MOST_COLUMNS:
                raise EBMError(
                    f"A sheet holds at most {MOST_ROWS} rows and {MOST_COLUMNS} columns; "
                    "write CSV or Parquet."
                )
            if not number:
                sheet.append([_cell(sheet, name, name) for name in frame.columns])
            columns = [python_cells(series) for _, series in frame.items()]
            for row in zip(*columns, strict=True):
                pairs = zip(row, frame.columns, strict=True)
                sheet.append([_cell(sheet, value, name) for value, name in pairs])
    finally:
        book.save(path)  # also after an error, since only this removes openpyxl's own draft


def python_cells(series: pd.Series) -> list[Any]:
    """Python's own objects, with None for a gap."""
    if is_arrow(series):
        return arrow_cells(series).to_pylist()
    return series.astype(object).where(series.notna(), None).tolist()


def as_text(value: Any) -> str:
    """For a format that has no type for the value."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, timedelta):  # Python's own spelling changes at one day
        return str(pd.Timedelta(value))
    if isinstance(value, list | dict):
        return json.dumps(value, default=as_text, ensure_ascii=False)
    return format(value, "f") if isinstance(value, Decimal) else str(value)


def _fits(value: Any) -> bool:
    """Whether a spreadsheet has a type that holds this value exactly."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int):
        return abs(value) < 10**MOST_DIGITS
    if isinstance(value, Decimal):
        return value.is_finite() and len(value.as_tuple().digits) <= MOST_DIGITS
    if isinstance(value, date | time | timedelta):
        micro = getattr(value, "microsecond", 0) + getattr(value, "microseconds", 0)
        nano = getattr(value, "nanosecond", 0) + getattr(value, "nanoseconds", 0)
        too_early = getattr(value, "year", FIRST_YEAR) < FIRST_YEAR
        return not (getattr(value, "tzinfo", None) or too_early or micro % 1000 or nano)
    return False


def _cell(sheet: Any, value: Any, column: object) -> Any:
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils.exceptions import IllegalCharacterError

    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if _fits(value) and not isinstance(value, float):
        return value
    text = as_text(value)
    if len(text) > MOST_CHARACTERS:
        raise EBMError(
            f"Column {column!r} has a text of {len(text)} characters, and a workbook's cell holds "
            f"{MOST_CHARACTERS}; write CSV or Parquet."
        )
    try:
        cell = WriteOnlyCell(sheet, text)
    except IllegalCharacterError as error:
        raise EBMError(
            f"A workbook cannot hold the text {text[:80]!r} of column {column!r}; "
            "write CSV or Parquet."
        ) from error
    if _fits(value):
        cell.data_type = "n"  # spelt here, since openpyxl would drop a float's 17th digit
    else:
        cell.data_type = "e" if isinstance(value, ErrorCell) else "s"  # never a formula
    return cell
