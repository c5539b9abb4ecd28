"""The user's own code, named in a federation file as `model.py:name` or `module:name`."""

from __future__ import annotations

import importlib
import importlib.util
import operator
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import flox
from flox.core.errors import FloxError, suggest
from flox.core.yaml.entry import Entry


def resolve(entry: Entry, folder: Path) -> Any:
    """The object that `entry` names. Files and modules are looked for in `folder` first."""
    where, _, name = entry.text().rpartition(":")
    if not where or not name:
        raise entry.error(f"expected `file.py:name` or `module:name`, not {entry.typed!r}")
    path = folder / Path(where).expanduser()
    if where.endswith(".py") and not path.is_file():
        raise entry.error(f"there is no file {path}")
    try:
        module = _from_file(path) if where.endswith(".py") else _from_name(where, folder)
    except Exception as error:
        raise entry.error(f"cannot import {where}: {in_one_line(error)}") from None
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise entry.error(f"{where} has no {name!r}. {suggest(name, own)}") from None


def in_one_line(error: BaseException) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    text = str(error) if isinstance(error, FloxError) else f"{type(error).__name__}: {error}"
    frame = last_user_frame(error)
    return f"{text} ({frame.filename}, line {frame.lineno})" if frame else text


def last_user_frame(error: BaseException) -> traceback.FrameSummary | None:
    installed = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib", "scripts")]
    not_theirs = (*installed, str(Path(flox.__file__).parent), "<")
    frames = traceback.extract_tb(error.__traceback__)
    return next((f for f in reversed(frames) if not f.filename.startswith(not_theirs)), None)


def _make_importable(folder: Path) -> None:
    """Put a folder on the path: ahead of installed packages, but behind the standard library."""
    if str(folder) not in sys.path:
        installed = (index for index, entry in enumerate(sys.path) if entry.endswith("-packages"))
        sys.path.insert(next(installed, len(sys.path)), str(folder))


def _from_name(name: str, folder: Path) -> ModuleType:
    _make_importable(folder)
    return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    path = path.resolve()
    _make_importable(path.parent)
    # Its own name, unless that is no identifier or means another module, as `test` and `code` do.
    name = re.sub(r"\W|^(?=\d)", "_", path.stem)
    while name in sys.stdlib_module_names or _file_of(name) not in (None, str(path)):
        name += "_"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _file_of(module_name: str) -> str | None:
    module = sys.modules.get(module_name)
    return None if module is None else getattr(module, "__file__", None) or "built in"
