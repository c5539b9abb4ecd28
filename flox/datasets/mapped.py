"""Arrays that are mapped from files, which someone may save anew while they are in use.

`numpy.save` writes over the old file. A mapping of it then shows other rows, or ends the process
with SIGBUS. A file that is replaced by a rename, or deleted, leaves its mappings whole.
"""

from __future__ import annotations

import copy
import math
import mmap
import os
import shutil
import tempfile
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np

from flox.core.errors import DataError
from flox.core.weights import Array
from flox.datasets.rows import row_chunks

#: An array of up to this size is copied into memory, where no one can change it.
MAX_COPIED_BYTES = 64 << 20

# Enough for a loader of a subset of a data set that holds a tuple of arrays.
_MOST_LEVELS = 6
_MOST_PARTS = 64
_MOST_KEYS = 10_000  # A vocabulary is not searched to its end.


class WatchedFiles:
    """A set of files that must stay as they are while they are read."""

    def __init__(self, data: Any = None) -> None:
        self._before: dict[str, os.stat_result] = {}
        if data is not None:
            self.add_mapped(data)

    def add(self, path: str | os.PathLike[str]) -> None:
        with suppress(OSError):
            self._before.setdefault(os.fspath(path), os.stat(path))  # noqa: PTH116

    def add_mapped(self, data: Any) -> None:
        """Watch the files behind the arrays in `data`, unless they are mapped for writing."""

        def note(array: Any) -> Any:
            for base in _bases(array) if isinstance(array, np.ndarray) else ():
                if isinstance(base, np.memmap) and base.filename and base.mode in ("r", "c"):
                    self.add(base.filename)
            return array

        _with_arrays_changed(data, note)

    def check(self) -> None:
        for path, before in self._before.items():
            try:
                now = os.stat(path)  # noqa: PTH116
            except OSError:
                continue
            differs = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
            if differs and os.path.samestat(now, before):
                raise DataError(
                    f"{path} was written to while it was being read, so its rows cannot be "
                    "trusted. To change a file that is in use, save a new one and rename it"
                )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise if a file changes in the block, in place of any error that the change caused."""
        self.check()
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()


def detached(data: Any) -> Any:
    """`data` with a private copy of each mapped array in it. The caller's objects are untouched.

    A large array is copied to a temporary file. Where there is no room, it stays as it is.
    """
    return _with_arrays_changed(data, _private_copy)


def _private_copy(array: Any) -> Any:
    if hasattr(type(array), "iloc"):
        return array.copy() if _is_mapped(np.asarray(array)) else array
    if not isinstance(array, np.ndarray):
        # A tensor does not say whose memory it borrows, only that it cannot resize it.
        borrows = str(array.layout) == "torch.strided" and not array.untyped_storage().resizable()
        return array.clone() if borrows and array.nbytes <= MAX_COPIED_BYTES else array
    if not _is_mapped(array):
        return array
    if array.nbytes <= MAX_COPIED_BYTES:
        return np.array(array, subok=not isinstance(array, np.memmap))
    with suppress(OSError):
        if shutil.disk_usage(tempfile.gettempdir()).free > 2 * array.nbytes:
            return _in_a_temporary_file(array)
    return array


def _in_a_temporary_file(array: Array) -> Array:
    with tempfile.TemporaryFile() as file:  # It has no name, and lasts as long as its mapping.
        for chunk in row_chunks(len(array), math.prod(array.shape[1:])):
            file.write(array[chunk].tobytes())
        file.flush()
        return np.memmap(file, array.dtype, "r+", shape=array.shape)


def _is_mapped(array: Array) -> bool:
    return any(isinstance(base, mmap.mmap) for base in _bases(array))


def _is_array(value: object) -> bool:
    """Whether the value is an array of NumPy, PyTorch or pandas."""
    marks = ("untyped_storage", "iloc")
    return isinstance(value, np.ndarray) or any(hasattr(type(value), mark) for mark in marks)


def _bases(array: Any) -> Iterator[Any]:
    """An array, and each object whose memory it is a view of."""
    while array is not None:
        yield array
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)


def _with_arrays_changed(data: Any, change: Callable[[Any], Any]) -> Any:
    """`data` with `change` applied to its arrays. Only what holds a changed array is copied."""
    seen: dict[int, Any] = {}

    def visit(value: Any, levels: int) -> Any:
        if id(value) not in seen:
            seen[id(value)] = value
            if _is_array(value):
                seen[id(value)] = change(value)
            elif levels:
                seen[id(value)] = rebuilt(value, levels - 1)
        return seen[id(value)]

    def rebuilt(value: Any, levels: int) -> Any:
        # A long list holds samples that are all alike, so the first speaks for the rest.
        is_long = isinstance(value, list | tuple) and len(value) > _MOST_PARTS
        if is_long and visit(value[0], levels) is value[0]:
            return value
        parts = _parts_of(value)
        changed = {key: new for key, old in parts if (new := visit(old, levels)) is not old}
        return _copy_with(value, changed) if changed else value

    return visit(data, _MOST_LEVELS)


def _parts_of(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, dict | UserDict):
        return islice(value.items(), _MOST_KEYS)
    if isinstance(value, ModuleType) or callable(value):
        return iter(())
    return iter(list(getattr(value, "__dict__", {}).items()))


def _copy_with(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    duplicate = copy.copy(value)
    (duplicate if isinstance(value, dict | UserDict) else vars(duplicate)).update(changed)
    return duplicate
