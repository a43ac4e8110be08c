"""Users' tables as pandas frames and back, without changing a cell.

pandas and pyarrow are imported at first use, since loading a model needs neither.
"""

import sys
from typing import Any


def is_arrow(series: Any) -> bool:
    import pandas as pd

    return isinstance(series.dtype, pd.ArrowDtype)


def is_foreign_table(data: Any) -> bool:
    """An Arrow table or batch, a polars frame, or any other that speaks Arrow."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        return False
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def _as_arrow(data: Any) -> Any:
    import pyarrow as pa

    return data.to_arrow() if hasattr(data, "to_arrow") else pa.table(data)


def as_frame(data: Any) -> Any:
    """A foreign table as a frame that holds its very arrays; anything else as it is."""
    if not is_foreign_table(data):
        return data
    import pandas as pd

    table = _as_arrow(data)
    frame = pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowExtensionArray, table.columns))))
    return frame.set_axis(table.column_names, axis=1)


def like(data: Any, frame: Any) -> Any:
    """Undo `as_frame(data)`, for a frame with the same columns."""
    if not is_foreign_table(data):
        return frame
    import pyarrow as pa

    source = _as_arrow(data).schema
    arrays = [arrow_cells(series) for _, series in frame.items()]
    fields = [field.with_type(array.type) for field, array in zip(source, arrays, strict=True)]
    table = pa.Table.from_arrays(arrays, schema=pa.schema(fields, source.metadata))
    if isinstance(data, pa.RecordBatch) and len(table):
        return table.combine_chunks().to_batches()[0]
    return type(data)(table) if hasattr(data, "to_arrow") else table


def arrow_cells(series: Any) -> Any:
    """A column as a chunked Arrow array."""
    import pyarrow as pa

    cells = pa.array(series)
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def native(series: Any) -> Any:
    """A column held by Arrow in pandas' own types; with gaps, integers and bools stay so."""
    if not is_arrow(series):
        return series
    import pandas as pd
    import pyarrow as pa

    cells = arrow_cells(series)
    nullable = {}
    if cells.null_count and pa.types.is_integer(cells.type):
        name = str(cells.type).replace("uint", "UInt").replace("int", "Int")
        nullable[cells.type] = pd.api.types.pandas_dtype(name)
    elif cells.null_count and pa.types.is_boolean(cells.type):
        nullable[cells.type] = pd.BooleanDtype()
    return cells.to_pandas(types_mapper=nullable.get).set_axis(series.index).rename(series.name)


def in_native_types(frame: Any) -> Any:
    """`native`, for every column."""
    frame = frame.copy(deep=False)
    for j in range(frame.shape[1]):
        if is_arrow(series := frame.iloc[:, j]):
            frame.isetitem(j, native(series))
    return frame
