"""From the cells of a frame to numbers and categories, with the reason for any column left out."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
from pandas.api.types import infer_dtype

from ebm.data.spelling import Speller, holds_numbers, is_opaque
from ebm.errors import EBMError
from ebm.frames import native
from ebm.io import cells
from ebm.io.format import Format
from ebm.transforms import temporal
from ebm.transforms.celltypes import CellType, plain_label
from ebm.transforms.conversion import LARGEST_EXACT_INTEGER
from ebm.transforms.labels import cased_key, check_distinct, find_columns, label_key
from ebm.transforms.schema import Schema

TYPES = ("continuous", "rounded", "integer", "categorical")
MOST_CATEGORIES = 1000
SENTENCE = r"(\S+\s+){2,}\S+[.!?]"
GENOTYPE = r"(([a-z])/?\2 ?)+"  # in which a capital is another allele


class Interpreted(NamedTuple):
    frame: pd.DataFrame  # the columns to model, as floats or labels
    left_out: dict[str, str]  # why each of the others is
    types: dict[str, dict[str, Any]]  # for `Schema.types`
    notes: list[str]


class Unusable(Exception):
    """A column is left out, for the reason given."""


def interpret(frame: pd.DataFrame, form: Format, kinds: Mapping[str, str]) -> Interpreted:
    """`kinds` overrides, by name, how columns are modelled."""
    check_distinct(frame.columns)
    labels, frame = list(frame.columns), frame.set_axis(list(map(str, frame.columns)), axis=1)
    speller, kept, left_out, types, notes = Speller(frame, form), {}, {}, {}, []
    for label, (name, series) in zip(labels, frame.items(), strict=True):
        if (kind := kinds.get(name)) not in (None, *TYPES):
            raise EBMError(f"Unknown type {kind!r} for {name!r}; choose from {', '.join(TYPES)}.")
        try:
            column, cell_type = _column(series, kind, speller)
        except Unusable as reason:
            left_out[name] = str(reason)
            continue
        if infer_dtype(column) == "string":
            column = _merged(column, declared=cell_type.dtype == "category")
            notes += _merges(name, native(series), column)
        if cell_type.temporal:
            notes.append(f"{name!r} holds {cell_type.temporal}s, which are modelled in seconds.")
        kept[name] = column.array
        types[name] = replace(cell_type, label=plain_label(label)).stored()
    return Interpreted(pd.DataFrame(kept, frame.index.get_level_values(0)), left_out, types, notes)


def _column(original: pd.Series, kind: str | None, speller: Speller) -> tuple[pd.Series, CellType]:
    series = native(original)
    if is_opaque(series):
        raise Unusable("binary or nested values")
    if kind != "categorical" and (found := _temporal_column(series, speller)):
        return found
    cell_type = CellType.of(original)
    numeric = speller.is_numeric(series) if kind is None else kind != "categorical"
    if numeric:
        column = speller.numbers(series)
        digits = _digits(series, column, speller)
        if digits is not None and kind is None and _name_categories(digits, column):
            column, cell_type = digits, replace(cell_type, is_code=True)
            numeric = False
        elif not holds_numbers(series):
            cell_type = CellType(width=_padded_width(digits))
    else:
        column = speller.labels(series)
    if (seen := column.dropna()).empty:
        raise Unusable("empty")
    if kind is None:
        why = _why_not_numbers(series.name, seen) if numeric else _why_not_labels(seen)
        if why:
            raise Unusable(why)
    return column, cell_type


def _temporal_column(series: pd.Series, speller: Speller) -> tuple[pd.Series, CellType] | None:
    if holds_numbers(series) or series.dtype == "category" or series.isna().all():
        return None
    series, spelling = speller.without_gap_words(series), None
    if not temporal.typed_kind(series):
        if speller.is_numeric(series):
            return None
        series = speller.text(series)
        if not (spelling := temporal.find_spelling(series, speller.form.day_first)):
            return None
    cell_type, seconds = temporal.described(series, spelling)
    if (wrong := series.notna() & pd.isna(seconds)).any():
        raise Unusable(f"dates or times in more than one spelling: {cells.quote(series[wrong])}")
    return pd.Series(seconds, series.index), cell_type


def _digits(series: pd.Series, numbers: pd.Series, speller: Speller) -> pd.Series | None:
    """Whole numbers as text, if floats would lose their leading zeros or last digits."""
    if infer_dtype(series) in ("floating", "mixed-integer-float") or (numbers.dropna() % 1).any():
        return None
    long = numbers.abs().max() >= LARGEST_EXACT_INTEGER
    if holds_numbers(series) and not long:
        return None
    text = speller.text(series).mask(numbers.isna())
    seen = text.dropna()
    if seen.str.fullmatch(r"-?\d+").all() and (long or seen.str.match(r"0\d").any()):
        return text
    return None


def _name_categories(digits: pd.Series, numbers: pd.Series) -> bool:
    """Codes recur, or else are too close for floats to tell apart; measurements do neither."""
    distinct = digits.nunique()
    return _are_few(distinct, digits.count()) or numbers.nunique() < distinct / 2


def _are_few(distinct: int, rows: int) -> bool:
    return distinct <= min(MOST_CATEGORIES, max(12, rows / 3))


def _padded_width(digits: pd.Series | None) -> int:
    padded = [] if digits is None else digits[digits.str.match(r"0\d").fillna(False)]
    return min(map(len, padded), default=0)


def _merged(labels: pd.Series, declared: bool) -> pd.Series:
    """Spellings that differ only in case or spacing become one, under the commonest.

    Case counts where it is all that tells the labels apart, and in a declared Categorical.
    """
    spellings = labels.value_counts().index.tolist()
    keep_case = declared or len(set(map(label_key, spellings))) == 1
    commonest: dict[str, str] = {}
    merged = {}
    for spelling in spellings:
        key = label_key(spelling)
        if keep_case or re.fullmatch(GENOTYPE, key):
            key = cased_key(spelling)
        merged[spelling] = commonest.setdefault(key, spelling)
    return labels.map(merged)


def _merges(name: str, series: pd.Series, merged: pd.Series) -> list[str]:
    pairs = pd.DataFrame({"was": series.astype("string").array, "is": merged.array})
    return [
        f"In {name!r}, {', '.join(map(repr, spellings))} are one category, {label!r}."
        for label, spellings in pairs.dropna().drop_duplicates().groupby("is")["was"]
        if len(spellings) > 1
    ]


def _why_not_numbers(name: str, seen: pd.Series) -> str | None:
    if len(seen) < 20 or not seen.is_unique or not (seen == seen.round()).all():
        return None
    counts_rows = (seen.diff().iloc[1:] == 1).all()
    last_word = label_key(name).split()[-1:]
    named_so = last_word in (["id"], ["index"], ["key"]) or name.endswith(("Id", "ID"))
    return "an identifier" if counts_rows or named_so else None


def _why_not_labels(seen: pd.Series) -> str | None:
    text = seen.astype("string")
    if text.str.fullmatch(SENTENCE).mean() > 0.8 and len(text) < 10 * text.nunique():
        return "free text"
    if not _are_few(text.nunique(), len(text)):
        if (units := text.str.fullmatch(r"-?\d[\d.,]*\s?[^\d\s]{1,5}")).mean() > 0.9:
            raise EBMError(
                f"Column {seen.name!r} holds numbers with a unit: {cells.quote(text[units])}. "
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
    read = {}
    for column, kind, name in zip(
        schema.columns, schema.cell_types, match(frame, schema), strict=True
    ):
        if is_opaque(series := native(frame[name])):
            raise EBMError(f"Column {name!r} holds binary or nested values, unlike in training.")
        if kind.temporal:
            read[column.name] = speller.seconds(series, kind)
        elif kind.is_code:
            read[column.name] = speller.text(series)
        elif column.is_text:
            read[column.name] = speller.labels(series, column.categories)
        else:
            read[column.name] = speller.numbers(series, as_format_1=schema.is_format_1)
    return pd.DataFrame({name: cells.array for name, cells in read.items()}, frame.index)
