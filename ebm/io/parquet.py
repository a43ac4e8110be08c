"""Parquet files and folders, read and written in their own Arrow types."""

import itertools
import re
from collections.abc import Iterable, Iterator
from datetime import date, datetime
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ebm.errors import EBMError
from ebm.frames import arrow_cells, as_frame
from ebm.io.cells import ErrorCell
from ebm.io.format import chunk_rows

SUFFIXES = (".parquet", ".pq")
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_unnamed_index(name: object) -> bool:
    """pandas stores a frame's row labels under such a name; they are not a column of the table."""
    return bool(re.fullmatch(r"__index_level_\d+__", str(name)))


def parts(path: Path) -> list[Path]:
    """The file itself, or a folder's files in order; none if it is not Parquet."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in SUFFIXES else []
    found = [
        file
        for file in path.rglob("*")
        if (file.suffix.lower() in SUFFIXES or path.suffix.lower() in SUFFIXES)
        and file.is_file()
        and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
    ]
    # part-10 comes after part-9.
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda m: m[0].zfill(20), str(file)))


def _partition(path: Path, file: Path) -> dict[str, str | None]:
    """The cells that folders such as year=2024 hold for all of a file's rows."""
    pairs = (part.partition("=") for part in file.relative_to(path).parts[:-1])
    return {
        unquote(name): None if value == NO_PARTITION else unquote(value)
        for name, equals, value in pairs
        if equals
    }


def schema_of(path: Path) -> pa.Schema:
    files = parts(path)
    if not path.is_dir():
        return pq.read_schema(path)
    schema = pa.unify_schemas(list(map(pq.read_schema, files)), promote_options="permissive")
    partitions = [_partition(path, file) for file in files]
    for name in dict.fromkeys(itertools.chain(*partitions)):
        if name not in schema.names:
            values = [each.get(name) or "0" for each in partitions]
            whole = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values)
            schema = schema.append(pa.field(name, pa.int64() if whole else pa.string()))
    # A range index describes one file's rows, not the folder's.
    return schema.remove_metadata() if any(_ranges(schema)) else schema


def count_cells(path: Path) -> tuple[int, int]:
    return sum(pq.read_metadata(file).num_rows for file in parts(path)), len(schema_of(path))


def _index_columns(schema: pa.Schema) -> list:
    return (schema.pandas_metadata or {}).get("index_columns", [])


def _ranges(schema: pa.Schema) -> list[dict]:
    """The indexes that pandas keeps in the metadata alone."""
    return [index for index in _index_columns(schema) if isinstance(index, dict)]


def _named_ranges(schema: pa.Schema) -> dict[str, dict]:
    named = {str(index["name"]): index for index in _ranges(schema) if index["name"] is not None}
    return {name: index for name, index in named.items() if name not in schema.names}


def read(path: Path) -> Iterator[pd.DataFrame]:
    """Frames that hold the file's own arrays, with pandas' index as their first columns."""
    schema, done = schema_of(path), 0
    ranges, rows = _named_ranges(schema), count_cells(path)[0]
    first = [name for name in _index_columns(schema) if name in schema.names]
    for file in parts(path):
        # Buffered, or a whole row group would be read at once, however large.
        with pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False) as source:
            for batch in source.iter_batches(chunk_rows(len(schema))):
                if path.is_dir():
                    batch = _widened(batch, schema, _partition(path, file))
                frame = as_frame(batch)
                for name in reversed(first):
                    frame.insert(0, name, frame.pop(name))
                for name, index in ranges.items():
                    labels = range(index["start"], index["stop"], index["step"])
                    if len(labels) == rows:  # else the rows were filtered since
                        frame.insert(0, name, np.array(labels[done : done + len(frame)]))
                done += len(frame)
                yield frame


def _widened(batch: pa.RecordBatch, schema: pa.Schema, partition: dict) -> pa.Table:
    def column(field: pa.Field) -> pa.Array:
        if field.name in batch.schema.names:
            return batch[field.name].cast(field.type)
        if partition.get(field.name) is None:
            return pa.nulls(len(batch), field.type)
        return pa.repeat(partition[field.name], len(batch)).cast(field.type)

    return pa.table(list(map(column, schema)), names=schema.names)


def write(path: Path, frames: Iterable[pd.DataFrame], source: pa.Schema | None) -> None:
    """Columns that came from `source` keep its fields, their order and its metadata."""
    tables = (_table(frame, source) for frame in frames)
    first = next(tables)
    writer = pq.ParquetWriter(path, first.schema)
    try:
        for table in itertools.chain([first], tables):
            if (wider := _common_schema(writer.schema, table.schema)) != writer.schema:
                writer.close()
                writer = _rewritten(path, wider)
            writer.write_table(table.cast(writer.schema))
    except pa.ArrowException as error:
        raise EBMError(f"Cannot write these rows as Parquet; write CSV: {error}") from error
    finally:
        writer.close()


def _table(frame: pd.DataFrame, source: pa.Schema | None) -> pa.Table:
    arrays = {str(name): _array(series) for name, series in frame.items()}
    if source is None:
        return pa.table(arrays)
    fields = [field.with_type(arrays[field.name].type) for field in source]
    # pandas would cast a column back to the type that the metadata name.
    retyped = any(new.type != old.type for new, old in zip(fields, source, strict=True))
    has_index = any(isinstance(index, str) or index["name"] for index in _index_columns(source))
    metadata = dict(source.metadata or {})
    if retyped and not has_index:
        metadata.pop(b"pandas", None)
    known = {*source.names, *_named_ranges(source)}
    fields += [pa.field(name, array.type) for name, array in arrays.items() if name not in known]
    schema = pa.schema(fields, metadata)
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)


def _array(series: pd.Series) -> pa.ChunkedArray:
    if series.dtype == object:
        series = series.mask(series.map(lambda cell: isinstance(cell, ErrorCell)).astype(bool))
        # Arrow would cut the time off datetimes that follow a date.
        if set(map(type, series.dropna())) == {date, datetime}:
            series = pd.to_datetime(series)
    try:
        return arrow_cells(series)
    except (pa.ArrowException, OverflowError):  # a Parquet column has one type
        return arrow_cells(series.astype("string"))


def _common_schema(written: pa.Schema, new: pa.Schema) -> pa.Schema:
    def common(old: pa.Field, other: pa.Field) -> pa.Field:
        if old.type == other.type:
            return old
        try:
            both = [pa.schema([old]), pa.schema([other])]
            return pa.unify_schemas(both, promote_options="permissive").field(0)
        except pa.ArrowException:
            return old.with_type(pa.large_string())

    return pa.schema(list(map(common, written, new)), written.metadata)


def _rewritten(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    """Start again with wider types: a late row of a text file may be the first with a fraction."""
    narrow = path.replace(path.with_name(f"{path.name}.narrow"))
    try:
        writer = pq.ParquetWriter(path, schema)
        with pq.ParquetFile(narrow) as source:
            for batch in source.iter_batches(chunk_rows(len(schema))):
                writer.write_table(pa.table(batch).cast(schema))
    finally:
        narrow.unlink()
    return writer
