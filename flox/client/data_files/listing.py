"""The files under a folder that could be data."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from operator import attrgetter

CODE_SUFFIXES = (".py", ".pyc", ".ipynb", ".so")
#: A folder that holds one of these is a run directory or a Python environment.
_NOT_DATA = frozenset({"run.json", "pyvenv.cfg", "conda-meta"})


def visible_entries(folder: str, most: int | None = None) -> list[os.DirEntry[str]]:
    """A folder's entries in order, without code and hidden ones. Raises `OSError`."""
    with os.scandir(folder) as entries:
        shown = (e for e in islice(entries, most) if not e.name.startswith((".", "__")))
        return sorted((e for e in shown if not e.name.endswith(CODE_SUFFIXES)), key=_NAME)


def files_under(
    folder: str, *, most_folders: int | None = None, most_in_each: int | None = None
) -> Iterator[str]:
    """The relative paths of the files, the nearest first. Links are followed, each folder once."""
    waiting, visited = deque([""]), set[tuple[int, int]]()
    while waiting and len(visited) != most_folders:
        subfolder = waiting.popleft()
        with suppress(OSError):
            status = os.stat(path := f"{folder}/{subfolder}")  # noqa: PTH116  (pathlib is slow)
            if (status.st_dev, status.st_ino) in visited:
                continue
            visited.add((status.st_dev, status.st_ino))
            entries = visible_entries(path, most_in_each if subfolder else None)
            if subfolder and not _NOT_DATA.isdisjoint(map(_NAME, entries)):
                continue
            for entry in entries:
                if _is_folder(entry):
                    waiting.append(f"{subfolder}{entry.name}/")
                else:
                    yield f"{subfolder}{entry.name}"


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # A link may lead to itself.
        return entry.is_dir()
    return False


_NAME = attrgetter("name")
