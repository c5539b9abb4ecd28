"""The files near the data that no task was seen to open.

Compiled code or another program may have read them for the user's hook, or they may have nothing
to do with the run. So a change between two calls of `run` is neither an error nor passed over.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from flox.client.data_files.digests import Digester
from flox.client.data_files.listing import files_under
from flox.client.data_files.manifest import DataSource
from flox.client.data_files.selection import UNSEEN_SUFFIXES
from flox.client.data_files.watch import loads_with_own_code
from flox.client.folders import state_root
from flox.controller.changes.data import opened_files
from flox.controller.setup.federation import Federation
from flox.datasets.listing import expanded
from flox.display.wording import some_of

_MOST_FILES = 20_000
_MOST_FOLDERS_BELOW_A_NAMED_ONE = 50
#: Notes, logs and plots, if they lie directly in the folder.
_DOCUMENTS = (".md", ".txt", ".log", ".out", ".err", ".html", ".pdf", ".png", ".svg")


def digests(federation: Federation, named: list[str], run: Path, last_round: int) -> dict[str, str]:
    """A digest of such files in each folder. `named` are the folders that the user's code names."""
    if not loads_with_own_code(federation.client, federation.trainer):
        return {}
    path_dirs = _path_dirs(federation)
    found = {f: _in_data_formats(f, 1) for f in {str(Path(f).parent) for f in path_dirs}}
    found |= {f: _in_data_formats(f, _MOST_FOLDERS_BELOW_A_NAMED_ONE) for f in named}
    found = {folder: files for folder, files in found.items() if not _holds_the_script(folder)}
    found |= {folder: _all_but_documents(folder) for folder in path_dirs}
    if not found:
        return {}
    opened, digester = opened_files(run, last_round), Digester(state_root(None))

    def digest(folder: str) -> str:
        paths = (str(expanded(folder) / name) for name in islice(found[folder], _MOST_FILES))
        return digester.of([DataSource(p, p).digest(digester) for p in paths if p not in opened])

    return {folder: digest(folder) for folder in sorted(found)}


def possible_changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """The folders whose digests differ, in words for a warning."""
    folders = some_of([folder for folder in now if before.get(folder, now[folder]) != now[folder]])
    what = f"the data in {folders}, where a file has changed that compiled code may have read"
    return [what] if folders else []


def _path_dirs(federation: Federation) -> set[str]:
    config = {} if callable(federation.config) else federation.config
    endpoints = (member.endpoint for member in federation.roster.members.values())
    given = (e.path_dir or (config | e.config).get("path_dir") for e in endpoints)
    return {f for f in given if isinstance(f, str) and os.path.isdir(expanded(f))}  # noqa: PTH112


def _holds_the_script(folder: str) -> bool:
    """Whether it holds the working folder, where results go. So does the "/" of an f-string."""
    with suppress(OSError):
        return Path.cwd().is_relative_to(expanded(folder).resolve())
    return False


def _in_data_formats(folder: str, most_folders: int) -> Iterator[str]:
    names = files_under(str(expanded(folder)), most_folders=most_folders)
    return (name for name in names if name.lower().endswith(UNSEEN_SUFFIXES))


def _all_but_documents(folder: str) -> Iterator[str]:
    names = files_under(str(expanded(folder)))
    return (name for name in names if "/" in name or not name.lower().endswith(_DOCUMENTS))
