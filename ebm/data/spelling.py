"""Reading one table's cells as numbers and labels, the same way in every chunk."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_bool_dtype, is_numeric_dtype

from ebm.errors import EBMError
from ebm.frames import native
from ebm.io import cells
from ebm.io.format import Format
from ebm.transforms import temporal
from ebm.transforms.celltypes import CellType

SAMPLE_ROWS, FEWEST_ANSWERS = 5000, 20
NUMBER_OBJECTS = ("integer", "floating", "mixed-integer-float", "decimal")


def holds_numbers(series: pd.Series) -> bool:
    """As opposed to text that spells them."""
    return is_numeric_dtype(series) or (
        series.dtype == object and infer_dtype(series) in NUMBER_OBJECTS
    )


def is_opaque(series: pd.Series) -> bool:
    """Whether it holds lists, records, or bytes that are not text."""
    if series.dtype != object:
        return False
    seen = series.dropna()
    if any(isinstance(cell, list | dict | set | np.ndarray) for cell in seen):
        return True
    blobs = (cell for cell in seen if isinstance(cell, bytes))
    return any(blob.decode(errors="replace").encode() != blob for blob in blobs)


class Speller:
    """Reads one file's cells. How they are spelt is settled from its first chunk."""

    def __init__(self, frame: pd.DataFrame, form: Format) -> None:
        self.separator = frame.attrs.get("separator")
        self.form, self.extra = form, {str(word).strip().lower() for word in form.missing}
        self.sample = frame[:: len(frame) // SAMPLE_ROWS + 1]
        self._shares: dict[str, dict[str, float]] = {}
        self._choices: set[str] = set()
        self.spellings: dict[str, str] = {}  # of the columns of dates and times

    def text(self, series: pd.Series, missing: frozenset[str] = cells.MISSING_NUMBER) -> pd.Series:
        return cells.as_text(native(series), missing | self.extra)

    def shares(self, name: str) -> dict[str, float]:
        """The share of a column's cells that are numbers under each decimal mark."""
        if name not in self._shares:
            series = native(self.sample[name])
            self._shares[name] = dict.fromkeys(".,", float(holds_numbers(series)))
            if not holds_numbers(series) and not is_opaque(series):
                text = cells.tidy(self.text(series).dropna())
                self._shares[name] = {
                    mark: float(cells.spelt_with(text, mark).mean()) if len(text) else 1.0
                    for mark in ".,"
                }
                if cells.could_be_choices(text):
                    self._choices.add(name)
        return self._shares[name]

    def _votes(self, with_choices: bool = False) -> set[str]:
        """The decimal marks of the columns that can be read in only one way."""
        shares = {name: self.shares(name) for name in self.sample.columns}
        return {
            max(each, key=lambda mark: each[mark])
            for name, each in shares.items()
            if each["."] != each[","] and max(each.values()) > 0.5
            if with_choices or name not in self._choices
        }

    def is_numeric(self, series: pd.Series) -> bool:
        """Mostly numbers: a stray word is then an error, never a silent turn to categories."""
        if infer_dtype(series) in ("boolean", "categorical"):
            return False
        return max(self.shares(series.name).values()) > 0.5 and not self._lists_choices(series.name)

    def _lists_choices(self, name: str) -> bool:
        """Whether 1,2 is two answers: so it is, unless the file shows a sign of decimal commas."""
        if name not in self._choices or len(self.sample) < FEWEST_ANSWERS:
            return False
        if self.shares(name)[","] < 1:  # 1,2,3 is no number
            return True
        if self.form.decimal:
            return self.form.decimal == "."
        votes = self._votes()
        return "," not in votes and (self.separator != ";" or "." in votes)

    def mark(self, series: pd.Series, as_format_1: bool = False) -> str:
        """A column's decimal mark. Models of format 1 let any other column's commas settle it."""
        shares = self.shares(series.name)
        if self.form.decimal or shares["."] != shares[","]:
            return self.form.decimal or max(shares, key=lambda mark: shares[mark])
        text = self.text(series).dropna()
        marked = text[text.str.contains("[.,]")]
        if marked.empty:
            return "."
        # Cells such as 1,234 read either way, so the other columns decide.
        votes = self._votes(with_choices=as_format_1)
        # Where commas also part the cells, decimal commas are too rare to overrule a point.
        doubtful = votes == {","} and self.separator in (",", None) and not as_format_1
        if len(votes) == 1 and not (doubtful and marked.str.contains(".", regex=False).any()):
            return votes.pop()
        # A lone point is a decimal point, except in the dialect that uses it for thousands.
        if not doubtful and self.separator != ";":
            marked = marked[marked.str.contains(",")]
        if len(marked):
            raise EBMError(
                f"In column {series.name!r}, {cells.quote(marked)}, whose mark could mean decimals "
                "or thousands. Say which is the decimal mark, with data.decimal=, or data.decimal=."
            )
        return "."

    def numbers(self, series: pd.Series, as_format_1: bool = False) -> pd.Series:
        series = native(series)
        if holds_numbers(series) or infer_dtype(series) == "boolean":
            numbers = series.to_numpy(np.float64, na_value=np.nan)
        else:
            text = self.text(series)
            if series.dtype == object:  # a workbook's numbers, among its text, have no spelling
                typed = series.map(lambda cell: type(cell) in (int, float)).to_numpy(bool)
                text = text.mask(typed)
            numbers = cells.to_numbers(text, self.mark(text, as_format_1))
            if series.dtype == object:
                numbers = np.where(typed, series.where(typed).to_numpy(np.float64), numbers)
        if self.extra:
            marks = pd.to_numeric(pd.Series(sorted(self.extra), dtype=object), errors="coerce")
            numbers = np.where(np.isin(numbers, marks), np.nan, numbers)
        return pd.Series(numbers, series.index)

    def without_gap_words(self, series: pd.Series) -> pd.Series:
        """A workbook's dates may have words such as NA among them."""
        return series.mask(self.text(series).isna()) if series.dtype == object else series

    def seconds(self, series: pd.Series, trained: CellType) -> pd.Series:
        """A column that held dates, times or durations in training."""
        series = self.without_gap_words(native(series))
        if temporal.typed_kind(series) or (text := self.text(series)).isna().all():
            series = series if temporal.typed_kind(series) else text
            return pd.Series(temporal.to_seconds(series, trained), series.index)
        if series.name not in self.spellings:
            found = temporal.spelling_for(text, trained, self.form.day_first)
            suited = found and temporal.suits(found, trained)
            self.spellings[series.name] = found if found and suited else ""
        spelling = self.spellings[series.name]
        seconds = pd.Series(temporal.parsed(text, spelling) if spelling else np.nan, text.index)
        if (wrong := text.notna() & seconds.isna()).any():
            raise EBMError(
                f"Column {series.name!r} needs a {trained.temporal} in one spelling throughout, "
                f"but {cells.quote(text[wrong])}."
            )
        return seconds

    def labels(self, series: pd.Series, known: Iterable[object] | None = None) -> pd.Series:
        """Among two-letter codes, or if the `known` labels hold it, NA is a label and not a gap."""
        series = native(series)
        if is_bool_dtype(series) and series.dtype != "category":
            return series
        if infer_dtype(series) == "boolean":
            return series.astype("boolean")
        text = self.text(series, cells.MISSING)
        if known is None:
            codes = text.dropna().drop_duplicates()
            known = ["NA"] if len(codes) > 1 and codes.str.fullmatch("[A-Z]{2}").all() else []
        if kept := cells.MISSING.intersection(str(label).lower() for label in known):
            text = self.text(series, cells.MISSING - kept)
        return text.map(cells.unescape, na_action="ignore")
