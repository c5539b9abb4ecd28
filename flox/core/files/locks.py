"""Locks on files, which the system frees when their holder ends, even after `kill -9`."""

from __future__ import annotations

import sys
from io import FileIO


def lock(file: FileIO, *, wait: bool) -> None:
    """Take the file's lock until it is closed, or raise `OSError`."""
    file.seek(0)
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not lockf, which a process would release just by reading the file through another handle.
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
