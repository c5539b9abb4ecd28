"""Loading the site's copies of the user's modules, each only if it is the same as the controller's.

A module runs from the very text that was compared, and is loaded anew once its file has changed.
Between tasks, `import` does not find these modules, so none is ever used unchecked.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from flox.core.errors import PolicyError
from flox.transfer.code.modules.importing import TextLoader, switch_to, take_modules
from flox.transfer.code.modules.libraries import (
    file_digest,
    is_framework,
    is_library,
    release_of,
    source_digest,
)
from flox.transfer.code.modules.origins import Origin, find_origin
from flox.transfer.code.package import ModuleInventory, Package

_IMPORT_MACHINERY = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "pkgutil"}


class _Loaded(NamedTuple):
    file: Path | None
    digest: str | None
    #: The controller's digest. None for a module that only the site has.
    expected: str | None


class SiteModules:
    """An import hook for one task. The modules that it has loaded are kept for the next."""

    _turn: ClassVar = threading.RLock()
    _loaded: ClassVar[dict[str, _Loaded]] = {}
    _resting: ClassVar[dict[str, ModuleType]] = {}
    #: Counts the times that the modules were dropped. Objects made from them are as old.
    generation: ClassVar = 0

    def __init__(self, package: Package, allowed_code: tuple[str, ...]) -> None:
        inventory = package.inventory or ModuleInventory(modules={}, imported=[], others={})
        sent = {
            name: source_digest(module["source"])
            for name, module in package.modules.items()
            if module["path"] is not None
        }
        self._expected = {
            name: digest
            for name, digest in (inventory["modules"] | sent).items()
            if not is_framework(_top(name))
        }
        self._imported = sorted(self._expected.keys() & {*inventory["imported"], *sent})
        self._others = inventory["others"]
        self._compared = set(map(_top, self._expected))
        listed = {_top(name.partition(":")[0]) for name in allowed_code}
        self._tops = self._compared | {top for top in listed if not is_framework(top)}
        self.refusal: PolicyError | None = None
        #: The digest of each module of the user's that was loaded when the task ended.
        self.digests: dict[str, str | None] = {}

    @contextmanager
    def importable(self) -> Iterator[None]:
        with self._turn:
            switch_to(None)  # What tasks shipped while the policy allowed it.
            displaced = take_modules(self._tops | set(map(_top, self._loaded)))
            try:
                self._compare_ahead()
                self._drop_if_changed()
                with self._hooked():
                    yield
            finally:
                sys.modules.update(displaced)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top = _top(name)
        importer = None if top in self._tops or is_framework(top) else self._importer()
        if top not in self._tops and (importer is None or name != top):
            return None
        specs = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
        if (spec := next(filter(None, specs), None)) is None:
            return None
        if importer is not None:
            folders = tuple(map(Path, spec.submodule_search_locations or ()))
            if is_library(top, Origin(Path(spec.origin) if spec.origin else None, folders)):
                return None
            if importer.expected is not None and top not in self._others:
                raise self._refuse(
                    f"the module {name} cannot be compared, since the controller did not see that "
                    "it is imported. Import it once by its plain name"
                )
            self._tops.add(top)
        return self._checked(name, spec)

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        self._tops.update(map(_top, self._loaded))
        sys.modules.update(self._resting)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            with suppress(ValueError):
                sys.meta_path.remove(self)
            SiteModules._resting = take_modules(self._tops)
            self.digests = {name: kept.digest for name, kept in sorted(self._loaded.items())}

    def _compare_ahead(self) -> None:
        """Compare modules before any import, which a check or a child process might not show."""
        for name in self._imported:
            if (digest := file_digest(_file_of(name))) and digest != self._expected[name]:
                raise self._differs(name)
        for top, theirs in self._others.items():
            origin = find_origin(top) if theirs and top.isidentifier() else None
            ours = release_of(top, origin) if origin else None
            if theirs and ours and ours[0] == theirs[0] and ours != theirs:
                raise self._differs(top)

    def _drop_if_changed(self) -> None:
        files = {name: _file_of(name) for name in self._loaded}
        if any(
            self._loaded[name] != (file, file_digest(file), self._expected.get(name))
            for name, file in files.items()
        ):
            self._loaded.clear()
            self._resting.clear()
            SiteModules.generation += 1
            importlib.invalidate_caches()

    def _checked(self, name: str, spec: ModuleSpec) -> ModuleSpec:
        expected = self._expected.get(name)
        if spec.origin is None or (isinstance(spec.loader, ExtensionFileLoader) and not expected):
            return spec  # A folder without `__init__.py`, or a part that is built for each machine.
        source = getattr(spec.loader, "get_source", lambda _: None)(name)
        if source is None:
            raise self._refuse(f"the module {name} cannot be compared: the site lacks its source")
        if expected is None and _top(name) in self._compared:
            raise self._refuse(f"the site's module {name} is missing from the controller's package")
        if expected not in (None, digest := source_digest(source)):
            raise self._differs(name)
        self._loaded[name] = _Loaded(Path(spec.origin).absolute(), digest, expected)
        spec.loader = TextLoader(name, spec.origin, source)
        return spec

    def _importer(self) -> _Loaded | None:
        """The module whose import this is, if it is the user's."""
        frame = sys._getframe(2)
        while frame.f_back and _top(frame.f_globals.get("__name__", "")) in _IMPORT_MACHINERY:
            frame = frame.f_back
        return self._loaded.get(frame.f_globals.get("__name__", ""))

    def _differs(self, name: str) -> PolicyError:
        return self._refuse(f"the controller's module {name[:200]} differs from the site's")

    def _refuse(self, cause: str) -> PolicyError:
        self.refusal = PolicyError("allow_shipped_code", cause)
        return self.refusal


def _file_of(name: str) -> Path | None:
    with suppress(ImportError, ValueError):
        if all(part.isidentifier() for part in name.split(".")) and (origin := find_origin(name)):
            return origin.file
    return None


def _top(name: str) -> str:
    return name.partition(".")[0]
