"""Which files a task reads, and whether it may."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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

    def __init__(self, roots: tuple[Path, ...] | None, own_files: Sequence[Path]) -> None:
        #: The files that were opened, with every link resolved.
        self.read: dict[str, None] = {}
        self._roots = roots
        self._own_files = own_files
        self._own_names = {Path(name).name for f in own_files for name in (f, os.path.realpath(f))}
        self._watched = set(roots or ())
        self._names_given: set[str] = set()

    def admit(self, config: Config) -> None:
        given = config.get("path_dir")
        folder = Path.cwd() / expanded(given or "")
        if given is not None:
            self.admit_file(folder, f"path_dir {str(given)[:500]}")
        for key in BUILT_IN_KEYS:
            if key.endswith("_filename") and config.get(key):
                self.admit_file(folder / expanded(config[key]), f"{key} {str(config[key])[:500]}")
            elif key.endswith("_filename") and given is not None:
                # Before the loader can say what a link leads to.
                name = f"{key.removesuffix('_filename')}.npy"
                self.admit_file(folder / name, f"{key} {name}")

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
            self._check(path, f"the file {path.name[:500]}" if is_known else "the file")
            self.read[os.path.realpath(path)] = None

    def touches(self, path: str, folder: int | None = None) -> None:
        """Keep a task from the site's own files. `folder` is the descriptor of `path`'s start."""
        if os.path.basename(path) not in self._own_names:  # noqa: PTH119  (every open comes here)
            return
        for own in self._own_files:
            with suppress(OSError):
                if os.path.samestat(os.stat(path, dir_fd=folder), own.stat()):
                    raise PolicyError(
                        "data_roots", "no task may touch the policy, or its key, ledger or log"
                    )

    def admit_file(self, path: Path, what: str) -> None:
        # Even where it ends inside, the way would tell which folders exist outside.
        if self._roots is not None and ".." in path.parts:
            raise PolicyError("data_roots", f"{what} may not have '..' in it")
        self._check(path, what)
        self._watched.add(path)

    def _check(self, path: Path, what: str) -> None:
        """`what` may repeat the task's own words, but not what the site makes of them."""
        real = Path(os.path.realpath(path))
        if self._roots is not None and not any(map(real.is_relative_to, self._roots)):
            roots = ", ".join(map(str, self._roots)) or "none"
            where = confidential(f": {str(path)[:500]} is in none of {roots}")
            raise PolicyError("data_roots", f"{what} leads outside the site's folders{where}")


_current: ContextVar[FileWatch | None] = ContextVar("flox_file_watch", default=None)


@functools.cache  # A hook cannot be removed, so a process adds it once.
def _listen() -> None:
    sys.addaudithook(_on_event)


#: For each audit event that reads or changes files: where it has their paths and their folders.
_PATHS_IN: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
}


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _PATHS_IN or not (watch := _current.get()) or isinstance(arguments[0], int):
        return
    for path, folder in _PATHS_IN[event]:
        descriptor = None if folder is None or arguments[folder] < 0 else arguments[folder]
        watch.touches(os.fsdecode(arguments[path]), descriptor)
    if event == "open":
        watch.opens(Path(os.fsdecode(arguments[0])).absolute())
