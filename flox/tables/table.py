"""A parsed table, from which statistics take one column, or some rows of it, at a time."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from flox.core.errors import TableError
from flox.core.weights import Array
from flox.tables.storage import CellStore, StoredArray

if TYPE_CHECKING:
    import pandas as pd

#: True and false count as the numbers 1 and 0. A column with no value at all is "empty".
Kind: TypeAlias = Literal["number", "text", "date", "empty"]
#: A column with more different values than this cannot be taken as categories.
MAX_LEVELS = 10_000
#: Dates are kept as microseconds since 1970, with NumPy's own number for no date.
NO_DATE = np.iinfo(np.int64).min
#: A pass over a whole column takes this many rows at a time, to need little memory.
_BLOCK_ROWS = 2**18


class Column(NamedTuple):
    #: As this table spells it.
    name: str
    kind: Kind
    #: Whether it is text only because a few of its cells are not numbers.
    is_mostly_numbers: bool = False


class Categories(NamedTuple):
    #: For each row, its place in `levels`, or -1 if it has no value.
    codes: Array
    #: In sorted order. A whole number is an int, and a date is ISO text.
    levels: list[str] | list[float]


@dataclass
class StoredColumn:
    """A column with its cells."""

    column: Column
    #: Numbers, dates, or for text the place of each cell in `texts` (-1 for no value).
    values: StoredArray
    texts: list[str] = field(default_factory=list)
    #: Once a column has too many different texts, each further batch is kept whole, as an Arrow
    #: stream. For those rows, `values` says only whether they have a value.
    free_text: list[StoredArray] = field(default_factory=list)
    #: Why its values cannot be used. The table's other columns still can.
    fault: str | None = None
    #: Why its values cannot be counted as categories.
    category_fault: str | None = None


def column_key(name: str) -> str:
    """What the spellings of one column's name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def category_key(text: str) -> str:
    """What the spellings of one category have in common."""
    return column_key(text).rstrip(".")


class Table:
    """The columns of a parsed file or frame. Its methods take a key of `columns`.

    They raise a `TableError` for a column whose values are infinite or can be read in two ways.
    """

    def __init__(self, columns: Sequence[StoredColumn], store: CellStore, version: str) -> None:
        self._stored = {column_key(one.column.name): one for one in columns}
        self._distinct: dict[str, Array | None] = {}
        texts = sum(sys.getsizeof(text) for one in columns for text in one.texts)
        self.bytes_on_disk = store.size if store.is_on_disk else 0
        self.bytes_in_memory = store.size - self.bytes_on_disk + texts
        self.rows = len(columns[0].values) if columns else 0
        #: It differs once the file has changed.
        self.version = version
        self.columns = {key: one.column for key, one in self._stored.items()}
        #: For small results that are costly, and that the next task will need again.
        self.memo: dict[Any, Any] = {}

    def numbers(self, key: str, start: int = 0, stop: int | None = None) -> Array:
        """Those rows of a column of numbers, as float64 with NaN for no value. Do not change it."""
        stored = self._usable(key)
        if stored.column.kind not in ("number", "empty"):
            raise TableError(f"the column {stored.column.name!r} does not hold numbers")
        return stored.values.read(start, stop)

    def has_value(self, key: str) -> Array:
        found = np.empty(self.rows, bool)
        for rows, values in self._blocks(self._stored[key]):
            found[rows] = _is_value(values, self.columns[key].kind)
        return found

    def categories(self, key: str) -> Categories | None:
        """A column of any kind as categories. None if it has more than `MAX_LEVELS`."""
        stored = self._usable(key)
        if stored.category_fault:
            raise TableError(stored.category_fault)
        if stored.column.kind == "text":
            return None if stored.free_text else self._text_categories(stored)
        if key not in self._distinct:
            self._distinct[key] = self._distinct_values(stored)
        if (distinct := self._distinct[key]) is None:
            return None
        codes = np.empty(self.rows, np.int32)
        for rows, values in self._blocks(stored):
            places = np.searchsorted(distinct, values)
            codes[rows] = np.where(_is_value(values, stored.column.kind), places, -1)
        if stored.column.kind == "date":
            return Categories(codes, [_iso_text(value) for value in distinct.tolist()])
        return Categories(
            codes, [value if value % 1 else int(value) for value in distinct.tolist()]
        )

    def frame(self, keys: Sequence[str]) -> pd.DataFrame:
        """A new frame of these columns, under their keys. Numbers are float64."""
        import pandas as pd

        cells = {key: self._cells(self._usable(key)) for key in keys}
        return pd.DataFrame(cells, index=pd.RangeIndex(self.rows), copy=False)

    def _usable(self, key: str) -> StoredColumn:
        if fault := self._stored[key].fault:
            raise TableError(fault)
        return self._stored[key]

    def _blocks(self, stored: StoredColumn) -> Iterator[tuple[slice, Array]]:
        for start in range(0, self.rows, _BLOCK_ROWS):
            yield slice(start, start + _BLOCK_ROWS), stored.values.read(start, start + _BLOCK_ROWS)

    def _distinct_values(self, stored: StoredColumn) -> Array | None:
        distinct = stored.values.read(0, 0)
        for _, values in self._blocks(stored):
            distinct = np.union1d(distinct, values[_is_value(values, stored.column.kind)])
            if len(distinct) > MAX_LEVELS:
                return None
        return distinct

    def _text_categories(self, stored: StoredColumn) -> Categories:
        levels = sorted(stored.texts)
        place = {text: index for index, text in enumerate(levels)}
        places = np.array([*(place[text] for text in stored.texts), -1], np.int32)
        codes = np.empty(self.rows, np.int32)
        for rows, values in self._blocks(stored):
            codes[rows] = places[values]
        return Categories(codes, levels)

    def _cells(self, stored: StoredColumn) -> Any:
        import pyarrow as pa

        values = stored.values.read()
        if stored.column.kind != "text":
            return values.view("datetime64[us]") if stored.column.kind == "date" else values
        later = [pa.ipc.open_stream(part.read()).read_next_batch()[0] for part in stored.free_text]
        codes = values[: self.rows - sum(map(len, later))]
        first = pa.array(stored.texts, pa.large_string()).take(pa.array(codes, mask=codes < 0))
        return pa.chunked_array([first, *(part.cast(first.type) for part in later)]).to_pandas()


def _is_value(values: Array, kind: Kind) -> Array:
    found: Array = (
        values >= 0 if kind == "text" else values != NO_DATE if kind == "date" else values == values
    )
    return found


def _iso_text(microseconds: int) -> str:
    text = str(np.datetime64(microseconds, "us"))
    return text.removesuffix(".000000").removesuffix("T00:00:00")
