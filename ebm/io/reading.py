"""Table files as a stream of DataFrames, whose cells are exactly the file's.

Cells of a text file stay text, those of a workbook keep their own types, and Parquet's stay in
their Arrow arrays.
"""

import contextlib
import csv
import itertools
import lzma
import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.io.common import get_handle

from ebm.errors import EBMError
from ebm.io import parquet, workbooks
from ebm.io.cells import looks_numeric, unescape
from ebm.io.format import HEAD_LINES, Format, chunk_rows
from ebm.io.layout import Layout, find_layout, find_separator, records

HEAD_BYTES, MOST_BYTES_READ_WHOLE = 2**22, 2**31
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
DAMAGE = (
    ValueError,
    LookupError,
    EOFError,
    OSError,
    ImportError,  # of a decompressor
    SyntaxError,  # in a workbook's XML
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    pa.ArrowException,
)
Chunks = Iterator[tuple[pd.DataFrame, bool]]  # and whether the file names its columns
Record = tuple[int, list[str]]  # the line that it starts on, and its cells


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
    with contextlib.suppress(*DAMAGE):
        if parquet.parts(path):
            return parquet.count_cells(path)
        if path.suffix.lower() == ".npy" and (array := np.load(path, mmap_mode="r")).ndim:
            return len(array), len(array.dtype.names or ()) or math.prod(array.shape[1:])
    return None


def arrow_schema(path: Path) -> pa.Schema | None:
    """Of a Parquet file or folder. Faults are left for the reader to name."""
    with contextlib.suppress(*DAMAGE):
        if parquet.parts(path):
            return parquet.schema_of(path)
    return None


