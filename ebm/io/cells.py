"""How people spell numbers and empty cells."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ebm.errors import EBMError

MISSING = frozenset(
    [
        "",
        "na",
        "n/a",
        "n.a.",
        "nan",
        "null",
        "?",
        ".",
        "<na>",
        "#n/a",
        "#div/0!",
        "#value!",
        "#num!",
        "#ref!",
        "#name?",
        "#null!",
        "#spill!",
        "#calc!",
    ]
)
# Among numbers these mean "no value"; among words they may be a category.
MISSING_NUMBER = MISSING | {"-", "--", "\u2013", "\u2014", "none", "missing", "unknown"}
# Rewrites, in order, that leave only a sign, digits, marks and an exponent.
TIDYING = (
    (r"[$€£¥%]", ""),
    ("[\u2212\u2013]", "-"),
    (r"^\s*\((.*)\)\s*$", r"-\1"),
    (r"^\s*(\d[^-]*)-\s*$", r"-\1"),
    ("(\\d)[ '\u2019](\\d{3})", r"\1\2"),
    ("(\\d)[ '\u2019](\\d{3})", r"\1\2"),
    (r"^\s*'?\+?(-?)\s*|\s+$", r"\1"),
)


def _number(mark: str, group: str) -> str:
    mark, group = re.escape(mark), re.escape(group)
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})"
    return rf"-?({whole}({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?|-?(?i:inf|infinity)"


CHOICES, MOST_OPTIONS = r"0|[1-9]\d?(,[1-9]\d?)*", 20
NUMBER = {".": _number(".", ","), ",": _number(",", ".")}


class ErrorCell(str):
    """A spreadsheet's error value, such as #DIV/0!, as opposed to text that spells one."""


def quote(cells: pd.Series) -> str:
    """The first of `cells` and its place, for a message. Readers index by row and by line."""
    if cells.index.nlevels == 1:
        return f"data row {cells.index[0] + 1} has {cells.iloc[0]!r}"
    row, line = cells.index[0]
    return f"data row {row + 1} has {cells.iloc[0]!r} ({cells.index.names[1]} {line})"


def unescape(text: str) -> str:
    """Drop the apostrophe that keeps a spreadsheet from taking text for a formula."""
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_NUMBER


def looks_numeric(cell: str) -> bool:
    for pattern, replacement in TIDYING:
        cell = re.sub(pattern, replacement, cell.replace("\xa0", " "))
    return any(re.fullmatch(pattern, cell) for pattern in NUMBER.values())


def as_text(cells: pd.Series, missing: Iterable[str] = MISSING) -> pd.Series:
    """Trimmed text, with every spelling of an empty cell made empty."""
    text = cells.astype("string").str.strip()
    return text.mask(text.str.lower().isin(list(missing)))


def plain_numbers(text: pd.Series) -> np.ndarray | None:
    """The quick way, for cells spelt as a program would; None if any is not."""
    try:
        return np.asarray(pc.cast(pa.array(text), pa.float64()).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None


def tidy(text: pd.Series) -> pd.Series:
    text = text.str.normalize("NFKC")
    for pattern, replacement in TIDYING:
        text = text.str.replace(pattern, replacement, regex=True)
    return text


def spelt_with(tidied: pd.Series, mark: str) -> pd.Series:
    """Which cells are numbers if `mark` is the decimal mark."""
    return tidied.str.fullmatch(f"(?:{NUMBER[mark]})").fillna(False).astype(bool)


def to_numbers(text: pd.Series, mark: str) -> np.ndarray:
    """Floats, or an error that names the first cell that is not a number."""
    if mark == "." and (numbers := plain_numbers(text)) is not None:
        return numbers
    tidied = tidy(text)
    wrong = text.notna() & ~spelt_with(tidied, mark)
    if wrong.any():
        first = text[wrong][:1]
        raise EBMError(
            f"Column {text.name!r} holds numbers, but {quote(first)}. "
            "Correct the cell or list it in data.missing=[...]. To train on the column as text, "
            "set data.types.NAME=categorical."
        )
    numbers = plain_numbers(with_point(tidied, mark))
    assert numbers is not None
    return numbers


def with_point(tidied: pd.Series, mark: str) -> pd.Series:
    """The same digits, with a decimal point and no thousands marks."""
    group = "," if mark == "." else "."
    return tidied.str.replace(group, "").str.replace(mark, ".")


def are_codes(text: pd.Series) -> bool:
    """Whether a float would lose some cell's leading zeros or last digits."""
    return bool(text.str.fullmatch(r"0\d+|-?\d{16,}").any())


def could_be_choices(text: pd.Series) -> bool:
    """Whether the commas may part the answers to a multiple-choice question, as in 1,3."""
    distinct = text.drop_duplicates()
    if not distinct.str.contains(",").any() or not distinct.str.fullmatch(CHOICES).all():
        return False
    answers = [cell.split(",") for cell in distinct]
    options = {option for answer in answers for option in answer}
    return len(options) <= MOST_OPTIONS and all(len({*each}) == len(each) for each in answers)
