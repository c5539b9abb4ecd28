"""The tables that a worker keeps parsed for its next tasks."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable

from flox.tables.table import Table

#: The tables used longest ago are dropped to stay within these. The newest always stays.
MAX_TABLES = 1_000
MAX_MEMORY_BYTES = 2**28
MAX_DISK_BYTES = 2**34
#: Each holds a file open, and a process may have as few as 256.
MAX_TABLES_ON_DISK = 64


class TableCache:
    """One version of each table. A table that is dropped lives on for the tasks that hold it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tables: OrderedDict[Hashable, Table] = OrderedDict()
        self._parsing: weakref.WeakValueDictionary[Hashable, threading.Semaphore] = (
            weakref.WeakValueDictionary()
        )

    def get(self, key: Hashable, version: str, parse: Callable[[], Table]) -> Table:
        """The table of that version. Of the threads that want it at once, one parses it."""
        with self._lock:
            turn = self._parsing.setdefault(key, threading.Semaphore())
        with turn:
            with self._lock:
                if key in self._tables and self._tables[key].version == version:
                    self._tables.move_to_end(key)
                    return self._tables[key]
                self._tables.pop(key, None)
            table = parse()
            with self._lock:
                self._tables[key] = table
                self._shrink()
            return table

    def _shrink(self) -> None:
        on_disk = {key: one.bytes_on_disk for key, one in self._tables.items() if one.bytes_on_disk}
        self._drop_oldest(on_disk, MAX_TABLES_ON_DISK, MAX_DISK_BYTES)
        in_memory = {key: one.bytes_in_memory for key, one in self._tables.items()}
        self._drop_oldest(in_memory, MAX_TABLES, MAX_MEMORY_BYTES)

    def _drop_oldest(self, sizes: dict[Hashable, int], max_count: int, max_bytes: int) -> None:
        count, total = len(sizes), sum(sizes.values())
        for key, size in list(sizes.items())[:-1]:
            if count <= max_count and total <= max_bytes:
                return
            del self._tables[key]
            count, total = count - 1, total - size
