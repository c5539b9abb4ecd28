"""Temporary room for weights: the heap, then shared memory, then the disk."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flox.core.atomic import Bytes
from flox.core.encoding import length_of
from flox.core.errors import BackendError
from flox.transfer.janitor import Janitor
from flox.transfer.parcel import SHARED_MEMORY, Parcel, write_weights

HEAP_BUDGET = 16 * 2**20
SHARED_MEMORY_BUDGET = 2**30
#: So many files fit however large they are: a model, and the updates of a few workers.
SHARED_MEMORY_FILES = 6


@dataclass
class _Tier:
    parent: Path | None
    room: float
    folder: Path | None = None
    used: int = 0


class Scratch:
    """Keeps the memory that waiting updates take bounded, however many there are.

    With `parent`, every file goes there: a folder that other machines can see, say. Folders are
    made when first needed, and go at `close()` or when this process dies. Thread-safe.
    """

    def __init__(self, parent: Path | None = None) -> None:
        self.janitor = Janitor()
        self._heap = _Tier(None, HEAP_BUDGET)
        self._disk = _Tier(parent or Path(tempfile.gettempdir()), float("inf"))
        self._memory = _Tier(SHARED_MEMORY, 0 if parent else _shared_memory_room())
        #: Files in shared memory whose weights have been used. Any thread may add one at any time.
        self._spares: list[tuple[int, Path]] = []
        self._names = itertools.count()
        self._lock = threading.Lock()
        self._closed = False

    def keep(self, data: Bytes) -> Parcel:
        """Hold bytes that have arrived: as they are while the heap has room, else in a file."""
        size = len(data)
        if self._take(self._heap, size):
            return Parcel(data, lambda: self._give_back(self._heap, size))
        return self.write([data])[1]

    def write(self, chunks: Sequence[Bytes]) -> tuple[Path, Parcel]:
        path, parcel = self.reserve(length_of(chunks))
        try:
            write_weights(path, chunks)
        except BackendError:
            parcel.discard()
            raise
        return path, parcel

    def reserve(self, size: int) -> tuple[Path, Parcel]:
        """A name for a file of about `size` bytes, and the parcel that will own the file."""
        tier, path = self._memory, self._spare_of(size)
        if path is None:
            tier = self._memory if self._take(self._memory, size) else self._disk
            path = self._folder(tier) / str(next(self._names))
        recycle = partial(self._spares.append, (size, path)) if tier is self._memory else None
        return path, Parcel(path, partial(self._give_back, tier, size), recycle=recycle)

    def folder(self) -> Path:
        """The folder on disk, for small files of the caller's own."""
        return self._folder(self._disk)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for tier in (self._memory, self._disk):
            if tier.folder is not None:
                shutil.rmtree(tier.folder, ignore_errors=True)
        self.janitor.dismiss()

    def _spare_of(self, size: int) -> Path | None:
        """Spares of another size make room."""
        with suppress(IndexError):
            while not self._closed:
                spare_size, path = self._spares.pop()
                if spare_size == size:
                    return path
                Parcel(path, partial(self._give_back, self._memory, spare_size)).discard()
        return None

    def _take(self, tier: _Tier, size: int) -> bool:
        with self._lock:
            room = tier.room
            if tier is self._memory:
                room = min(room, max(SHARED_MEMORY_BUDGET, SHARED_MEMORY_FILES * size))
            fits = 0 < size <= room - tier.used
            if fits:
                tier.used += size
            return fits

    def _give_back(self, tier: _Tier, size: int) -> None:
        with self._lock:
            tier.used -= size

    def _folder(self, tier: _Tier) -> Path:
        with self._lock:
            if self._closed:
                raise BackendError("the backend has been closed")
            if tier.folder is None:
                assert tier.parent is not None
                folder = tier.parent.absolute() / f"flox-{os.urandom(6).hex()}"
                self.janitor.watch_folder(folder)  # First, so that no kill can come between.
                try:
                    folder.mkdir(mode=0o700, parents=True)
                except OSError as error:
                    raise BackendError(f"cannot create {folder}: {error.strerror}") from error
                tier.folder = folder
            return tier.folder


def _shared_memory_room() -> int:
    # Half at most: a container may have only 64 MB, and data loaders need some too.
    if not os.access(SHARED_MEMORY, os.W_OK):
        return 0
    return shutil.disk_usage(SHARED_MEMORY).free // 2
