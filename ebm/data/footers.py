"""What a spreadsheet has below its table: rows of totals, and footnotes."""

import re

import pandas as pd

from ebm.io.cells import looks_numeric
from ebm.transforms.labels import label_key

TOTAL = r"(grand |sub ?)?(totals?|sum|average|mean|summe|gesamt)( \(.*\))? ?[:*]*"
FOOTNOTE = r"(?i)(\W.*\w.*|(sources?|notes?)\b.*|.*: .*|(\S+ +){3,}\S.*)"
MOST_FOOTER_ROWS = 20


def without_footer(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The table alone, and a note on each row dropped. Sums would be learnt as an enormous case."""
    end, notes = len(frame), []
    passed: list[str] = []  # a lone word is a footnote only if it turns out to be below a total
    for row in reversed(range(max(1, len(frame) - MOST_FOOTER_ROWS), len(frame))):
        filled = {name: cell for name, cell in frame.iloc[row].items() if not _is_empty(cell)}
        words = [
            cell.strip()
            for name, cell in filled.items()
            if isinstance(cell, str) and not looks_numeric(cell) and _is_alone(frame[name], cell)
        ]
        if totals := [word for word in words if re.fullmatch(TOTAL, label_key(word))]:
            passed.append(f"The closing row {totals[0]!r} holds totals, and is left out.")
        elif words and len(filled) == 1 < frame.shape[1]:
            passed.append(f"The footnote {words[0][:60]!r} is left out.")
            if not re.fullmatch(FOOTNOTE, words[0]):
                continue
        elif filled:
            break
        else:
            continue
        end, notes = row, list(passed)
    return frame.iloc[:end], notes[::-1]


def _is_empty(cell: object) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.isna(cell) is True


def _is_alone(column: pd.Series, cell: str) -> bool:
    return int(column.isin([cell]).sum()) == 1
