"""Putting back what a task changes in its process, so that the next task starts as it did."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from flox.transfer.code.modules.origins import in_install_folder


class WorkingDirectory:
    """The working directory and umask, which the last task in a process restores as it ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._folder = self._anchor = ""
        self._umask = 0o022

    @contextmanager
    def kept(self, anchor: str = "") -> Iterator[None]:
        """Restore them after a task, whose relative paths start at `anchor`, by default here."""
        with self._lock:
            if not self._holders:
                self._folder = _current_folder()
                self._anchor = anchor or self._folder
                # It can be read only by setting it, so set what it most likely is.
                self._umask = os.umask(self._umask)
                os.umask(self._umask)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self.restore()
                self._holders -= 1

    def restore(self) -> None:
        if self._holders == 1:
            os.umask(self._umask)
            if _current_folder() != self._folder:
                with suppress(OSError):
                    os.chdir(self._folder)

    def anchored(self, path: str) -> str:
        """`path` as it was meant when the task began, wherever its code has gone since."""
        if not self._holders or path.startswith("~"):
            return path
        return os.path.join(self._anchor, path)  # noqa: PTH118  (pathlib is slow)

    def absolute(self, path: Path | str) -> Path:
        return Path(self.anchored(str(path))).absolute()

    def opened(self, path: str) -> str:
        """A name for what `path` means at this moment. It stays relative only at the anchor."""
        if os.path.isabs(path) or (folder := _current_folder()) == self._anchor:  # noqa: PTH117
            return path
        return os.path.join(folder, path)  # noqa: PTH118


@contextmanager
def variables_kept(prefix: str = "") -> Iterator[None]:
    """Restore the environment variables whose names start with `prefix`.

    A module is imported only once, so if the task imported one of the user's, additions stay.
    """
    before, module_count = _raw_variables().copy(), len(sys.modules)
    try:
        yield
    finally:
        if _raw_variables() != before:
            old = {os.fsdecode(name): os.fsdecode(value) for name, value in before.items()}
            added_by_import = any(map(_is_users, list(sys.modules.values())[module_count:]))
            for name in [name for name in os.environ.keys() | old if name.startswith(prefix)]:
                if name in old:
                    os.environ[name] = old[name]
                elif name.startswith("FLOX_") or not added_by_import:
                    del os.environ[name]


@contextmanager
def process_kept() -> Iterator[None]:
    """Restore the variables, the standard streams, NumPy's handling of errors and `sys.path`."""
    streams, path = (sys.stdout, sys.stderr), sys.path.copy()
    try:
        with variables_kept(), np.errstate():
            yield
    finally:
        sys.stdout, sys.stderr = streams
        if sys.path != path:
            # A module that was imported from a new folder may still import its neighbours.
            files = [str(_file_of(module)) for module in list(sys.modules.values())]
            added = dict.fromkeys(str(folder) for folder in sys.path if folder not in path)
            in_use = [folder for folder in added if any(f.startswith(folder) for f in files)]
            sys.path[:] = path + in_use


def _raw_variables() -> dict[bytes, bytes] | dict[str, str]:
    # Decoding them takes longer than a quick task. The private dict is used only if it is there.
    raw = getattr(os.environ, "_data", None)
    return raw if isinstance(raw, dict) else dict(os.environ)


def _is_users(module: object) -> bool:
    name, file = getattr(module, "__dict__", {}).get("__name__", ""), _file_of(module)
    is_ours = name.partition(".")[0] in (*sys.stdlib_module_names, "flox")
    return bool(file) and not is_ours and not in_install_folder(Path(file))


def _file_of(module: object) -> str:
    return getattr(module, "__dict__", {}).get("__file__") or ""


def _current_folder() -> str:
    try:
        return os.getcwd()  # noqa: PTH109
    except OSError:  # It has been removed.
        return ""


working_directory = WorkingDirectory()
