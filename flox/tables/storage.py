"""Where the cells of a parsed table are kept: in memory, or in a temporary file with no name."""

from __future__ import annotations

import bisect
import os
import tempfile
import weakref
from typing import IO, Any

import numpy as np

from flox.core.weights import Array

#: A larger table goes to a file. It is read and not mapped, so it adds nothing to the process.
MAX_BYTES_IN_MEMORY = 2**25


class CellStore:
    """The bytes of one table. One thread appends them all, and then any may read."""

    def __init__(self) -> None:
        self.size = 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None

    def append(self, data: Any) -> int:
        """Keep the bytes of an array or a buffer, and return their offset."""
        view = memoryview(data).cast("B")
        if self._file is None and self.size + len(view) > MAX_BYTES_IN_MEMORY:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            _write_all(self._file, memoryview(self._memory))
            self._memory = bytearray()
        if self._file is None:
            self._memory += view
        else:
            _write_all(self._file, view)
        self.size += len(view)
        return self.size - len(view)

    def read_into(self, array: Array, offset: int) -> None:
        view = array.data.cast("B")
        if self._file is None:
            view[:] = memoryview(self._memory)[offset : offset + len(view)]
        elif os.preadv(self._file.fileno(), [view], offset) != len(view):
            raise OSError("the temporary file of a table is cut short")


class StoredArray:
    """A one-dimensional array that lies in a store in pieces."""

    def __init__(self, store: CellStore, dtype: type[np.generic]) -> None:
        self._store = store
        self._dtype = np.dtype(dtype)
        self._offsets: list[int] = []
        #: The first row of each piece, and then the number of rows.
        self._starts = [0]

    def __len__(self) -> int:
        return self._starts[-1]

    def append(self, values: Array) -> None:
        if len(values):
            self._offsets.append(self._store.append(np.ascontiguousarray(values, self._dtype)))
            self._starts.append(len(self) + len(values))

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        start, stop, _ = slice(start, stop).indices(len(self))
        values = np.empty(max(stop - start, 0), self._dtype)
        piece, row = bisect.bisect_right(self._starts, start) - 1, start
        while row < stop:
            end = min(stop, self._starts[piece + 1])
            offset = self._offsets[piece] + (row - self._starts[piece]) * self._dtype.itemsize
            self._store.read_into(values[row - start : end - start], offset)
            piece, row = piece + 1, end
        return values


def _write_all(file: IO[bytes], view: memoryview) -> None:
    while view:
        view = view[file.write(view) :]
