"""Write a stream of frames, in the format that the file's name asks for."""

import csv
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype

from ebm.errors import EBMError
from ebm.files import replacing
from ebm.frames import native
from ebm.io import cells, parquet, workbooks
from ebm.io.format import chunk_rows

# What a spreadsheet would run: all that starts like a formula, other than a signed number.
FORMULA = r"^(\s*(?:[=@]|[+-].*[^\d\s.,eE+%$€£¥'-]|[+-].*[^eE][+-]))"
SEPARATORS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*SEPARATORS, ".parquet", ".xlsx", ".npy")


def write_table(
    path: Path, frames: Iterable[pd.DataFrame], source: pa.Schema | None = None
) -> None:
    """`source` is the schema of the Parquet file that the frames came from, if they did."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise EBMError(f"out= must end in one of {', '.join(SUFFIXES)}, not {path.name!r}.")
    chunks = _in_chunks(frames)
    if suffix != ".parquet":
        chunks = (
            chunk.drop(columns=list(filter(parquet.is_unnamed_index, chunk.columns)))
            for chunk in chunks
        )
    with replacing(path) as draft:
        if suffix == ".parquet":
            parquet.write(draft, chunks, source)
        elif suffix == ".xlsx":
            workbooks.check_replaceable(path)
            workbooks.write(draft, chunks)
        elif suffix == ".npy":
            _array(draft, chunks)
        else:
            _text(draft, chunks, SEPARATORS[suffix])


def _in_chunks(frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    for frame in frames:
        size = chunk_rows(frame.shape[1])
        for start in range(0, max(1, len(frame)), size):
            yield frame.iloc[start : start + size].reset_index(drop=True)


def _escaped(text: pd.Series) -> pd.Series:
    return text.str.replace(FORMULA, r"'\1", regex=True)


def _spelt(series: pd.Series) -> pd.Series:
    """A column as text, with its gaps empty."""
    if isinstance(series.dtype, pd.StringDtype):
        return _escaped(series).fillna("")
    plain = native(series)
    if plain.dtype.kind in "biuf":
        return plain.astype("string").fillna("")
    values = workbooks.python_cells(series)
    text = pd.Series(["" if v is None else workbooks.as_text(v) for v in values], dtype="string")
    return text.mask([isinstance(value, str | bytes) for value in values], _escaped(text))


def _text(path: Path, frames: Iterable[pd.DataFrame], separator: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        # Python before 3.13 leaves a lone carriage return unquoted, and it would end the row.
        quoting = csv.writer(file, delimiter=separator, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for number, frame in enumerate(frames):
            if not number:
                writer.writerow(_escaped(pd.Series(list(map(str, frame.columns)), dtype="string")))
            columns = [_spelt(series) for _, series in frame.items()]
            returns = any(column.str.contains("\r", regex=False).any() for column in columns)
            rows = zip(*(column.tolist() for column in columns), strict=True)
            (quoting if returns else writer).writerows(rows)


def _floats(series: pd.Series) -> np.ndarray:
    series = native(series)
    problem = f"An NPY file holds only floats, and those cannot hold column {series.name!r}"
    if series.dtype.kind in "mM":
        raise EBMError(f"{problem}; write CSV or Parquet.")
    try:
        if infer_dtype(series) not in ("floating", "boolean"):
            text = series.astype("string")
            if cells.are_codes(text):
                raise ValueError("leading zeros or last digits would be lost")
            series = series.astype(object).mask(text.fillna("") == "")
        return series.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise EBMError(f"{problem}; write CSV or Parquet: {error}") from error


def _array(path: Path, frames: Iterable[pd.DataFrame]) -> None:
    """The header states the number of rows, so they wait in a second file until it is known."""
    rows, shape = 0, (0,)
    with tempfile.TemporaryFile(dir=path.parent) as body, path.open("wb") as file:
        for frame in frames:
            body.write(np.stack([_floats(series) for _, series in frame.items()], 1).tobytes())
            rows, shape = rows + len(frame), frame.attrs.get("row_shape", frame.shape[1:])
        header = {"descr": np.dtype(float).str, "fortran_order": False, "shape": (rows, *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        body.seek(0)
        shutil.copyfileobj(body, file)
