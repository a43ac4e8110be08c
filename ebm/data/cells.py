"""How people spell numbers, empty cells and dates."""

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
    ]
)
# Among numbers these mean "no value"; among words they may be a category.
MISSING_NUMBER = MISSING | {"-", "--", "\u2013", "\u2014", "none", "missing", "unknown"}
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    rf"(?i)(\d{{1,4}}([-/.]\d{{1,2}}[-/.]|[- ]{MONTH}[- ])\d{{1,4}}|{MONTH} \d{{1,2}},? \d{{4}}"
    r"|\d{4}-\d\d|\d{1,2}:\d\d(:\d\d)?)([T ,].*)?"
)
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


NUMBER = {".": _number(".", ","), ",": _number(",", ".")}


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
        row = wrong.idxmax()
        raise EBMError(
            f"Column {text.name!r} holds numbers, but data row {row + 1} has {text[row]!r}. "
            "Correct the cell or list it in data.missing=[...]. To train on the column as text, "
            "set data.types.NAME=categorical."
        )
    group = "," if mark == "." else "."
    numbers = plain_numbers(tidied.str.replace(group, "").str.replace(mark, "."))
    assert numbers is not None
    return numbers
