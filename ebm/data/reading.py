"""Table files as a stream of DataFrames. Cells of a text file stay text, exactly as written."""

import contextlib
import csv
import itertools
import math
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ebm.data.layout import Layout, find_layout, find_separator, records
from ebm.errors import EBMError

CHUNK_ROWS, HEAD_LINES, HEAD_BYTES = 50_000, 200, 2**22
CHUNK_CELLS, MOST_BYTES_READ_WHOLE = 2**22, 2**31
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# So that a column keeps one type, whether or not a chunk of it has gaps.
NULLABLE = {pa.bool_(): pd.BooleanDtype(), pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype()}


@dataclass(frozen=True)
class Format:
    """How a file is written. Whatever is omitted is worked out from the file."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    sheet: str | None = None  # of a workbook, or the array of an NPZ file
    missing: list[str] = field(default_factory=list)  # more spellings of an empty cell

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise EBMError(f"data.decimal must be '.' or ',', not {self.decimal!r}.")
        if self.header not in (None, True, False):
            raise EBMError(f"data.header must be true or false, not {self.header!r}.")
        if not isinstance(self.skip_rows or 0, int) or (self.skip_rows or 0) < 0:
            raise EBMError(f"data.skip_rows must be a whole number, not {self.skip_rows!r}.")


def read_table(path: str | Path, form: Format) -> pd.DataFrame:
    """The whole of a file."""
    path = Path(path).expanduser()
    if path.is_file() and path.stat().st_size > MOST_BYTES_READ_WHOLE:
        raise EBMError(
            f"{path} is over {MOST_BYTES_READ_WHOLE // 2**30} GiB, too large to read whole. "
            "Training rows of any size can be given as Parquet or NPY."
        )
    return pd.concat(list(read_chunks(path, form)))


def count_cells(path: str | Path) -> tuple[int, int] | None:
    """Rows and columns, for the formats that state them. Faults are left for the reader to name."""
    path = Path(path).expanduser()
    with contextlib.suppress(ValueError, OSError, EOFError):
        if path.suffix.lower() in (".parquet", ".pq"):
            metadata = pyarrow.parquet.read_metadata(path)
            return metadata.num_rows, metadata.num_columns
        if path.suffix.lower() == ".npy" and (array := np.load(path, mmap_mode="r")).ndim:
            return len(array), len(array.dtype.names or ()) or math.prod(array.shape[1:])
    return None


def read_chunks(path: str | Path, form: Format) -> Iterator[pd.DataFrame]:
    """Frames indexed by data row. `attrs["named"]` says whether the file named its columns."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise EBMError(f"{path} is a folder, not a table. A folder of pictures is for data=images.")
    if not path.is_file():
        raise EBMError(f"There is no file {path}.")
    readers = {
        ".parquet": _parquet,
        ".pq": _parquet,
        ".xlsx": _workbook,
        ".npy": _array,
        ".npz": _array,
    }
    done = 0
    try:
        for frame, named in readers.get(path.suffix.lower(), _text)(path, form):
            frame.index = pd.RangeIndex(done, done + len(frame))
            frame.columns = _column_names(list(frame.columns))
            frame.attrs["named"], done = named, done + len(frame)
            yield frame
    except UnicodeError as error:
        raise EBMError(
            f"Cannot decode {path}; save it as UTF-8 or set data.encoding=: {error}"
        ) from error
    except (ValueError, LookupError, EOFError, csv.Error, zipfile.BadZipFile) as error:
        raise EBMError(f"Cannot read {path}: {error}") from error
    if not done:
        raise EBMError(f"{path} holds no rows of data.")


