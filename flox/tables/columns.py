"""Parsing one column, a batch of cells at a time, and finding out what it holds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flox.core.weights import Array
from flox.tables import cells as convert
from flox.tables.storage import CellStore, StoredArray
from flox.tables.table import MAX_LEVELS, Column, Kind, StoredColumn, category_key

#: A column is read in the first of these ways that suits all its cells, and else as text.
_READINGS: dict[str, Callable[[Any], Array | None]] = {
    ".": functools.partial(convert.as_numbers, mark="."),
    ",": functools.partial(convert.as_numbers, mark=","),
    "truth": convert.as_truth_values,
    "date": convert.as_dates,
}
_ORDER = [*_READINGS, "text"]
_DTYPES: dict[str, type[np.generic]] = {"date": np.int64, "text": np.int16}
#: Among more values than this, such as names or remarks, two that are nearly alike mean nothing.
_MAX_SPELLINGS_COMPARED = 100


class ColumnParser:
    """Takes a column's cells in order, and stores their values.

    A late cell may show that the earlier ones were read in the wrong way, as a word does after a
    million numbers. Then `is_stale` is set, and the column must be given again after `restart`.
    """

    def __init__(self, name: str, store: CellStore) -> None:
        self.name = name
        self._store = store
        self.restart(_ORDER[0])

    def restart(self, reading: str) -> None:
        #: A decimal mark, "truth", "date" or "text".
        self.reading = reading
        self.is_stale = False
        #: Whether a cell has shown that `reading` is the decimal mark.
        self.is_mark_proven = False
        #: The marks in cells such as 1,234, for as long as none has.
        self.ambiguous_marks: set[str] = set()
        self._values = StoredArray(self._store, _DTYPES.get(reading, np.float64))
        self._places: dict[str, int] = {}
        self._free_text: list[StoredArray] = []
        self._value_count = self._number_count = self._nonzero_count = 0
        self._sum, self._last = 0.0, np.nan
        self._is_infinite = False

    def add(self, cells: Any) -> None:
        cells = convert.plain(cells)
        values = None
        while self.reading != "text" and (values := _READINGS[self.reading](cells)) is None:
            is_stale = self.is_stale or len(self._values) > 0
            self.restart(_ORDER[_ORDER.index(self.reading) + 1])
            self.is_stale = is_stale
        if self.is_stale:
            return
        if values is None:
            values = self._text_codes(cells)
        elif self.reading != "date":
            self._note_numbers(values)
            self._note_marks(cells)
        self._values.append(values)

    def ends_in_its_sum(self) -> bool | None:
        """Whether the last number is the sum of those above it. None if there is no telling."""
        # Among fewer numbers, that happens by chance.
        if self._nonzero_count < 6 or not np.isfinite(self._last) or not self._last:
            return None
        return abs(self._sum - 2 * self._last) <= 1e-9 * abs(self._last)

    def finish(self, label: str) -> StoredColumn:
        kind: Kind = "number" if self._value_count else "empty"
        if self.reading in _DTYPES:
            kind = "date" if self.reading == "date" else "text"
        is_mostly_numbers = self._value_count / 2 < self._number_count < self._value_count
        column = Column(self.name, kind, is_mostly_numbers)
        cause = None
        if self._is_infinite:
            cause = "holds an infinite number. Leave such a cell empty, or give it a value"
        elif self.ambiguous_marks:
            cause = (
                "has numbers with three digits after a comma or a point, which may be decimals or "
                "thousands. Save them with no mark between thousands, or with four decimals"
            )
        fault = cause and f"the column {self.name!r} of {label} {cause}"
        texts = list(self._places)[:MAX_LEVELS]
        stored = StoredColumn(column, self._values, texts, self._free_text, fault)
        is_categorical = len(texts) <= min(_MAX_SPELLINGS_COMPARED, self._value_count / 2)
        if is_categorical and len(set(map(category_key, texts))) < len(texts):
            stored.category_fault = (
                f"the column {self.name!r} of {label} has values that differ only in letter case, "
                "spaces or a final period. Spell them alike, or give them names that differ more"
            )
        return stored

    def _note_numbers(self, values: Array) -> None:
        known = values[values == values]
        self._value_count += len(known)
        self._nonzero_count += int(np.count_nonzero(known))
        self._is_infinite |= bool(np.isinf(known).any())
        with np.errstate(all="ignore"):
            self._sum, self._last = self._sum + float(known.sum()), float(values[-1])

    def _note_marks(self, cells: Any) -> None:
        if self.is_mark_proven or self.reading == "truth" or cells.type != pa.string():
            return
        for mark in ".,":
            marked = convert.trimmed(cells.filter(pc.match_substring(cells, mark)))
            is_ambiguous = pc.match_substring_regex(marked, convert.AMBIGUOUS_NUMBER)
            if is_ambiguous.false_count:
                self.is_mark_proven, self.ambiguous_marks = True, set()
                return
            if is_ambiguous.true_count:
                self.ambiguous_marks.add(mark)

    def _text_codes(self, cells: Any) -> Array:
        encoded = cells.dictionary_encode()
        texts = convert.as_text(encoded.dictionary)
        indices = np.asarray(encoded.indices.fill_null(-1))
        if not self._free_text:
            places = self._places
            codes = [places.setdefault(t, len(places)) if t else -1 for t in texts.to_pylist()]
        if len(self._places) > MAX_LEVELS:
            self._keep_whole(texts.take(encoded.indices))
            codes = np.where(np.asarray(texts.is_valid()), 0, -1).tolist()
        values: Array = np.array([*codes, -1])[indices]
        self._value_count += int((values >= 0).sum())
        self._number_count += int(np.append(convert.look_like_numbers(texts), False)[indices].sum())
        return values

    def _keep_whole(self, texts: Any) -> None:
        batch, stream = pa.record_batch([texts], ["text"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.schema) as writer:
            writer.write_batch(batch)
        self._free_text.append(StoredArray(self._store, np.uint8))
        self._free_text[-1].append(np.frombuffer(stream.getvalue(), np.uint8))