def read_chunks(path: str | Path, form: Format) -> Iterator[pd.DataFrame]:
    """Frames indexed by data row, and for text and workbooks also by line.

    `attrs["named"]` says whether the file named its columns; a text file sets `attrs["separator"]`.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise EBMError(f"There is no file {path}.")
    if parquet.parts(path):
        chunks: Chunks = ((frame, True) for frame in parquet.read(path))
    elif path.is_file():
        readers = {".xlsx": _workbook, ".npy": _array, ".npz": _array}
        chunks = readers.get(path.suffix.lower(), _text)(path, form)
    else:
        raise EBMError(
            f"{path} is a folder without Parquet files, not a table. "
            "A folder of pictures is for data=images."
        )
    done = 0
    try:
        for frame, named in chunks:
            if repeated := [name for name, count in Counter(frame.columns).items() if count > 1]:
                raise EBMError(f"more than one column is named {repeated[0]!r}.")
            rows = pd.RangeIndex(done, done + len(frame))
            frame.index = (
                pd.MultiIndex.from_arrays([rows, frame.index]) if frame.index.name else rows
            )
            frame.attrs["named"], done = named, done + len(frame)
            if len(frame):
                yield frame
    except UnicodeError as error:
        raise EBMError(
            f"Cannot decode {path}; save it as UTF-8 or set data.encoding=: {error}"
        ) from error
    except DAMAGE as error:
        raise EBMError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    if not done:
        raise EBMError(f"{path} holds no rows of data.")


def _array(path: Path, form: Format) -> Chunks:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(array, np.lib.npyio.NpzFile):
        usual = [key for key in array.files if key in ("X", "x", "data", "train")] or array.files
        if form.sheet is None and len(usual) != 1:
            raise EBMError(
                f"it holds the arrays {', '.join(array.files)}; name one with data.sheet=."
            )
        array = array[form.sheet or usual[0]]
    if not array.ndim:
        raise EBMError(f"expected an array of shape (rows, columns), found {array.shape}.")
    named = bool(array.dtype.names)
    size = chunk_rows(len(array.dtype.names or ()) or math.prod(array.shape[1:]))
    for start in range(0, len(array), size):
        rows = array[start : start + size].astype(array.dtype.newbyteorder("="))
        frame = pd.DataFrame(rows.reshape(len(rows), -1) if rows.ndim > 2 else rows)
        if rows.ndim > 2:
            frame.attrs["row_shape"] = rows.shape[1:]
        yield frame if named else frame.rename(columns=lambda j: f"column_{j + 1}"), named


def _workbook(path: Path, form: Format) -> Chunks:
    rows = workbooks.read(path, form.sheet)
    head = [["" if cell is None else str(cell) for cell in row] for row in rows[:HEAD_LINES]]
    layout = find_layout(head, form.header, form.skip_rows)
    size = chunk_rows(len(layout.names))
    for start in range(layout.skip, len(rows), size):
        chunk = rows[start : start + size]
        lines = pd.RangeIndex(start + 1, start + 1 + len(chunk), name="sheet row")
        yield _body(pd.DataFrame(chunk, lines, dtype=object), layout), layout.named


def _text(path: Path, form: Format) -> Chunks:
    with get_handle(path, "rb", compression="infer", is_text=False) as raw:
        found = chardet.detect(
            raw.handle.read(HEAD_BYTES), max_bytes=HEAD_BYTES, include_encodings=ENCODINGS
        )
    encoding = form.encoding or found["encoding"]
    if encoding is None:
        raise EBMError("it is not text, nor named as a Parquet, xlsx, NPY or NPZ file.")
    with get_handle(path, "r", compression="infer", encoding=encoding) as opened:
        head = list(itertools.islice(opened.handle, HEAD_LINES))
        if not any(line.strip() for line in head):
            raise EBMError("it is empty.")
        separator = (form.separator or find_separator(head, form.decimal)).replace("\\t", "\t")
        if len(separator) != 1:
            raise EBMError(f"data.separator must be one character, not {separator!r}.")
        layout = find_layout(list(records(head, separator)), form.header, form.skip_rows)
        width = len(layout.names)
        numbered = _numbered(itertools.chain(head, opened.handle), separator)
        body = _fitted(itertools.islice(numbered, layout.skip, None), width)
        while chunk := list(itertools.islice(body, chunk_rows(width))):
            lines = pd.Index([line for line, _ in chunk], name="line")
            cells = pd.DataFrame([row for _, row in chunk], lines, dtype="string")
            cells = _body(cells, layout)
            cells.attrs["separator"] = separator
            yield cells, layout.named


def _numbered(lines: Iterable[str], separator: str) -> Iterator[Record]:
    reader, line = records(lines, separator, strict=True), 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise EBMError(f"the row that starts on line {line} is broken: {error}") from error


def _fitted(rows: Iterable[Record], width: int) -> Iterator[Record]:
    """Rows of `width` cells, without trailing separators, blank lines, comments and footnotes."""

    def misfit(line: int, row: list[str]) -> EBMError:
        return EBMError(
            f"line {line} has {len(row)} cells where the others have {width}: {row[:8]}"
        )

    # Both are known for what they are only once it is seen whether more rows follow.
    blanks: list[int] = []
    note: Record | None = None
    for line, row in rows:
        blank = not any(map(str.strip, row))
        if width == 1 and not row:
            blanks.append(line)
        elif len(row) != width and (blank or _is_comment(row)):
            continue
        elif len(row) < width and _is_prose(row):
            note = note or (line, row)
        elif len(row) < width or any(map(str.strip, row[width:])):
            raise misfit(*(note or (line, row)))
        elif note:
            if not blank:
                raise misfit(*note)
        else:
            if blanks:  # in a lone column, a blank line is a gap
                yield from ((gap, [""]) for gap in blanks)
                blanks.clear()
            yield line, row[:width]


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith(("# ", "\x1a")) or (len(row) == 1 and row[0].startswith("#"))


def _is_prose(row: list[str]) -> bool:
    """As opposed to a row that was cut short."""
    if any(map(looks_numeric, row)):
        return False
    words = row[0].split()
    return len(words) > 1 and any(word.strip(":.*()").isalpha() for word in words)


def _body(cells: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Named columns, without the repeats of the header that joining files leaves."""
    header = np.full(len(cells), layout.named)
    for j, name in enumerate(layout.names):
        if header.any():
            header &= (cells.iloc[:, j].astype("string").fillna("").str.strip() == name).to_numpy(
                bool
            )
    names = [unescape(" ".join(name.split())) for name in layout.names]
    return cells[~header].set_axis(
        [name or f"unnamed_{j + 1}" for j, name in enumerate(names)], axis=1
    )
