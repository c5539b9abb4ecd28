"""The controller's account of a study's modules, with which a site compares its own copies."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from flox.transfer.code.bytecode import imported_names
from flox.transfer.code.decoding import names_in
from flox.transfer.code.libraries import (
    file_digest,
    is_framework,
    is_library,
    modules_in,
    modules_under,
    record_for,
    release_of,
)
from flox.transfer.code.origins import Origin, find_origin, in_install_folder
from flox.transfer.code.package import Study

_NAME_AS_TEXT = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*")
_COMPUTED_IMPORT = re.compile(r"\b(import_module|__import__)\((?![\"'][\w.]+[\"'][,)])")


def describe_study(objects: Mapping[str, Any]) -> Study:
    """The study is each package that `objects` name, and each that it imports but libraries."""
    named = [name.rpartition(":")[0] for name in names_in(list(objects.values()))]
    named += _named_as_text(list(objects.values()))
    survey = _Survey()
    for module in named:
        survey.add_package(module.partition(".")[0], is_named=True)
    survey.follow(named)
    return survey.study


class _Survey:
    def __init__(self) -> None:
        self.study = Study(modules={}, imported=[], others={})
        self._packages: dict[str, Origin] = {}
        self._records: set[Path | None] = set()
        self._seen: set[str] = set()

    def add_package(self, top: str, *, is_named: bool = False) -> None:
        if is_framework(top) or top in self._packages or top in self.study["others"]:
            return
        if (origin := _origin(top)) is None:
            self.study["others"][top] = None
            return
        record = record_for(top, origin)
        if not (is_named or (record and record in self._records)) and is_library(top, origin):
            self.study["others"][top] = release_of(top, origin)
            return
        self._packages[top] = origin
        self._records.add(record)
        for name, found in modules_in(top, origin):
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
                    self.study["imported"].append(name)
                package, digest = name if origin.folders else parent, self.study["modules"][name]
                imports, computes_names = _imports(origin, package, digest)
                waiting += imports
                if computes_names:
                    computed.add(top)
        for top in sorted(computed):
            self.follow(self._within_reach(top), is_imported=False)

    def _add_module(self, name: str, origin: Origin) -> bool:
        if origin.file and origin.file.suffix == ".py" and (digest := file_digest(origin.file)):
            self.study["modules"][name] = digest
        return name in self.study["modules"]

    def _within_reach(self, top: str) -> list[str]:
        """What a computed name may mean: a module of this package, or one that came with it."""
        origin = self._packages[top]
        names = [name for name, _ in modules_in(top, origin)]
        place = origin.folders[0] if origin.folders else origin.file
        if record := record_for(top, origin):
            files = record.read_text(errors="replace")
            return names + re.findall(r"^(\w+)(?:/__init__)?\.py,", files, re.M)
        if place and not in_install_folder(place):
            return names + [name for name, _ in modules_under(place.parent)]
        return names


@functools.lru_cache(maxsize=4096)
def _imports(origin: Origin, package: str, digest: str) -> tuple[list[str], bool]:
    """The modules that a file imports by name, and whether it also computes such names."""
    assert origin.file is not None
    with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source = decode_source(origin.file.read_bytes())
        code = compile(source, origin.file, "exec", dont_inherit=True)
        return list(imported_names(code, package)), bool(_COMPUTED_IMPORT.search(source))
    return [], False


def _origin(name: str) -> Origin | None:
    with suppress(ImportError, ValueError, OSError):
        return find_origin(name)
    return None


def _named_as_text(nodes: Any) -> list[str]:
    """The modules in arguments such as "ward.models:make_model"."""
    if isinstance(nodes, str):
        return [match[1]] if (match := _NAME_AS_TEXT.fullmatch(nodes)) else []
    children = nodes.values() if isinstance(nodes, dict) else nodes
    if not isinstance(nodes, dict | list):
        return []
    return [module for child in children for module in _named_as_text(child)]
