"""From the cells of a frame to numbers and categories, with the reason for any column left out."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from ebm.data import cells
from ebm.data.reading import Format, unescape
from ebm.errors import EBMError
from ebm.transforms.schema import Schema, find_columns, label_key

TYPES = ("continuous", "rounded", "integer", "categorical")
MOST_CATEGORIES = 1000
SAMPLE_ROWS = 5000
SENTENCE = r"(\S+\s+){2,}\S+[.!?]"
TOTAL = r"(grand )?(totals?|sum|average|mean):?"


class Speller:
    """Reads one file's cells. The decimal mark is settled from its first chunk, for every chunk."""

    def __init__(self, frame: pd.DataFrame, form: Format) -> None:
        self.semicolons = frame.attrs.get("separator") == ";"
        self.form, self.extra = form, {str(word).strip().lower() for word in form.missing}
        sample = frame[:: len(frame) // SAMPLE_ROWS + 1]
        self.marks = {name: self._marks(sample[name]) for name in frame.columns}

    def _text(self, series: pd.Series, missing: frozenset[str]) -> pd.Series:
        return cells.as_text(series, missing | self.extra)

    def _marks(self, series: pd.Series) -> dict[str, float]:
        """The share of cells that are numbers under each decimal mark."""
        if is_numeric_dtype(series):
            return {".": 1.0, ",": 1.0}
        text = cells.tidy(self._text(series, cells.MISSING_NUMBER).dropna())
        return {m: float(cells.spelt_with(text, m).mean()) if len(text) else 1.0 for m in ".,"}

    def is_numeric(self, series: pd.Series) -> bool:
        """Mostly numbers: a stray word is then an error, never a silent turn to categories."""
        declared = is_bool_dtype(series) or isinstance(series.dtype, pd.CategoricalDtype)
        return not declared and max(self.marks[series.name].values()) > 0.5

    def _mark(self, text: pd.Series) -> str:
        shares = self.marks[text.name]
        if self.form.decimal or shares["."] != shares[","]:
            return self.form.decimal or max(shares, key=lambda mark: shares[mark])
        # Cells such as 1,234 read either way, so the other columns decide.
        votes = {
            max(each, key=lambda mark: each[mark])
            for each in self.marks.values()
            if each["."] != each[","] and max(each.values()) > 0.5
        }
        # A lone point is a decimal point, except in the dialect that uses it for thousands.
        marked = text[text.str.contains("[.,]" if self.semicolons else ",").fillna(False)]
        if len(votes) != 1 and len(marked):
            raise EBMError(
                f"In column {text.name!r}, the mark in {marked.iloc[0]!r} could mean decimals or "
                "thousands. Say which is the decimal mark, with data.decimal=, or data.decimal=."
            )
        return votes.pop() if len(votes) == 1 else "."

    def numbers(self, series: pd.Series) -> pd.Series:
        if is_numeric_dtype(series):
            numbers = series.to_numpy(np.float64, na_value=np.nan)
        else:
            text = self._text(series, cells.MISSING_NUMBER)
            numbers = cells.to_numbers(text, self._mark(text))
        sentinels = pd.to_numeric(pd.Series(sorted(self.extra), dtype=object), errors="coerce")
        return pd.Series(np.where(np.isin(numbers, sentinels), np.nan, numbers), series.index)

    def labels(self, series: pd.Series, known: Iterable[object] | None = None) -> pd.Series:
        """Among two-letter codes, or if the `known` labels hold it, NA is a label and not a gap."""
        if is_bool_dtype(series):
            return series
        text = self._text(series, cells.MISSING)
        if known is None:
            codes = text.dropna().drop_duplicates()
            known = ["NA"] * bool(len(codes) > 1 and codes.str.fullmatch("[A-Z]{2}").all())
        if "NA" in known:
            text = self._text(series, cells.MISSING - {"na"})
        return text.map(unescape, na_action="ignore")

    def has_decimal_commas(self) -> bool:
        return self.form.decimal == "," or any(
            m[","] > max(m["."], 0.5) for m in self.marks.values()
        )


def interpret(
    frame: pd.DataFrame, form: Format, types: Mapping[str, str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The columns to model, as floats or labels, and why each of the others is left out."""
    speller, kept, left_out = Speller(frame, form), {}, {}
    for name, series in frame.items():
        kind = types.get(str(name))
        if kind not in (None, *TYPES):
            raise EBMError(f"Unknown type {kind!r} for {name!r}; choose from {', '.join(TYPES)}.")
        numeric = speller.is_numeric(series) if kind is None else kind != "categorical"
        column = speller.numbers(series) if numeric else speller.labels(series)
        seen = column.dropna()
        why = "empty" if seen.empty else None
        if not why and kind is None:
            why = _why_not_numbers(str(name), seen) if numeric else _why_not_labels(seen)
        if why:
            left_out[str(name)] = why
        else:
            kept[str(name)] = column
    return pd.DataFrame(kept, index=frame.index), left_out


def without_total(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop a spreadsheet's closing row of sums, which would be learnt as one enormous case."""
    for name, cell in frame.iloc[-1].items():
        if (
            isinstance(cell, str)
            and re.fullmatch(TOTAL, label_key(cell))
            and (frame[name] == cell).sum() == 1
        ):
            return frame[:-1]
    return frame


def _why_not_numbers(name: str, seen: pd.Series) -> str | None:
    if len(seen) < 20 or not seen.is_unique or not (seen == seen.round()).all():
        return None
    counts_rows = (seen.diff().iloc[1:] == 1).all()
    last_word = label_key(name).split()[-1:]
    named_so = last_word in (["id"], ["index"], ["key"]) or name.endswith(("Id", "ID"))
    return "an identifier" if counts_rows or named_so else None


def _why_not_labels(seen: pd.Series) -> str | None:
    text = seen.astype("string")
    if text.str.fullmatch(cells.DATE).mean() > 0.9:
        return "dates or times"
    if text.str.fullmatch(SENTENCE).mean() > 0.8 and len(text) < 10 * text.nunique():
        return "free text"
    distinct = text.nunique()
    if distinct > MOST_CATEGORIES or distinct > max(12, len(text) / 3):
        if text.str.fullmatch(r"-?\d[\d.,]*\s?[^\d\s]{1,5}").mean() > 0.9:
            raise EBMError(
                f"Column {seen.name!r} holds numbers with a unit, such as {text.iloc[0]!r}. "
                "Remove the unit, or leave the column out with data.exclude=[...]."
            )
        return "free text" if text.str.contains(" ").mean() > 0.5 else "an identifier"
    return None


def match(frame: pd.DataFrame, schema: Schema) -> list[str]:
    """The frame's name for each of the schema's columns."""
    if not frame.attrs.get("named", True) and not set(schema.names) <= set(frame.columns):
        if frame.shape[1] != len(schema.names):
            raise EBMError(
                f"The input has no header and {frame.shape[1]} columns, but the model has "
                f"{len(schema.names)}: {', '.join(schema.names)}."
            )
        return list(frame.columns)
    return [frame.columns[j] for j in find_columns(schema.names, list(frame.columns))]


def conform(frame: pd.DataFrame, schema: Schema, speller: Speller) -> pd.DataFrame:
    """The schema's columns of a new file, read as the types that training gave them."""
    read = {
        column.name: speller.labels(frame[name], column.levels)
        if column.is_text
        else speller.numbers(frame[name])
        for column, name in zip(schema.columns, match(frame, schema), strict=True)
    }
    return pd.DataFrame(read)
