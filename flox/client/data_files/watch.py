"""Seeing which files a task loads its data from, whoever's code does the loading.

Python's audit hook tells of each file that is opened and each folder that is listed. The watch
lasts until the data is loaded, or for the whole task if the trainer finds its data itself.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from flox.client.data_files.digests import Version, version_of
from flox.client.data_files.manifest import CODE_SUFFIXES, Manifest, Source
from flox.client.folders import state_root
from flox.core.disclosure import is_withholding
from flox.core.messages import Request

#: The key in a task's result, and so the column of tasks.csv.
DATA_FINGERPRINT = "data_fingerprint"

#: Compiled libraries open these where no hook sees it, so those in `path_dir` always count.
_UNSEEN_SUFFIXES = (
    *(".h5", ".hdf5", ".hdf", ".nc", ".parquet", ".arrow", ".feather", ".orc"),
    *(".tfrecord", ".tfrecords", ".safetensors", ".mdb", ".duckdb"),
)
_SYSTEM_FOLDERS = ("/proc", "/sys", "/etc", "/usr/share", "/usr/lib")
_EVENTS = frozenset({"open", "sqlite3.connect", "os.listdir", "os.scandir"})


class _Watch:
    def __init__(self) -> None:
        self.is_on = True
        #: Each path as it was given, with the version that was opened.
        self.read: dict[str, Version] = {}
        self.written: set[str] = set()
        self.listed: set[str] = set()

    def see(self, event: str, path: str, flags: int) -> None:
        if event.startswith("os."):
            self.listed.add(path)
        elif flags & (os.O_WRONLY | os.O_CREAT):
            self.written.add(path)
        elif not path.endswith(CODE_SUFFIXES) and (version := version_of(path)):
            self.read.setdefault(path, version)


_current: ContextVar[_Watch | None] = ContextVar("flox_data_watch", default=None)


@contextmanager
def watching_data(request: Request, client: object) -> Iterator[dict[str, str]]:
    """Once the block has ended well, the dict holds the fingerprint, if files were read."""
    facts: dict[str, str] = {}
    if not request.comes_with_model or request.config.get("data_source") == "framework":
        yield facts
        return
    _listen()
    token = _current.set(watch := _Watch())
    try:
        yield facts
    finally:
        _current.reset(token)
    has_hooks = not type(client).__module__.startswith("flox.")
    if watch.read or watch.listed or (has_hooks and request.config.get("path_dir")):
        with suppress(OSError, RuntimeError):  # The working folder is gone, or there is no home.
            facts |= _fingerprint(request, watch, has_hooks)


def _fingerprint(request: Request, watch: _Watch, has_hooks: bool) -> dict[str, str]:
    if not (sources := _Sorter(request).sources(watch, search_path_dir=has_hooks)):
        return {}
    manifest = Manifest.take(sources, state_root(request.state_dir).absolute())
    # It names the files, so it is only for a controller that could look at them anyway.
    if request.run_dir and not is_withholding():
        manifest.save(Path(request.run_dir))
    return {DATA_FINGERPRINT: manifest.fingerprint}


def data_is_loaded() -> None:
    """Files that the task opens from here on are not its data."""
    if watch := _current.get():
        watch.is_on = False


class _Sorter:
    """Tells a task's data from all else that it opened."""

    def __init__(self, request: Request) -> None:
        given = request.config.get("path_dir")
        self._path_dir = Path(os.path.expanduser(given)) if given else None  # noqa: PTH111
        roots = {state_root(request.state_dir), state_root(request.state_dir, request.run_dir)}
        self._ours = [root.absolute() / name for root in roots for name in ("state", "cache")]
        self._system = [
            *map(Path, _SYSTEM_FOLDERS),
            Path(sys.prefix, "lib"),
            Path(os.__file__).parent,
        ]

    def sources(
        self, watch: _Watch, *, search_path_dir: bool
    ) -> list[tuple[Source, Version | None]]:
        written = {Path(path).absolute() for path in watch.written}
        files = {self._named(path): version for path, version in watch.read.items()}
        files = {f: v for f, v in files.items() if self._is_data(f) and f.absolute() not in written}
        listed = {folder for folder in map(self._named, watch.listed) if self._is_data(folder)}

        folders = []
        for folder in listed:
            opened = {file.suffix.lower() for file in files if file.parent == folder}
            # Libraries look through the folders of `sys.path` for their plug-ins.
            if opened or folder == self._path_dir or not _is_on_import_path(folder):
                suffixes = (*sorted(opened), *_UNSEEN_SUFFIXES) if opened else ()
                has_subfolders = any(other.parent == folder != other for other in listed)
                folders.append(_source(folder, True, suffixes, has_subfolders))
        if search_path_dir and self._path_dir and _holds_unseen_files(self._path_dir):
            folders.append(_source(self._path_dir, True, _UNSEEN_SUFFIXES))
        found = [*((_source(f), v) for f, v in files.items()), *((f, None) for f in folders)]
        return sorted(found, key=lambda pair: pair[0])

    def _named(self, path: str) -> Path:
        """The path by way of `path_dir`, so that a relative one still holds after a move."""
        given, folder = Path(path), self._path_dir
        if folder and not folder.is_absolute() and given.is_relative_to(folder.absolute()):
            return folder / given.relative_to(folder.absolute())
        return given

    def _is_data(self, named: Path) -> bool:
        path = named.absolute()
        if any(map(path.is_relative_to, self._ours)):
            return False
        if self._path_dir and named.is_relative_to(self._path_dir):
            return True
        # Libraries read their settings and caches only when a worker first uses them.
        is_hidden = str(path).startswith(f"{Path.home()}{os.sep}.")
        is_installed = "site-packages" in path.parts or any(map(path.is_relative_to, self._system))
        return not (is_hidden or is_installed)


def _source(named: Path, *details: Any) -> Source:
    return Source(str(named), str(named.absolute()), *details)


def _is_on_import_path(folder: Path) -> bool:
    return folder.absolute() in (Path(entry).absolute() for entry in sys.path)


def _holds_unseen_files(folder: Path) -> bool:
    try:
        return any(file.name.lower().endswith(_UNSEEN_SUFFIXES) for file in folder.iterdir())
    except OSError:
        return False


@functools.cache  # A hook cannot be removed, so a process adds it once.
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (watch := _current.get()) is None or not watch.is_on:
        return
    path = "." if arguments[0] is None else arguments[0]
    if isinstance(path, str | bytes | os.PathLike) and not _is_importing():
        watch.see(event, os.fsdecode(path), arguments[2] if event == "open" else 0)


def _is_importing() -> bool:
    """What a module reads as it is imported, it reads only in a worker's first task."""
    frame = sys._getframe().f_back
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
        if frame.f_globals.get("__name__") == "flox.client.entry":
            return False
        frame = frame.f_back
    return frame is not None
