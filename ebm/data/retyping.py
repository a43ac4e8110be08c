"""Text and workbooks have no column types. Give their cells the ones that an output needs."""

from dataclasses import replace

import pandas as pd
from pandas.api.types import infer_dtype

from ebm.data.interpreting import match
from ebm.data.spelling import Speller
from ebm.io import cells
from ebm.io.writing import SEPARATORS
from ebm.transforms import temporal
from ebm.transforms.schema import Schema


def for_output(
    frame: pd.DataFrame, rows: pd.DataFrame, schema: Schema, speller: Speller, suffix: str
) -> pd.DataFrame:
    """`frame`, whose modelled columns were read as `rows`, ready for a file of that suffix."""
    result, is_text_file = frame.copy(), speller.separator is not None
    if is_text_file and suffix not in SEPARATORS:
        for name, text in frame.items():
            result[name] = text.mask(text == "").str.replace(r"^'([=+@-])", r"\1", regex=True)
    for j, name in enumerate(match(frame, schema)):
        column, series = schema.columns[j], frame[name]
        if schema.temporal(j):  # dates keep their spelling
            if series.dtype == object and suffix == ".parquet":
                result[name] = speller.without_gap_words(series)
            continue
        mixed = series.dtype == object and infer_dtype(series) in ("mixed", "mixed-integer")
        # In a workbook each cell has a type of its own, so its cells can stay as they are.
        if column.is_text or not (is_text_file or (mixed and suffix != ".xlsx")):
            continue
        if suffix not in SEPARATORS:
            result[name] = _numbers(speller.text(series), rows[column.name], column.decimals == 0)
        elif is_text_file and speller.mark(series, as_format_1=not schema.types) == ",":
            # Results are written with a decimal point, and one file must not mix the marks.
            digits = cells.with_point(cells.tidy(series), ",")
            result[name] = series.where(rows[column.name].isna(), digits)
    return result


def as_spelt_in(frame: pd.DataFrame, schema: Schema, speller: Speller) -> Schema:
    """The schema with this file's spelling of dates, which new cells must share."""
    types = dict(schema.types)
    for name, kind, own in zip(schema.names, schema.cell_types, match(frame, schema), strict=True):
        if (spelling := speller.spellings.get(own)) and spelling != kind.spelling:
            text = speller.text(frame[own])
            if text.notna().any():
                kind = replace(
                    temporal.described(text, spelling)[0], unit=kind.unit, temporal=kind.temporal
                )
            types[name] = replace(kind, spelling=spelling).stored()
    return replace(schema, types=types)


def _numbers(text: pd.Series, numbers: pd.Series, whole: bool) -> pd.Series:
    """Integers are taken from their digits, and codes stay text."""
    text = text.mask(numbers.isna())
    seen = text.dropna()
    if not seen.str.fullmatch(r"-?\d+").all():
        return numbers
    if seen.str.fullmatch(r"0\d+").any():
        return text
    if not whole and not cells.are_codes(seen):
        return numbers
    integers = [None if pd.isna(cell) else int(cell) for cell in text.tolist()]
    fits = all(abs(integer or 0) < 2**63 for integer in integers)
    return pd.Series(integers, text.index, dtype="Int64") if fits else text
