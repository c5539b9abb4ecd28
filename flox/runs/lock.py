"""The lock that admits one controller to a run directory. The system frees it after `kill -9`."""

from __future__ import annotations

import errno
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from flox.core.errors import RunDirectoryError, warn
from flox.core.files.locks import lock
from flox.runs.formats import writing_to

_log = logging.getLogger(__name__)
_held: set[FileIO] = set()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with writing_to(folder):
        file = FileIO(folder / ".lock", "a+")
    _held.add(file)
    try:
        _log.debug("taking the lock of %s", folder)
        _lock(file, folder)
        with suppress(OSError):
            file.truncate(0)
            file.write(f"process {os.getpid()} on {platform.node()}".encode())
        yield
    finally:
        _held.discard(file)
        file.close()


def _lock(file: FileIO, folder: Path) -> None:
    try:
        lock(file, wait=False)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = ""
            with suppress(OSError):
                holder = file.read(300).decode(errors="replace")
            raise RunDirectoryError(
                f"another controller ({holder or 'starting up'}) is running in {folder}. Wait for "
                "it, stop it, or choose another output_dir"
            ) from None
        warn(f"{folder} cannot be locked ({error.strerror}); start no second controller in it")


def _release_in_child() -> None:
    # A forked worker that outlived its controller would keep the lock.
    while _held:
        _held.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
