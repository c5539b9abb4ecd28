"""Writing a file so that a reader sees all of it or none of it."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import platform
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

Bytes = bytes | bytearray | memoryview

_PIECE = 2**21
_WRITING = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
_DRAFT_STEM, _draft_numbers = os.urandom(4).hex(), itertools.count()
_DRAFT_WRITER = re.compile(r"\.([0-9a-f]+)-[0-9a-f]+-([0-9]{1,9})-[0-9]+\.draft$")
# For so many seconds after its last change, a draft from another machine may be in use.
_DRAFT_PATIENCE = 600


def write_file(
    path: Path,
    chunks: Iterable[Bytes],
    *,
    durable: bool = False,
    append: bool = False,
    size: int = 0,
    on_written: Callable[[Bytes], object] = len,
) -> None:
    """Write a file in place. A durable one is on the disk when this returns.

    It makes few system calls, because each lets another thread take the interpreter.
    """
    descriptor = os.open(path, _WRITING | (os.O_APPEND if append else os.O_TRUNC), 0o666)
    try:
        if size and hasattr(os, "posix_fallocate"):
            with suppress(OSError):
                os.posix_fallocate(descriptor, 0, size)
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


def write_atomically(
    path: Path,
    chunks: Iterable[Bytes],
    *,
    durable: bool = False,
    size: int = 0,
    drafts_in: Path | None = None,
) -> None:
    """Write a draft and rename it to `path`. `drafts_in` must be on the same file system.

    Give the `size` of a file that will soon be replaced, and need not reach the disk: ext4 writes
    a file out when it replaces another, unless its room was reserved.
    """
    draft = draft_of(drafts_in / path.name if drafts_in else path)
    try:
        write_file(draft, chunks, durable=durable, size=size)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync_path(path.parent)


def copy_atomically(source: Path, target: Path) -> None:
    with source.open("rb") as file:
        write_atomically(target, iter(functools.partial(file.read, _PIECE), b""))


def unshare(path: Path) -> None:
    """Make a linked file a copy, so that writing to it changes no other, as after `cp -al`."""
    if path.is_file() and (path.is_symlink() or path.stat().st_nlink > 1):
        copy_atomically(path, path)


def draft_of(path: Path) -> Path:
    """A new hidden name beside `path`. `DRAFTS` matches those that a crash left behind."""
    writer = f"{_machine()}-{_DRAFT_STEM}-{os.getpid()}"
    return path.with_name(f".{path.name}.{writer}-{next(_draft_numbers)}.draft")


DRAFTS = ".*.draft"


def remove_abandoned_drafts(folder: Path) -> None:
    """Remove the drafts whose writers are gone, from a folder in which others may be writing."""
    with suppress(OSError):
        for draft in folder.glob(DRAFTS):
            with suppress(OSError):
                if _is_abandoned(draft):
                    remove_draft(draft)


def remove_draft(draft: Path) -> None:
    if draft.is_dir() and not draft.is_symlink():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)


def _is_abandoned(draft: Path) -> bool:
    writer = _DRAFT_WRITER.search(draft.name)
    if not writer or writer[1] != _machine():
        return time.time() - draft.lstat().st_mtime > _DRAFT_PATIENCE
    import psutil

    try:
        return psutil.Process(int(writer[2])).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


@functools.cache
def _machine() -> str:
    """A name for the processes whose ids this one can look up. A container has its own."""
    namespace = 0
    with suppress(OSError):
        namespace = Path("/proc/self/ns/pid").stat().st_ino
    return hashlib.sha256(ascii((platform.node(), namespace)).encode()).hexdigest()[:8]


def sync_path(path: Path) -> None:
    """Make a file, or a rename in a folder, survive a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
