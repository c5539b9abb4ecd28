"""Reading Parquet files and pandas frames, whose columns already have names and types."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from flox.core.errors import TableError
from flox.tables.cells import mixed_cells
from flox.tables.source import BATCH_CELLS, MAX_ROWS, CellBatch, TableSource, check_size, unreadable

#: Under such a name pandas saves an index that has none.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
#: Without a buffer for each column, Arrow reads a whole group of rows, which may be all of them.
_BUFFER_BYTES = 2**16


def parquet_source(file: IO[bytes], label: str) -> TableSource:
    with _damage_reported(label):
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        schema = parquet.schema_arrow
        counted = _named_ranges(schema, parquet.metadata.num_rows)
    check_size(label, parquet.metadata.num_rows, MAX_ROWS, "rows")
    for name in counted:
        schema = schema.append(pa.field(name, pa.int64()))
    names = ["" if _UNNAMED_INDEX.fullmatch(name) else name.strip() for name in schema.names]

    def batches() -> Iterator[CellBatch]:
        start = 0
        with _damage_reported(label):
            for batch in parquet.iter_batches(_batch_rows(names), use_threads=False):
                batch.validate(full=True)
                rows, start = slice(start, start + len(batch)), start + len(batch)
                yield [*batch.columns, *(pa.array(one[rows]) for one in counted.values())]

    return TableSource(label, names, batches, schema=schema)


def frame_source(frame: pd.DataFrame) -> TableSource:
    if frame.columns.nlevels > 1:
        raise TableError("the frame has several levels of column names. Keep one")
    columns = list(frame.items())
    for level, name in enumerate(frame.index.names):
        if name is not None and name not in frame.columns:
            columns.insert(0, (name, pd.Series(frame.index.get_level_values(level))))
    names = [str(name).strip() for name, _ in columns]

    def batches() -> Iterator[CellBatch]:
        step = _batch_rows(names)
        for start in range(0, len(frame), step):
            yield [_array(cells.iloc[start : start + step]) for _, cells in columns]

    return TableSource("the frame", names, batches)


def _named_ranges(schema: Any, rows: int) -> dict[str, range]:
    """An index such as 1, 2, 3, of which pandas saves only the ends, if it has a name."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }
    return {name: values for name, values in ranges.items() if len(values) == rows}


def _batch_rows(names: list[str]) -> int:
    # Few columns may still be long texts.
    return BATCH_CELLS // max(len(names), 8)


def _array(cells: pd.Series) -> Any:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        kind = cells.dtype.categories.dtype
        cells = cells.astype(kind if kind.kind == "f" else object)
    try:
        array = pa.array(cells, from_pandas=True)
        if not isinstance(array.type, pa.BaseExtensionType):
            return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    except (pa.ArrowException, OverflowError, TypeError):
        pass  # Its cells have several types, or one that Arrow lacks.
    return mixed_cells(cells.astype(object).where(cells.notna(), None).tolist())


@contextmanager
def _damage_reported(label: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise unreadable(label, "is a damaged or encrypted Parquet file", error) from None
