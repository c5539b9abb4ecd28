"""The user's client and trainer at the controller, and the choice of how to send them."""

from __future__ import annotations

import copy
import json
import logging
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from flox.core.errors import CodeError
from flox.transfer.code.encoding import Encoder, Unsendable
from flox.transfer.code.modules.assignments import with_assignments
from flox.transfer.code.modules.dependencies import Dependencies, running_scripts
from flox.transfer.code.modules.inventory import take_inventory
from flox.transfer.code.package import MINOR_VERSION, Package
from flox.transfer.code.source.syntax import syntax_problem
from flox.transfer.code.unsendable import copy_error

_log = logging.getLogger(__name__)

_OLDEST_PYTHON = (3, 10)
_OUR_PYTHON = (sys.version_info.major, sys.version_info.minor)
#: One for all programs: in Python 3.11, `ast.parse` can fail when two threads are in it.
_packing = threading.RLock()


class Program:
    """Named objects that endpoints need, such as "client" and "trainer".

    Their state and their modules are read when a package is first asked for, so each run makes a
    new program.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = dict(objects)
        self._scripts = running_scripts()
        self._packages: dict[tuple[int, int], Package] = {}
        #: Where the run began, which is where the relative paths of local tasks start.
        self.working_folder = ""
        with suppress(OSError):  # It has been removed.
            self.working_folder = str(Path.cwd())

    def build(self, cache_dir: Path) -> dict[str, Any]:
        """Fresh objects for a task in this process. Classes and functions are not copied."""
        try:
            copies: dict[str, Any] = self._copy(self._objects)
        except Exception as error:
            raise copy_error(self._objects, self._copy, error) from error
        return copies

    @cached_property
    def portable(self) -> bool:
        """Whether every supported Python gets the same package."""
        with _packing:
            package = self._importable
            return package is not None and _module_problem(package, _OLDEST_PYTHON) is None

    @cached_property
    def lasting_digest(self) -> str:
        """A digest that is the same in the next process, unless some code has no source."""
        try:  # A pickled class differs from process to process; another Python gets its source.
            return self.package((_OUR_PYTHON[0], _OUR_PYTHON[1] + 1)).digest
        except CodeError:
            return self.package().digest

    def package(self, python: tuple[int, int] | None = None) -> Package:
        """The package for an endpoint with that version of Python, by default this one."""
        version = _OUR_PYTHON if python is None else (python[0], python[1])
        with _packing:
            if version not in self._packages:
                self._packages[version] = self._pack(version)
                _log_package(self._packages[version], version)
            return self._packages[version]

    def _pack(self, python: tuple[int, int]) -> Package:
        if python == _OUR_PYTHON:
            return self._importable or self._as_pickle()
        package = self._importable or self._as_source(python)
        if problem := _module_problem(package, python):
            raise _version_error(problem, python, "Rewrite that line")
        return package

    @cached_property
    def _importable(self) -> Package | None:
        """The package, if all the code is in modules."""
        dependencies = Dependencies(self._scripts)
        try:
            objects = Encoder(dependencies).encode_all(self._objects)
        except Unsendable:
            return None
        return _package(dependencies, objects=objects)._replace(inventory=take_inventory(objects))

    def _as_pickle(self) -> Package:
        from flox.transfer.code.pickling import pickled

        dependencies = Dependencies(self._scripts)
        try:
            return _package(dependencies, pickle=pickled(self._objects, dependencies))
        except CodeError:
            raise
        except Exception as error:
            raise copy_error(self._objects, lambda v: pickled(v, dependencies), error) from error

    def _as_source(self, python: tuple[int, int]) -> Package:
        from flox.transfer.code.source.encoding import SourceEncoder

        dependencies = Dependencies(self._scripts)
        encoder = SourceEncoder(dependencies, python)
        try:
            objects = encoder.encode_all(self._objects)
        except Unsendable as error:
            self.package()  # If it cannot be pickled either, the versions are not to blame.
            remedy = "Define it in a module beside the script or notebook"
            raise _version_error(str(error), python, error.remedy or remedy) from error
        return _package(dependencies, objects=objects, definitions=encoder.definitions)

    def _copy(self, value: Any) -> Any:
        return copy.deepcopy(value, self._modules_by_id.copy())

    @cached_property
    def _modules_by_id(self) -> dict[int, Any]:
        """A memo with which `deepcopy` keeps the modules that it would otherwise refuse."""
        return {id(module): module for module in list(sys.modules.values())}


def _package(dependencies: Dependencies, **content: Any) -> Package:
    return Package.create(
        **{"objects": None, "definitions": [], "pickle": None, **content},
        modules=with_assignments(dependencies.modules),
        distributions=dependencies.distributions,
    )


def _log_package(package: Package, python: tuple[int, int]) -> None:
    if _log.isEnabledFor(logging.INFO):
        size, modules = len(json.dumps(package)), ", ".join(package.modules) or "none"
        message = "packed the code for Python %d.%d: %s, %d bytes, your modules: %s"
        _log.info(message, *python, package.route, size, modules)


def _module_problem(package: Package, python: tuple[int, int]) -> str | None:
    for name, module in package.modules.items():
        if problem := syntax_problem(module["source"], python):
            return f"the module {name} has newer syntax ({module['path']}, {problem})"
    return None


def _version_error(problem: str, python: tuple[int, int], remedy: str) -> CodeError:
    return CodeError(
        f"code cannot go from Python {MINOR_VERSION} to an endpoint with Python "
        f"{python[0]}.{python[1]}: {problem}. {remedy}, or use the same minor version on both sides"
    )
