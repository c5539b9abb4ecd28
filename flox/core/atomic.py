"""Writing a file so that a reader sees all of it or none of it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

Bytes = bytes | bytearray | memoryview

_PIECE = 2**21
_WRITING = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
_DRAFT_STEM, _draft_numbers = os.urandom(4).hex(), itertools.count()


def write_file(
    path: Path,
    chunks: Iterable[Bytes],
    *,
    durable: bool = False,
    append: bool = False,
    on_written: Callable[[Bytes], object] = len,
) -> None:
    """Write a file in place. A durable one is on the disk when this returns.

    It makes few system calls, because each lets another thread take the interpreter.
    """
    descriptor = os.open(path, _WRITING | (os.O_APPEND if append else os.O_TRUNC), 0o666)
    try:
        for piece in _pieces(chunks):
            written = 0
            while written < len(piece):
                written += os.write(descriptor, memoryview(piece)[written:])
            if durable and written > _PIECE // 2 and hasattr(os, "posix_fadvise"):
                # The disk works while this goes on, and the cache gets the same pages back.
                with suppress(OSError):
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            on_written(piece)
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _pieces(chunks: Iterable[Bytes]) -> Iterator[Bytes]:
    """The same bytes, with small chunks joined and large ones cut."""
    small = bytearray()
    for chunk in chunks:
        if len(small) + len(chunk) > _PIECE and small:
            yield small
            small = bytearray()
        if len(chunk) > _PIECE:
            view = memoryview(chunk)
            yield from (view[start : start + _PIECE] for start in range(0, len(view), _PIECE))
        else:
            small += chunk
    yield small


def write_atomically(path: Path, chunks: Iterable[Bytes], *, durable: bool = False) -> None:
    draft = draft_of(path)
    try:
        write_file(draft, chunks, durable=durable)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def draft_of(path: Path) -> Path:
    """A new hidden name beside `path`. `DRAFTS` matches those that a crash left behind."""
    return path.with_name(f".{path.name}.{_DRAFT_STEM}-{os.getpid()}-{next(_draft_numbers)}.draft")


DRAFTS = ".*.draft"


def sync_folder(folder: Path) -> None:
    """Make a rename in `folder` survive a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
