"""Encoded weights that have arrived, and wait to be used."""

from __future__ import annotations

import io
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from flox.core.encoding import decode, encode, length_of
from flox.core.errors import WeightsError
from flox.core.files.atomic import Bytes
from flox.core.weights import Weights
from flox.transfer import huge_pages

if sys.platform == "linux":
    import fcntl

SHARED_MEMORY = Path("/dev/shm")
_FILES = "flox_files"
_BINARY = getattr(os, "O_BINARY", 0)
#: The descriptors that `hold` keeps open: at most a quarter, so the user's code has the rest.
_held: set[int] = set()


class EncodedWeights:
    """Encoded weights in memory or in a file. Whoever holds it last must `discard` it."""

    def __init__(
        self,
        content: Bytes | Path,
        on_discard: Callable[[], None] | None = None,
        *,
        recycle: Callable[[], None] | None = None,
    ) -> None:
        self.content = content
        self._on_discard = on_discard
        #: Takes over a file that was opened, which is then not removed.
        self._recycle = recycle
        self._mapped: memoryview | None = None
        self._descriptor: int | None = None
        self._close: Callable[[], object] = lambda: None

    def hold(self) -> None:
        """Keep the file open, so that it is not lost if someone removes it. Raises `OSError`."""
        if isinstance(self.content, Path) and self._descriptor is None and _has_descriptors():
            self._descriptor = descriptor = os.open(self.content, os.O_RDWR | _BINARY)
            _held.add(descriptor)
            self._close = weakref.finalize(self, _close_held, descriptor)

    def file(self, mode: Literal["rb", "r+b"] = "rb") -> BinaryIO:
        """The bytes, from their start. The caller closes it."""
        if not isinstance(self.content, Path):
            return io.BytesIO(self.content)
        if self._descriptor is None:
            return self.content.open(mode)
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return os.fdopen(self._descriptor, mode, closefd=False)

    def size(self) -> int:
        with self.file() as file:
            return file.seek(0, os.SEEK_END)

    def open(self) -> Weights:
        """The weights, without a copy. They stay valid after `discard`."""
        if isinstance(self.content, Path):
            self._mapped = self._mapped or _mapped(self.content, self.file)
            return decode(self._mapped)
        return decode(self.content)

    def discard(self) -> None:
        content, self.content = self.content, b""
        mapped, self._mapped = self._mapped, None
        on_discard, self._on_discard = self._on_discard, None
        self._descriptor = None
        self._close()
        if mapped is not None and self._recycle:
            weakref.finalize(mapped.obj, self._recycle)  # Only once no array shows its pages.
            return
        if isinstance(content, Path):
            with suppress(OSError):
                content.unlink()
        if on_discard:
            on_discard()

    def take_back(self) -> None:
        """Discard a file that was lent to other processes. It is recycled if none still maps it."""
        if self._recycle and isinstance(self.content, Path) and _is_unmapped(self.content):
            self.content, self._on_discard = b"", None
            self._recycle()
        self.discard()


def _has_descriptors() -> bool:
    """Whether another file may be held open. Windows cannot remove a file that is open."""
    return sys.platform != "win32" and len(_held) < os.sysconf("SC_OPEN_MAX") // 4


def _close_held(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)


def list_of_files(paths: Sequence[Path]) -> list[Bytes]:
    """The content of a file that stands for the weights in all of these, for `map_weights`."""
    return encode({_FILES: np.frombuffer(b"\0".join(map(os.fsencode, paths)), np.uint8)})


def map_weights(path: Path) -> Weights:
    """Map a file copy-on-write: processes share its pages until one of them writes."""
    if _FILES not in (weights := _map_one(path)):
        return weights
    parts = (_map_one(Path(os.fsdecode(name))) for name in weights[_FILES].tobytes().split(b"\0"))
    return {name: array for part in parts for name, array in part.items()}


def _map_one(path: Path) -> Weights:
    return decode(_mapped(path, lambda: path.open("rb", buffering=0)))


def _mapped(path: Path, opened: Callable[[], BinaryIO]) -> memoryview:
    try:
        with opened() as file:
            if _is_in_shared_memory(path):  # The lock lasts as long as the mapping, in forks too.
                fcntl.flock(file, fcntl.LOCK_SH)
            return huge_pages.map_copy_on_write(file.fileno(), file.seek(0, os.SEEK_END))
    except (OSError, ValueError) as error:
        raise WeightsError(f"cannot read the weights in {path}: {error}") from error


def _is_unmapped(path: Path) -> bool:
    if _is_in_shared_memory(path):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
            return True
    return False


def _is_in_shared_memory(path: Path) -> bool:
    return sys.platform == "linux" and os.fspath(path).startswith(f"{SHARED_MEMORY}/")


def write_weights(path: Path, chunks: Sequence[Bytes]) -> None:
    """Fill a file that `Scratch.reserve` made. A new one would not be the one that is held."""
    # Over what a recycled file holds: new pages cost more than the copy into them.
    descriptor = os.open(path, os.O_RDWR | _BINARY)
    with os.fdopen(descriptor, "wb") as file:
        if _is_in_shared_memory(path) and not os.fstat(descriptor).st_size:
            huge_pages.allocate(descriptor, length_of(chunks))
        file.writelines(chunks)
        file.truncate()
