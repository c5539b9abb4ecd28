"""Listing a folder, so that the error for a missing file can say what is there."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from flox.core.disclosure import confidential
from flox.core.errors import DataError

_MOST_SHOWN = 10
_MOST_SCANNED = 10_000  # A folder of images can hold millions.


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_SHOWN:,} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(names[:_MOST_SHOWN]) + more


def expanded(path: str | os.PathLike[str]) -> Path:
    """The path with "~" expanded. Unlike `Path.expanduser`, it does not raise for "~nobody"."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def names_in(folder: Path) -> list[str]:
    """The folder's visible entries, arrays first. A folder's name ends with a slash."""
    with os.scandir(folder) as entries:
        names = [
            f"{entry.name}/" if entry.is_dir() else entry.name
            for entry in islice(entries, _MOST_SCANNED)
            if not entry.name.startswith(".")
        ]
    return sorted(names, key=lambda name: (not name.lower().endswith((".npy", ".npz")), name))


def not_a_file(path: Path, advice: str = "") -> DataError:
    """The error for a `path` at which there is no regular file."""
    if path.is_dir():
        return DataError(f"{path} is a folder, not a file.{_contents(path, 'It')}")
    if path.exists():
        return DataError(f"{path} is not a regular file")
    if path.is_symlink():
        target = confidential(str(path.readlink())) or "a file"
        return DataError(f"{path} is a link to {target}, which does not exist")
    nearest = next((parent for parent in path.parents if parent.exists()), path.parent)
    if not nearest.is_dir():
        return DataError(f"{path} does not exist, because {nearest} is a file, not a folder")
    if nearest != path.parent:
        return DataError(
            f"{path} does not exist, and neither does the folder {path.parent}."
            f"{_contents(nearest, str(nearest))}"
        )
    return DataError(f"{path} does not exist.{_contents(nearest, 'The folder')} {advice}".rstrip())


def _contents(folder: Path, subject: str) -> str:
    """A sentence to append, which only the site itself gets to see."""
    try:
        names = names_in(folder)
    except OSError as error:
        return f" {subject} cannot be listed: {error.strerror}."
    return confidential(f" {subject} holds {listed(names)}." if names else f" {subject} is empty.")
