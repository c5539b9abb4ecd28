"""The modules that a package needs: the user's own as source, installed ones by distribution."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Collection, Iterator
from importlib.util import decode_source
from typing import Any, Literal, TypeAlias

import numpy as np

from flox.core.errors import CodeError
from flox.transfer.code.bytecode import compile_module, imported_names
from flox.transfer.code.modules import origins
from flox.transfer.code.modules.importing import ShippedModule

ModuleKind: TypeAlias = Literal["installed", "own", "unimportable"]

#: Objects that are not found, in every version, under the name that they give for themselves.
_ALIASES = {
    id(np.bool_): "numpy:bool_",
    id(types.NoneType): "types:NoneType",
    id(types.FunctionType): "types:FunctionType",
    id(types.ModuleType): "types:ModuleType",
}


class Dependencies:
    """Collects modules as the objects of one package are gone through.

    `scripts` names the modules that must not be imported, since that would start the run again.
    """

    def __init__(self, scripts: Collection[str]) -> None:
        self.modules: dict[str, ShippedModule] = {}
        self.distributions: dict[str, str] = {}
        self._scripts = scripts
        self._kind_of = functools.cache(self._find_kind)
        self._added: set[str] = set()

    def name_of(self, value: Any, *, called: str | None = None) -> str | None:
        """The "module:name" by which an endpoint imports `value`, whose module is then added."""
        if id(value) in _ALIASES:
            return _ALIASES[id(value)]
        for module, name in _possible_names(value, called):
            if _lookup(module, name) is value and self.is_importable(module):
                self.add_module(module)
                return f"{module}:{name}"
        return None

    def is_importable(self, module: str) -> bool:
        return self._kind_of(module) != "unimportable"

    def add_imports(self, code: types.CodeType, package: str | None) -> None:
        for name in imported_names(code, package):
            self.add_module(name)

    def add_module(self, name: str) -> None:
        """Add a module, the packages around it and, if it is the user's, all that it imports."""
        if name in self._added:
            return
        self._added.add(name)
        kind = self._kind_of(name)
        if kind == "installed":
            self._add_distribution(name)
        elif kind == "own" and (origin := origins.find_origin(name)) and origin.file:
            self._add_source(name, origin)
            for parent in _parents(name):
                self.add_module(parent)
                if self._kind_of(parent) != "installed":
                    self.modules.setdefault(
                        parent, {"source": "", "path": None, "is_package": True}
                    )

    def _find_kind(self, name: str) -> ModuleKind:
        origin = origins.find_origin(name) if name and name not in self._scripts else None
        if origin is None:
            return "unimportable"
        if origins.is_installed(name, origin):
            return "installed"
        if origin.file is None:
            return "own" if origin.folders else "unimportable"
        return "own" if origin.file.suffix == ".py" and origin.file.is_file() else "unimportable"

    def _add_source(self, name: str, origin: origins.Origin) -> None:
        assert origin.file is not None
        try:
            source = decode_source(origin.file.read_bytes())
            code = compile_module(source, origin.file)
        except (OSError, SyntaxError, ValueError) as error:
            if name not in sys.modules:
                return  # Nothing has imported it here, so perhaps nothing will there.
            raise CodeError(f"the module {name} ({origin.file}) cannot be sent: {error}") from error
        is_package = bool(origin.folders)
        self.modules[name] = {"source": source, "path": str(origin.file), "is_package": is_package}
        self.add_imports(code, name if is_package else name.rpartition(".")[0])

    def _add_distribution(self, name: str) -> None:
        if name.partition(".")[0] in (*sys.stdlib_module_names, "flox"):
            return
        # The outermost package with a file: several distributions may share a namespace.
        for package in (*_parents(name), name):
            if (origin := origins.find_origin(package)) and origin.file:
                if distribution := origins.find_distribution(package, origin):
                    self.distributions[package] = distribution
                return


def running_scripts() -> frozenset[str]:
    """`__main__`, and any other module whose top-level code has led to this call."""
    names = {"__main__", "__mp_main__"}
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_locals is frame.f_globals:
            names.add(frame.f_globals.get("__name__", "__main__"))
        frame = frame.f_back
    return frozenset(names)


def _possible_names(value: Any, called: str | None) -> Iterator[tuple[str, str]]:
    if isinstance(value, types.ModuleType):
        yield value.__name__, ""
        return
    if called is None and not callable(value):
        return
    # The short name finds methods that a module exports as functions, like `random.randint`.
    names = [called] if called else [_string(value, "__qualname__"), _string(value, "__name__")]
    module = _string(value, "__module__") or type(value).__module__
    for name in filter(None, names):
        if "._" in module:  # Private modules move between versions; public names stay.
            yield from ((parent, name) for parent in _parents(module))
        yield module, name


def _string(value: Any, attribute: str) -> str | None:
    try:
        text = getattr(value, attribute)
    except Exception:  # A user's `__getattr__` may raise anything.
        return None
    return text if isinstance(text, str) else None


def _lookup(module: str, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split(".") if name else (), sys.modules[module])
    except (KeyError, AttributeError):
        return None


def _parents(name: str) -> list[str]:
    """The packages around a module, outermost first."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]
