"""Files that only ever grow, such as a site's audit log and its privacy ledger."""

from __future__ import annotations

import errno
import os
from functools import partial
from io import FileIO
from pathlib import Path

from flox.core.files.atomic import sync_path


def open_to_append(path: Path, *, mode: int = 0o600) -> FileIO:
    """Open the file, or make it, by default private. It needs no right to change what is there."""
    if is_new := not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    file = FileIO(path, "a", opener=partial(os.open, mode=mode))
    if is_new:
        sync_path(path.parent)
    return file


def append(file: FileIO, content: bytes) -> None:
    """Add to the file durably, and in one write, so that two workers' lines do not mix."""
    if file.write(content) != len(content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.fsync(file.fileno())
