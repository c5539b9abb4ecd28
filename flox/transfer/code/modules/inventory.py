"""Listing the modules of the user's packages, for a site to compare its own copies with."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from flox.transfer.code.bytecode import compile_module, imported_names
from flox.transfer.code.decoding import names_in, strings_in
from flox.transfer.code.modules import libraries
from flox.transfer.code.modules.origins import Origin, find_origin, in_install_folder
from flox.transfer.code.package import ModuleInventory

#: An argument such as "ward.models:make_model".
_NAME_AS_TEXT = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*")
_COMPUTED_IMPORT = re.compile(r"\b(import_module|__import__)\((?![\"'][\w.]+[\"'][,)])")


def take_inventory(objects: Mapping[str, Any]) -> ModuleInventory:
    """The inventory of each package that `objects` name or import, apart from libraries."""
    named = [name.rpartition(":")[0] for name in names_in(list(objects.values()))]
    texts = strings_in(list(objects.values()))
    named += [match[1] for match in map(_NAME_AS_TEXT.fullmatch, texts) if match]
    builder = _InventoryBuilder()
    for module in named:
        builder.add_package(module.partition(".")[0], is_named=True)
    builder.follow(named)
    return builder.inventory


class _InventoryBuilder:
    """Fills an inventory by following the imports of the user's packages."""

    def __init__(self) -> None:
        self.inventory = ModuleInventory(modules={}, imported=[], others={})
        self._packages: dict[str, Origin] = {}
        self._records: set[Path | None] = set()
        self._seen: set[str] = set()

    def add_package(self, top: str, *, is_named: bool = False) -> None:
        if libraries.is_framework(top) or top in self._packages or top in self.inventory["others"]:
            return
        if (origin := _origin(top)) is None:
            self.inventory["others"][top] = None
            return
        record = libraries.record_for(top, origin)
        is_users = is_named or (record and record in self._records)
        if not is_users and libraries.is_library(top, origin):
            self.inventory["others"][top] = libraries.release_of(top, origin)
            return
        self._packages[top] = origin
        self._records.add(record)
        for name, found in libraries.modules_in(top, origin):
            self._add_module(name, found)

    def follow(self, names: list[str], *, is_imported: bool = True) -> None:
        """Add these modules, the packages around them, and what they import at any time."""
        waiting, computed = list(names), set()
        while waiting:
            if not (name := waiting.pop()) or name in self._seen:
                continue
            self._seen.add(name)
            top, parent = name.partition(".")[0], name.rpartition(".")[0]
            self.add_package(top)
            waiting.append(parent)
            origin = _origin(name) if top in self._packages else None
            if origin and self._add_module(name, origin):
                if is_imported:
                    self.inventory["imported"].append(name)
                package = name if origin.folders else parent
                imports, computes_names = _imports(origin, package, self.inventory["modules"][name])
                waiting += imports
                if computes_names:
                    computed.add(top)
        for top in sorted(computed):
            self.follow(self._reachable_modules(top), is_imported=False)

    def _add_module(self, name: str, origin: Origin) -> bool:
        is_source = origin.file and origin.file.suffix == ".py"
        if is_source and (digest := libraries.file_digest(origin.file)):
            self.inventory["modules"][name] = digest
        return name in self.inventory["modules"]

    def _reachable_modules(self, top: str) -> list[str]:
        """What a computed name may mean: a module of this package, or one that came with it."""
        origin = self._packages[top]
        names = [name for name, _ in libraries.modules_in(top, origin)]
        place = origin.folders[0] if origin.folders else origin.file
        if record := libraries.record_for(top, origin):
            files = record.read_text(errors="replace")
            return names + re.findall(r"^(\w+)(?:/__init__)?\.py,", files, re.M)
        if place and not in_install_folder(place):
            return names + [name for name, _ in libraries.modules_under(place.parent)]
        return names


@functools.lru_cache(maxsize=4096)
def _imports(origin: Origin, package: str, digest: str) -> tuple[list[str], bool]:
    """The modules that a file imports by name, and whether it also computes such names."""
    assert origin.file is not None
    with suppress(OSError, SyntaxError, ValueError):
        source = decode_source(origin.file.read_bytes())
        code = compile_module(source, origin.file)
        return list(imported_names(code, package)), bool(_COMPUTED_IMPORT.search(source))
    return [], False


def _origin(name: str) -> Origin | None:
    with suppress(ImportError, ValueError, OSError):
        return find_origin(name)
    return None
