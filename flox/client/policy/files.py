"""Which files a task reads, and whether it may."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from flox.core.config import BUILT_IN_KEYS, Config
from flox.core.disclosure import confidential
from flox.core.errors import PolicyError
from flox.datasets.listing import expanded
from flox.transfer.code.decoding import strings_in


class FileWatch:
    """Checks the paths in a task's config, and then each file that is opened in its data folders.

    Python's audit hook sees what a site's own client opens, as well as flox's loader.
    """

    def __init__(self, roots: tuple[Path, ...] | None) -> None:
        #: The files that were opened, with every link resolved.
        self.read: dict[str, None] = {}
        self._roots = roots
        self._watched = set(roots or ())
        self._names_given: set[str] = set()

    def admit(self, config: Config) -> None:
        if config.get("path_dir") is None:
            folder = Path.cwd()
        else:
            folder = Path.cwd() / expanded(config["path_dir"])
            self._watch(folder, "path_dir")
        for key in BUILT_IN_KEYS:
            if key.endswith("_filename") and config.get(key):
                self._watch(folder / expanded(config[key]), key)
            elif key.endswith("_filename") and config.get("path_dir") is not None:
                # Before the loader can say what a link leads to.
                self._watch(folder / f"{key.removesuffix('_filename')}.npy", key)

    def distrust(self, values: Any) -> None:
        """Watch each text in the task's JSON that could be a path. Listed code may open it."""
        for text in strings_in(values):
            if text.strip("/") and re.search("[/.~]", text[:4096]):
                self._watched.add(path := Path.cwd() / expanded(text[:4096].replace("\0", "")))
                self._names_given.add(path.name)

    @contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def opens(self, path: Path) -> None:
        if not self._watched.isdisjoint([path, *path.parents]):
            # A name that was found by listing a folder may be a patient's.
            is_known = path.name in self._names_given or path.suffix == ".npz"
            self._check(path, "the file", shown=str if is_known else confidential)
            self.read[os.path.realpath(path)] = None

    def _watch(self, path: Path, key: str) -> None:
        # Even where it ends inside, the way would tell which folders exist outside.
        if self._roots is not None and ".." in path.parts:
            raise PolicyError("data_roots", f"{key} {str(path)[:500]} may not have '..' in it")
        self._check(path, key)
        self._watched.add(path)

    def _check(self, path: Path, what: str, shown: Callable[[str], str] = str) -> None:
        real = Path(os.path.realpath(path))
        if self._roots is not None and not any(map(real.is_relative_to, self._roots)):
            roots = ", ".join(map(str, self._roots)) or "none"
            what += shown(f" {str(path)[:500]}")
            raise PolicyError("data_roots", f"{what} leads outside the site's folders: {roots}")


_current: ContextVar[FileWatch | None] = ContextVar("flox_file_watch", default=None)


@functools.cache  # A hook cannot be removed, so a process adds it once.
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (watch := _current.get()) and not isinstance(arguments[0], int):
        watch.opens(Path(os.fsdecode(arguments[0])).absolute())