def _column_names(header: list[object]) -> list[str]:
    names = [
        unescape(" ".join(str(name).split())) or f"unnamed_{j + 1}" for j, name in enumerate(header)
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise EBMError(f"more than one column is named {repeated[0]!r}.")
    return names


def unescape(text: str) -> str:
    """Drop the apostrophe that keeps a spreadsheet from taking text for a formula."""
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text


def _chunk_rows(columns: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_CELLS // max(1, columns)))


def _parquet(path: Path, form: Format) -> Iterator[tuple[pd.DataFrame, bool]]:
    # Buffered, or a whole row group would be read at once, however large.
    file = pyarrow.parquet.ParquetFile(path, buffer_size=2**18, pre_buffer=False)
    for batch in file.iter_batches(_chunk_rows(file.metadata.num_columns)):
        frame = batch.to_pandas(types_mapper=NULLABLE.get)
        yield frame.reset_index(drop=not any(frame.index.names)), True


def _array(path: Path, form: Format) -> Iterator[tuple[pd.DataFrame, bool]]:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(array, np.lib.npyio.NpzFile):
        usual = [key for key in array.files if key in ("X", "x", "data", "train")] or array.files
        if form.sheet is None and len(usual) != 1:
            raise EBMError(
                f"it holds the arrays {', '.join(array.files)}; name one with data.sheet=."
            )
        array = array[form.sheet or usual[0]]
    if array.ndim not in (1, 2):
        raise EBMError(f"expected an array of shape (rows, columns), found {array.shape}.")
    size = _chunk_rows(math.prod(array.shape[1:]))
    for start in range(0, len(array), size):
        frame, named = (
            pd.DataFrame(np.array(array[start : start + size])),
            bool(array.dtype.names),
        )
        yield frame if named else frame.rename(columns=lambda j: f"column_{j + 1}"), named


def _workbook(path: Path, form: Format) -> Iterator[tuple[pd.DataFrame, bool]]:
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    if form.sheet is not None and str(form.sheet) not in sheets:
        raise EBMError(f"it has no sheet {form.sheet!r}, only {', '.join(sheets)}.")
    tables = [name for name, cells in sheets.items() if cells.size]
    if form.sheet is None and len(tables) != 1:
        raise EBMError(f"it holds {len(tables)} filled sheets {tables}; name one with data.sheet=.")
    cells = sheets[str(form.sheet or tables[0])]
    text = cells.astype(str).astype("string")
    layout = find_layout(text[:HEAD_LINES].to_numpy().tolist(), form.header, form.skip_rows)
    body = _body(text[layout.skip :], layout)
    for j in range(body.shape[1]):  # a column whose cells share a type keeps it
        typed = (
            cells.iloc[body.index, j].mask(body.iloc[:, j] == "").infer_objects().convert_dtypes()
        )
        body.isetitem(j, body.iloc[:, j] if typed.dtype == object else typed)
    yield body, layout.named


def _text(path: Path, form: Format) -> Iterator[tuple[pd.DataFrame, bool]]:
    with path.open("rb") as raw:
        found = chardet.detect(
            raw.read(HEAD_BYTES), max_bytes=HEAD_BYTES, include_encodings=ENCODINGS
        )
    encoding = form.encoding or found["encoding"]
    if encoding is None:
        raise EBMError("it is not text, nor named as a Parquet, xlsx, NPY or NPZ file.")
    with path.open(encoding=encoding, newline="") as file:
        head = list(itertools.islice(file, HEAD_LINES))
        if not any(line.strip() for line in head):
            raise EBMError("it is empty.")
        separator = (form.separator or find_separator(head, form.decimal)).replace("\\t", "\t")
        if len(separator) != 1:
            raise EBMError(f"data.separator must be one character, not {separator!r}.")
        layout = find_layout(list(records(head, separator)), form.header, form.skip_rows)
        rows = records(itertools.chain(head, file), separator, strict=True)
        body, width = itertools.islice(rows, layout.skip, None), len(layout.names)
        while chunk := list(itertools.islice(body, CHUNK_ROWS)):
            while len(chunk) < CHUNK_ROWS and chunk and not chunk[-1]:  # blank lines at the end
                chunk.pop()
            chunk = [row if len(row) == width else _fitted(row, width) for row in chunk]
            cells = pd.DataFrame(
                [row for row in chunk if row], columns=range(width), dtype="string"
            )
            cells.attrs["separator"] = separator
            yield _body(cells, layout), layout.named


def _fitted(row: list[str], width: int) -> list[str]:
    """A row without its trailing separators; nothing for a blank line or a comment."""
    if not any(cell.strip() for cell in row):
        return [""] * (width == 1)  # in a lone column, a blank line is a gap
    if row[0].startswith(("# ", "\x1a")) or (len(row) == 1 and row[0].startswith("#")):
        return []
    if len(row) < width or any(cell.strip() for cell in row[width:]):
        raise EBMError(f"a row has {len(row)} cells where the others have {width}: {row[:8]}")
    return row[:width]


def _body(cells: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Named columns, without the repeats of the header that joining files leaves."""
    cells.columns = pd.Index(layout.names)
    header = np.full(len(cells), layout.named)
    for j, name in enumerate(layout.names):
        if header.any():
            header &= (cells.iloc[:, j].str.strip() == name).to_numpy(bool)
    return cells[~header]
