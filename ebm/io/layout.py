"""Where the table is in a text file: its separator, its first row, and whether that is a header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ebm.errors import EBMError
from ebm.io.cells import is_missing, looks_numeric

if TYPE_CHECKING:
    from _csv import Reader

SEPARATORS = ("\t", ";", "|", ",", " ")


@dataclass(frozen=True)
class Layout:
    names: list[str]
    named: bool  # whether the names come from a header
    skip: int  # rows above the data, the header among them


def records(lines: Iterable[str], separator: str, strict: bool = False) -> "Reader":
    """`strict` refuses a quote that is never closed, which would swallow the rows after it."""
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def find_separator(lines: Sequence[str], decimal: str | None) -> str:
    """The one that cuts the most rows into the same number of cells, header included."""
    lines = [line for line in lines if line.strip()]
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        return declared[1]

    def agreement(separator: str) -> float:
        rows = list(records(lines, separator))
        width, count = Counter(map(len, rows)).most_common(1)[0]
        if width == 1:
            return 0.0
        # A lone column with decimal commas, or spaces in its text, has a header that stays whole.
        first = next(i for i, row in enumerate(rows) if len(row) == width)
        lone = first > 0 and len(rows[first - 1]) == 1 and separator in ", "
        cells = [separator.join(row) for row in rows[first:]]
        if lone and all(looks_numeric(cell) or is_missing(cell) for cell in cells):
            return 0.0
        return count / len(rows)

    scores = {separator: agreement(separator) for separator in SEPARATORS if separator != decimal}
    best = max(scores.values())
    # Commas and spaces also occur inside cells, so a near tie goes to the rarer characters.
    return next(s for s in scores if scores[s] >= 0.9 * best) if best > 0.5 else "\t"


def find_layout(rows: list[list[str]], header: bool | None, skip_rows: int | None) -> Layout:
    """Pass over titles and comments, then tell a header from data by how its cells are spelt."""
    filled = [[cell for cell in row if cell.strip()] for row in rows]
    usual = sorted(len(cells) for cells in filled if cells)
    if not usual:
        raise EBMError("The file holds no table.")
    width = Counter(len(row) for row, cells in zip(rows, filled, strict=True) if cells)
    width_of_rows, typical = width.most_common(1)[0][0], usual[len(usual) // 2]

    def is_preamble(i: int) -> bool:
        cells = filled[i]
        if cells and all(map(looks_numeric, cells)) and len(rows[i]) == width_of_rows:
            return False
        comment = bool(cells) and cells[0].startswith(("# ", "sep=")) and len(cells) != typical
        return comment or len(cells) <= typical / 2 or len(rows[i]) < width_of_rows - 1

    start = skip_rows or 0
    while skip_rows is None and start < len(rows) - 1 and is_preamble(start):
        start += 1
    body = [row for row, cells in zip(rows[start + 1 :], filled[start + 1 :], strict=True) if cells]
    first = [cell.strip() for cell in rows[start]]
    if header is None:
        header = _is_header(first, body) if body else not any(map(looks_numeric, first))
    if not header:
        # With no header below it, a sparse row of full width is a row with gaps, not a title.
        while skip_rows is None and start and len(rows[start - 1]) == width_of_rows > 1:
            start -= 1
        return Layout(
            [f"column_{j + 1}" for j in range(max(width_of_rows, len(first)))], False, start
        )
    # R writes no name above its row names.
    first = [""] * (len(first) == width_of_rows - 1 and all(row[-1] for row in body)) + first
    return Layout(first + [""] * (width_of_rows - len(first)), True, start + 1)


def _is_header(first: list[str], body: list[list[str]]) -> bool:
    columns = [
        [row[j].strip() for row in body if j < len(row) and not is_missing(row[j])]
        for j in range(len(first))
    ]
    numeric = [sum(map(looks_numeric, column)) > len(column) / 2 for column in columns]
    if not any(numeric):  # all text: names, unless they recur as values
        recurring = sum(cell in column for cell, column in zip(first, columns, strict=True))
        return recurring <= len(first) / 2
    above_numbers = [
        cell for cell, above in zip(first, numeric, strict=True) if above and not is_missing(cell)
    ]
    if not all(map(looks_numeric, above_numbers)):
        return True
    # Numbers can be names too: pandas writes 0, 1, 2, … and spreadsheets have years.
    if len(above_numbers) > 1 and all(cell.isdigit() for cell in above_numbers):
        numbers = list(map(int, above_numbers))
        counting = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        unlike = sum(cell not in column for cell, column in zip(first, columns, strict=True))
        fractional = any(
            not cell.isdigit() for column in columns for cell in column if looks_numeric(cell)
        )
        return counting and unlike > len(first) / 2 and (fractional or len(numbers) > 3)
    return False
