"""Package exports that are imported on first use."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(
    package: str, exports: Mapping[str, list[str]], extras: Mapping[str, str] = {}
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """A package's `__getattr__`, `__dir__` and `__all__`.

    `exports` lists the names by the module that they come from, and `extras` gives the extra that
    a name needs. Type checkers see none of this, so a package also imports each `name as name`.
    """
    homes = {name: module for module, names in exports.items() for name in names}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        is_submodule = homes[name] == package
        try:
            module = importlib.import_module(f"{package}.{name}" if is_submodule else homes[name])
        except ModuleNotFoundError as error:
            if name in extras and not (error.name or "").startswith("flox."):
                from flox.core.errors import MissingExtraError

                raise MissingExtraError(name, extras[name], error) from error
            raise
        value = module if is_submodule else getattr(module, name)
        setattr(sys.modules[package], name, value)
        return value

    return load, lambda: sorted(homes), sorted(homes)
