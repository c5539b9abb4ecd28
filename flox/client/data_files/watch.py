"""Seeing which files a task loads its data from, whoever's code does the loading.

Python's audit hook tells of each file that is opened and each folder that is listed. Loading
lasts until the client has the data, or for the whole task if the trainer finds its data itself.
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

from flox.client.data_files.digests import version_of
from flox.client.data_files.manifest import CODE_SUFFIXES, Manifest
from flox.client.data_files.sorting import Seen, sources_of
from flox.client.folders import state_root
from flox.core.disclosure import is_withholding
from flox.core.messages import Request

#: The key in a task's result, and so the column of tasks.csv.
DATA_FINGERPRINT = "data_fingerprint"

_MOST_READ_LATER = 100
_EVENTS = frozenset({"open", "sqlite3.connect", "os.listdir", "os.scandir"})


class _Watch:
    def __init__(self) -> None:
        self.seen = Seen({}, set(), set(), set())
        self.is_loading = True

    @property
    def is_on(self) -> bool:
        return self.is_loading or len(self.seen.read_later) < _MOST_READ_LATER

    def see(self, event: str, path: str, flags: int) -> None:
        if event.startswith("os."):
            if self.is_loading:
                self.seen.listed.add(path)
        elif flags & (os.O_WRONLY | os.O_CREAT):
            self.seen.written.add(path)
        elif not self.is_loading:
            self.seen.read_later.add(path)
        elif not path.endswith(CODE_SUFFIXES) and (version := version_of(path)):
            self.seen.read.setdefault(path, version)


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
    if watch.seen.read or watch.seen.listed or (has_hooks and request.config.get("path_dir")):
        with suppress(OSError, RuntimeError):  # The working folder is gone, or there is no home.
            facts |= _fingerprint(request, watch.seen, has_hooks)


def _fingerprint(request: Request, seen: Seen, has_hooks: bool) -> dict[str, str]:
    if not (sources := sources_of(request, seen, search_path_dir=has_hooks)):
        return {}
    manifest = Manifest.take(sources, state_root(request.state_dir).absolute())
    # It names the files, so it is only for a controller that could look at them anyway.
    if request.run_dir and not is_withholding():
        manifest.save(Path(request.run_dir))
    return {DATA_FINGERPRINT: manifest.fingerprint}


def data_is_loaded() -> None:
    """A file that the task opens from here on is data only if it is one of many in `path_dir`."""
    if watch := _current.get():
        watch.is_loading = False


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
