"""Encoded weights that have arrived, and wait to be used."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from flox.core.atomic import Bytes
from flox.core.encoding import decode, length_of
from flox.core.errors import BackendError, WeightsError
from flox.core.weights import Weights
from flox.transfer import huge_pages

if sys.platform == "linux":
    import fcntl

SHARED_MEMORY = Path("/dev/shm")
_BINARY = getattr(os, "O_BINARY", 0)


class Parcel:
    """Encoded weights in memory or in a file. Whoever holds it last must `discard` it."""

    def __init__(
        self,
        content: Bytes | Path,
        on_discard: Callable[[], None] | None = None,
        *,
        recycle: Callable[[], None] | None = None,
    ) -> None:
        """A file that was opened is not removed, if there is `recycle` to take it over."""
        self.content = content
        self._on_discard = on_discard
        self._recycle = recycle
        self._mapped: memoryview | None = None

    def open(self) -> Weights:
        """The weights, without a copy. They stay valid after `discard`."""
        if isinstance(self.content, Path):
            self._mapped = self._mapped or _mapped(self.content)
            return decode(self._mapped)
        return decode(self.content)

    def discard(self) -> None:
        content, self.content = self.content, b""
        mapped, self._mapped = self._mapped, None
        on_discard, self._on_discard = self._on_discard, None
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


def map_weights(path: Path) -> Weights:
    """Map a file copy-on-write: processes share its pages until one of them writes."""
    return decode(_mapped(path))


def _mapped(path: Path) -> memoryview:
    try:
        with path.open("rb", buffering=0) as file:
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
    try:
        # Over what a recycled file holds: new pages cost more than the copy into them.
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | _BINARY, 0o666)
        with os.fdopen(descriptor, "wb") as file:
            if _is_in_shared_memory(path) and not os.fstat(descriptor).st_size:
                huge_pages.allocate(descriptor, length_of(chunks))
            file.writelines(chunks)
            file.truncate()
    except OSError as error:
        raise BackendError(f"cannot write weights to {path}: {error.strerror}") from error
