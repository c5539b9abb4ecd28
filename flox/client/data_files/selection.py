"""Selecting a task's data from among all the files that it opened."""

from __future__ import annotations

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

from flox.client.data_files.digests import FileVersion
from flox.client.data_files.listing import CODE_SUFFIXES, files_under
from flox.client.data_files.manifest import DataSource
from flox.client.folders import state_root
from flox.core.messages import Request
from flox.core.state_versions import LEDGERS_FOLDER, SESSIONS_FOLDER, STATE_FOLDER
from flox.datasets.listing import expanded
from flox.workers.environment import working_directory

#: Compiled libraries open these where no hook sees it, so they count if they lie with the data.
UNSEEN_SUFFIXES = (
    *(".h5", ".hdf5", ".hdf", ".nc", ".parquet", ".arrow", ".feather", ".orc"),
    *(".tfrecord", ".tfrecords", ".safetensors", ".mdb", ".duckdb"),
    *(".he5", ".nc4", ".pq", ".ipc"),
)
_SYSTEM_FOLDERS = ("/proc", "/sys", "/etc", "/usr/share", "/usr/lib")
_OWN_FOLDERS = (STATE_FOLDER, LEDGERS_FOLDER, SESSIONS_FOLDER, "cache")
#: So many files of one kind are rows, of which the next task may draw others.
_MANY = 8
#: Every task looks for such files, so it may not go through a whole tree of images.
_MOST_FOLDERS_SEARCHED = 50
_MOST_SEARCHED_IN_EACH = 100

_absolute = working_directory.absolute

Sources: TypeAlias = list[tuple[DataSource, FileVersion | None]]


class FileAccesses(NamedTuple):
    """The paths that a task has read, listed and written, as it gave them."""

    #: While the data was loaded, each with the version that was opened.
    read: dict[str, FileVersion]
    listed: set[str]
    read_later: set[str]
    written: set[str]


def sources_of(request: Request, seen: FileAccesses, *, search_path_dir: bool) -> Sources:
    """The files and folders that count as the task's data."""
    folders = request.config.get("path_dir"), request.state_dir, request.run_dir
    if search_path_dir or seen.listed or seen.read_later or len(seen.read) >= _MANY:
        return _DataSelector(*folders).sources(seen, search_path_dir=search_path_dir)
    read = tuple(entry for entry in seen.read.items() if entry[0] not in seen.written)
    return _usual_sources(folders, read, working_directory.anchored(""))


@lru_cache(maxsize=2**14)  # An endpoint's tasks mostly open the same two files.
def _usual_sources(
    folders: tuple[str | None, ...], read: tuple[tuple[str, FileVersion], ...], working_folder: str
) -> Sources:
    seen = FileAccesses(dict(read), set(), set(), set())
    return _DataSelector(*folders).sources(seen, search_path_dir=False)


class _DataSelector:
    """Tells data from settings, caches and state, by where each file lies."""

    def __init__(self, path_dir: str | None, state_dir: str | None, run_dir: str | None) -> None:
        self._path_dir = expanded(path_dir) if path_dir else None
        self._state_dir, self._run_dir = state_dir, run_dir
        self._holds_data = cache(self._find_if_it_holds_data)

    def sources(self, seen: FileAccesses, *, search_path_dir: bool) -> Sources:
        files = {self._named(path): version for path, version in seen.read.items()}
        written = set(map(self._named, seen.written))
        files = {f: v for f, v in files.items() if f not in written and self._holds_data(f.parent)}
        listed = set(filter(self._holds_data, map(self._named, seen.listed)))
        folders = list(self._listed(listed, files))

        later = (self._named(path) for path in seen.read_later if not path.endswith(CODE_SUFFIXES))
        inside = set(filter(self._is_in_path_dir, {*files, *later} - written))
        kinds = Counter(file.suffix.lower() for file in inside if self._holds_data(file.parent))
        many = tuple(sorted(suffix for suffix, count in kinds.items() if count >= _MANY))
        if self._path_dir and many:
            folders.append(_folder(self._path_dir, many, with_subfolders=True))
            files = {
                f: v for f, v in files.items() if not (f in inside and f.suffix.lower() in many)
            }
        if len(files) >= _MANY:
            files = {file: version for file, version in files.items() if file.parent not in listed}
        if search_path_dir:
            folders += self._unseen({file.parent for file in files if file not in inside})
        found = [*((_file(f), v) for f, v in files.items()), *((f, None) for f in folders)]
        return sorted(found, key=lambda pair: pair[0])

    def _unseen(self, others: set[Path]) -> Iterator[DataSource]:
        """The folders with files that compiled code may read: `path_dir`, and those of `others`."""
        if self._path_dir and _holds_unseen_files(self._path_dir, _MOST_FOLDERS_SEARCHED):
            yield _folder(self._path_dir, UNSEEN_SUFFIXES, with_subfolders=True)
        for folder in others:
            # The working folder is where a script saves its models and results.
            if _absolute(folder) != _absolute("") and _holds_unseen_files(folder, 1):
                yield _folder(folder, UNSEEN_SUFFIXES)

    def _listed(self, listed: set[Path], files: dict[Path, FileVersion]) -> Iterator[DataSource]:
        """The folders that were searched, each with the kinds of file that were opened in it."""
        opened = defaultdict(set)
        for file in files:
            opened[file.parent].add(file.suffix.lower())
        parents = {folder.parent for folder in listed if folder.parent != folder}
        # Libraries look through these for their plug-ins.
        import_path = {_absolute(entry) for entry in sys.path} if listed else set()
        for folder in listed:
            if opened[folder] or folder == self._path_dir or _absolute(folder) not in import_path:
                suffixes = (*sorted(opened[folder]), *UNSEEN_SUFFIXES) if opened[folder] else ()
                yield _folder(folder, suffixes, with_subfolder_names=folder in parents)

    def _named(self, path: str) -> Path:
        """The path by way of `path_dir`, so that a relative one still holds after a move."""
        given, folder = Path(path), self._path_dir
        if folder and not folder.is_absolute() and given.is_relative_to(_absolute(folder)):
            return folder / given.relative_to(_absolute(folder))
        return given

    def _is_in_path_dir(self, named: Path) -> bool:
        return self._path_dir is not None and named.is_relative_to(self._path_dir)

    def _find_if_it_holds_data(self, named: Path) -> bool:
        if named == self._path_dir:
            return True
        path = _absolute(named)
        roots = {state_root(self._state_dir), state_root(self._state_dir, self._run_dir)}
        if any(path.is_relative_to(_absolute(r) / n) for r in roots for n in _OWN_FOLDERS):
            return False
        if self._is_in_path_dir(named):
            return True
        # Libraries read their settings and caches only when a worker first uses them.
        system = [*map(Path, _SYSTEM_FOLDERS), Path(sys.prefix, "lib"), Path(os.__file__).parent]
        is_hidden = str(path).startswith(f"{Path.home()}{os.sep}.")
        return not (
            is_hidden or "site-packages" in path.parts or any(map(path.is_relative_to, system))
        )


def _file(named: Path) -> DataSource:
    return DataSource(str(named), str(_absolute(named)))


def _folder(named: Path, suffixes: tuple[str, ...], **options: bool) -> DataSource:
    return DataSource(str(named), str(_absolute(named)), True, suffixes, **options)


def _holds_unseen_files(folder: Path, most_folders: int) -> bool:
    where = str(_absolute(folder))
    names = files_under(where, most_folders=most_folders, most_in_each=_MOST_SEARCHED_IN_EACH)
    return any(name.lower().endswith(UNSEEN_SUFFIXES) for name in names)
