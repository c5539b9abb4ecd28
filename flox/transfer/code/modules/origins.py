"""Where a module comes from: an installed distribution, or the user's own files."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_COMPILED = tuple(importlib.machinery.EXTENSION_SUFFIXES)


@dataclass(frozen=True)
class Origin:
    """A module's file, if it has one, and its folders, if it is a package."""

    file: Path | None = None
    folders: tuple[Path, ...] = ()


def find_origin(name: str) -> Origin | None:
    """Where `import name` leads, found without running any module."""
    if (module := sys.modules.get(name)) is not None:
        attributes = getattr(module, "__dict__", {})
        return _origin(attributes.get("__file__"), attributes.get("__path__"))
    parent_name, _, tail = name.rpartition(".")
    if not parent_name:
        spec = importlib.util.find_spec(name)
        if spec is None:
            return None
        return _origin(spec.origin if spec.has_location else None, spec.submodule_search_locations)
    parent = find_origin(parent_name)
    places = [folder / tail for folder in parent.folders] if parent else []
    for place in places:
        if (file := place / "__init__.py").is_file():
            return Origin(file, (place,))
        if (file := place.with_suffix(".py")).is_file():
            return Origin(file)
    folders = tuple(place for place in places if place.is_dir())
    return Origin(None, folders) if folders else None


def is_installed(name: str, origin: Origin) -> bool:
    """Whether an endpoint is expected to have its own copy of the module.

    An editable install counts as the user's own code, since it changes from run to run. flox does
    not, and neither does a package with compiled parts, which source cannot carry.
    """
    top = name.partition(".")[0]
    places = [origin.file] if origin.file else origin.folders
    if not places:
        return top in sys.stdlib_module_names or _has_installed_parent(name)
    flox_folder = Path(__file__).absolute().parents[3]
    standard_library = sysconfig.get_path("stdlib")
    return (
        any(map(in_install_folder, places))
        or any(place.is_relative_to(flox_folder) for place in places)
        or (top in sys.stdlib_module_names and places[0].is_relative_to(standard_library))
        or _has_compiled_parts(top)
        or find_distribution(name, origin) is not None
    )


def in_install_folder(path: Path) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(path.parts)


def find_distribution(name: str, origin: Origin) -> str | None:
    """The name under which pip installed the module's file."""
    record = record_of(name, origin)
    return record.parent.name.partition("-")[0].replace("_", "-") if record else None


def record_of(name: str, origin: Origin) -> Path | None:
    """The RECORD file in which pip lists the module's file, if there is one."""
    if origin.file is None:
        return None
    depth = name.count(".") + bool(origin.folders)
    if depth >= len(origin.file.parents):
        return None
    folder = origin.file.parents[depth]
    file = origin.file.relative_to(folder).as_posix()
    if (record := _record_holding(folder, file)) and not record.exists():  # It was upgraded.
        _record_holding.cache_clear()
    return _record_holding(folder, file)


@functools.cache
def _record_holding(folder: Path, file: str) -> Path | None:
    # Most distributions are named after their module, so those records are read first.
    guess = file.partition("/")[0].lower()
    records = folder.glob("*.dist-info/RECORD")
    for record in sorted(records, key=lambda path: not path.parent.name.lower().startswith(guess)):
        if f"\n{file},".encode() in b"\n" + record.read_bytes():
            return record
    return None


def _origin(file: str | None, folders: list[str] | None) -> Origin:
    return Origin(
        Path(file).absolute() if file else None,
        tuple(Path(folder).absolute() for folder in folders or ()),
    )


def _has_installed_parent(name: str) -> bool:
    parent = name.rpartition(".")[0]
    origin = find_origin(parent) if parent else None
    return origin is not None and is_installed(parent, origin)


def _has_compiled_parts(top: str) -> bool:
    return any(
        str(getattr(module, "__file__", "")).endswith(_COMPILED)
        for name, module in list(sys.modules.items())
        if name == top or name.startswith(f"{top}.")
    )
