"""Temporary room for weights: the heap, then shared memory, then the disk."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

from flox.core.encoding import length_of
from flox.core.errors import BackendError
from flox.core.files.atomic import Bytes
from flox.core.system.allocation import available_memory
from flox.transfer.broadcast import Broadcast
from flox.transfer.encoded import SHARED_MEMORY, EncodedWeights, list_of_files, write_weights
from flox.workers.cleanup import CleanupProcess
from flox.workers.temporary import TemporaryFolder, remove_abandoned

HEAP_BUDGET = 16 * 2**20
SHARED_MEMORY_BUDGET = 2**30
#: So many files fit however large they are: a model, and the updates of a few workers.
SHARED_MEMORY_FILES = 6

_Preparation: TypeAlias = Callable[[Path, EncodedWeights], None]


@dataclass
class _Tier:
    parent: Path | None
    room: float
    folder: TemporaryFolder | None = None
    used: int = 0


class Scratch:
    """Keeps the memory that waiting updates take bounded, however many there are.

    With `parent`, every file goes there: a folder that other machines can see, say. Folders are
    made whenever they are needed, and go at `close()` or when this process dies. What shared
    memory cannot take, for whatever cause, goes to the disk. Thread-safe.
    """

    def __init__(self, parent: Path | None = None) -> None:
        temporary = Path(tempfile.gettempdir())
        for place in {SHARED_MEMORY, temporary, parent or temporary}:
            remove_abandoned(place)
        self.cleanup = CleanupProcess()
        self._is_shared = parent is not None
        self._heap = _Tier(None, HEAP_BUDGET)
        self._disk = _Tier(parent or temporary, float("inf"))
        # Half at most: a container may have only 64 MB, and data loaders need some too.
        self._memory = _Tier(SHARED_MEMORY, 0 if parent else _free_shared_memory() // 2)
        # Shared memory counts against a job's grant, of which the controller needs the most.
        self._largest_in_memory = available_memory() // 16
        #: Files in shared memory whose weights have been used. Any thread may add one at any time.
        self._spares: list[tuple[int, Path]] = []
        self._names = itertools.count()
        self._lock = threading.Lock()
        self._closed = False

    def keep(self, data: Bytes) -> EncodedWeights:
        """Hold bytes that have arrived: as they are while the heap has room, else in a file."""
        size = len(data)
        if self._take(self._heap, size):
            return EncodedWeights(data, lambda: self._give_back(self._heap, size))
        return self.write([data])[1]

    def write(self, chunks: Sequence[Bytes]) -> tuple[Path, EncodedWeights]:
        return self._placed(length_of(chunks), lambda path, _: write_weights(path, chunks))

    def file_of(self, model: Broadcast) -> Path:
        """The model's file, which is written once and lasts until the model is closed."""

        @contextmanager
        def written() -> Iterator[Path]:
            parts = list(map(self.file_of, model.parts))
            path, encoded = self.write(list_of_files(parts) if parts else model.chunks)
            try:
                yield path
            finally:
                encoded.take_back()

        return model.staged(self, written)

    def allocate(self, size: int) -> EncodedWeights:
        """Room whose `file` the caller fills bit by bit. Shared memory cannot fail it then."""

        def take_room(path: Path, encoded: EncodedWeights) -> None:
            with encoded.file("r+b") as file:
                if sys.platform == "linux" and path.is_relative_to(SHARED_MEMORY):
                    os.posix_fallocate(file.fileno(), 0, size)

        return self._placed(size, take_room)[1]

    def reserve(self, size: int) -> tuple[Path, EncodedWeights]:
        """A file of about `size` bytes for another process to fill, and its owner."""
        return self._placed(size, lambda *_: None)

    def folder(self) -> Path:
        """The folder on disk, for small files of the caller's own."""
        try:
            return self._folder(self._disk)
        except OSError as error:
            raise self.disk_error(error) from error

    def disk_error(self, error: OSError) -> BackendError:
        setting = "shared_dir" if self._is_shared else "TMPDIR"
        return BackendError(
            f"cannot write temporary files in {self._disk.parent}: {error.strerror}. "
            f"{setting} chooses that folder"
        )

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for tier in (self._memory, self._disk):
            if tier.folder is not None:
                tier.folder.remove()
        self.cleanup.close()

    def _placed(self, size: int, prepare: _Preparation) -> tuple[Path, EncodedWeights]:
        spare = self._spare_of(size)
        if spare or (self._has_free_memory(size) and self._take(self._memory, size)):
            with suppress(OSError):
                return self._new_file(self._memory, size, prepare, spare)
        try:
            with suppress(FileNotFoundError):  # Someone removed the folder at this very moment.
                return self._new_file(self._disk, size, prepare)
            return self._new_file(self._disk, size, prepare)
        except OSError as error:
            raise self.disk_error(error) from error

    def _new_file(
        self, tier: _Tier, size: int, prepare: _Preparation, spare: Path | None = None
    ) -> tuple[Path, EncodedWeights]:
        give_back = partial(self._give_back, tier, size)
        try:
            folder = self._folder(tier)
        except BaseException:
            give_back()
            raise
        path = spare or folder / str(next(self._names))
        recycle = partial(self._spares.append, (size, path)) if tier is self._memory else None
        encoded = EncodedWeights(path, give_back, recycle=recycle)
        try:
            path.touch()
            if not self._is_shared:  # NFS shows another machine's writes only to a later `open`.
                encoded.hold()
            prepare(path, encoded)
        except BaseException:
            encoded.discard()
            raise
        return path, encoded

    def _has_free_memory(self, size: int) -> bool:
        """Whether shared memory has room just now. Its last pages are left to other programs."""
        is_allowed = bool(self._memory.room) and size <= self._largest_in_memory
        return is_allowed and 2 * size <= _free_shared_memory()

    def _spare_of(self, size: int) -> Path | None:
        """A used file of this size, if there is one. Those of other sizes are removed."""
        with suppress(IndexError):
            while not self._closed:
                spare_size, path = self._spares.pop()
                if spare_size == size:
                    return path
                EncodedWeights(path, partial(self._give_back, self._memory, spare_size)).discard()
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
                tier.folder = TemporaryFolder(tier.parent, self.cleanup)
            return tier.folder.make()


def _free_shared_memory() -> int:
    with suppress(OSError):
        if os.access(SHARED_MEMORY, os.W_OK):
            return shutil.disk_usage(SHARED_MEMORY).free
    return 0
