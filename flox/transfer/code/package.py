"""The client and trainer in the form in which they are sent, and how an endpoint builds them.

Every worker imports this, so it loads nothing of the controller's side, nor cloudpickle or `ast`.
"""

from __future__ import annotations

import base64
import copyreg
import hashlib
import json
import os
import re
import shlex
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from flox.core.errors import CodeError, ProtocolError
from flox.core.version import __version__
from flox.transfer.code.decoding import Decoder, names_in, show_in_tracebacks
from flox.transfer.code.modules.importing import ModuleSet, ShippedModule, switch_to

MINOR_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_PACKAGES_KEPT = 16

#: What to install for a module, where the names differ. Each package adds what it knows.
_distributions = {
    "cv2": "opencv-python",
    "PIL": "pillow",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
}
#: Builds for one kind of machine, which the controller may have and the endpoint may not be.
_BUILD_SUFFIX = re.compile(r"(?<=^tensorflow)-(cpu|gpu|intel|macos|aarch64|rocm)$")
_loaded: dict[str, tuple[ModuleSet | None, Callable[[], dict[str, Any]]]] = {}
_creating_process: dict[str, int] = {}
_lock = threading.RLock()


class Pickle(TypedDict):
    """Objects as a cloudpickle, which only the same minor version of Python can load."""

    python: str
    #: The pickle, in base64.
    data: str
    #: The file, number and text of each line of the pickled functions, for tracebacks.
    lines: list[Any]


class ModuleInventory(TypedDict):
    """The controller's modules, for a site that runs only its own copies to compare them with."""

    #: The digest of each module in the user's packages.
    modules: dict[str, str]
    #: Those of them that an import statement leads to.
    imported: list[str]
    #: Each other package that they import, with its version and digest if those are compared.
    others: dict[str, list[str] | None]


class Package(NamedTuple):
    """Named objects, with all the code that an endpoint lacks to build them."""

    digest: str
    #: The objects as JSON nodes, or None if they are in `pickle`.
    objects: dict[str, Any] | None
    #: The user's own modules, by name.
    modules: dict[str, ShippedModule]
    #: The source of functions and classes that cannot be imported. Nodes refer to it by index.
    definitions: list[Any]
    pickle: Pickle | None
    #: The distribution that holds each installed package that the code refers to.
    distributions: dict[str, str]
    #: Outside the digest, since it also tells of modules that the objects do not use.
    inventory: ModuleInventory | None = None

    @classmethod
    def create(cls, **content: Any) -> Package:
        """A package of this process's objects. `content` is what the digest covers."""
        package = cls(digest=_hash(content), **content)
        _creating_process[package.digest] = os.getpid()
        return package

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Package:
        try:
            return cls(**data)
        except TypeError as error:
            raise ProtocolError(f"the task's code package is malformed: {error}") from None

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as a bare tuple, so that a flox with fewer fields can report its version."""
        return copyreg._reconstructor, (Package, tuple, tuple(self))  # type: ignore[attr-defined]

    @property
    def route(self) -> str:
        """How the code is sent. Only "by name" runs nothing but what the endpoint has installed."""
        if self.pickle is not None:
            return "cloudpickle"
        return "source" if self.modules or self.definitions else "by name"

    @property
    def names(self) -> set[str]:
        """Each "module:name" that building a "by name" package imports or calls."""
        return set(names_in(list((self.objects or {}).values())))

    def build(self, cache_dir: Path) -> dict[str, Any]:
        """Fresh objects. The user's modules stay importable until another package is built."""
        with _lock:
            try:
                modules, make_objects = _loaded.get(self.digest) or self._load(cache_dir)
                if modules:
                    modules.cache_files()
                switch_to(modules)
                return make_objects()
            except CodeError:
                raise
            except ModuleNotFoundError as error:
                raise CodeError(missing_package_hint(error)) from error
            except (Exception, SystemExit) as error:
                raise CodeError(
                    f"the client and trainer cannot be built on Python {MINOR_VERSION}: "
                    f"{type(error).__name__}: {error}"
                ) from error

    def _load(self, cache_dir: Path) -> tuple[ModuleSet | None, Callable[[], dict[str, Any]]]:
        content = self.to_json()
        del content["inventory"]
        if content.pop("digest") != _hash(content):
            raise CodeError("the code package was damaged on its way: its digest does not match")
        _distributions.update(self.distributions)
        make_objects = self._decode if self.pickle is None else _unpickler(self.pickle)
        # An executor may run tasks in the controller's process, whose modules are the originals.
        in_controller = _creating_process.get(self.digest) == os.getpid()
        modules = None
        if self.modules and not in_controller:
            modules = ModuleSet.get(_hash(self.modules), self.modules, cache_dir)
        if len(_loaded) >= _PACKAGES_KEPT:
            del _loaded[next(iter(_loaded))]
        _loaded[self.digest] = modules, make_objects
        return modules, make_objects

    def _decode(self) -> dict[str, Any]:
        decoder = Decoder()
        if self.definitions:
            from flox.transfer.code.source.decoding import SourceDecoder

            decoder = SourceDecoder(self.definitions)
        # Later nodes refer to earlier ones, and the order of keys may not survive the trip.
        return {name: decoder.decode(node) for name, node in sorted((self.objects or {}).items())}


def missing_package_hint(error: ModuleNotFoundError) -> str:
    """What is missing on this machine, and the command that installs it."""
    if not error.name:
        return f"{error} (in the environment of {sys.executable})"
    top = error.name.partition(".")[0]
    if top in sys.stdlib_module_names:
        return f"Python {MINOR_VERSION} at {sys.executable} has no module {error.name!r}"
    install = f"{shlex.quote(sys.executable)} -m pip install"
    if top == "flox":  # It is not on PyPI, where the name is another library's.
        return (
            f"flox {__version__} here has no module {error.name!r}. "
            f"In a checkout of the controller's flox, run: {install} ."
        )
    related = (
        distribution
        for module, distribution in _distributions.items()
        if f"{module}.".startswith(f"{error.name}.") or error.name.startswith(f"{module}.")
    )
    distribution = _BUILD_SUFFIX.sub("", next(related, top))
    if getattr(sys.modules.get(top), "__file__", None):
        return (
            f"the installed {distribution} has no module {error.name!r}. "
            f"Run: {install} --upgrade {distribution}"
        )
    return f"the package {error.name!r} is not installed. Run: {install} {distribution}"


def _unpickler(pickled: Pickle) -> Callable[[], dict[str, Any]]:
    """A function that gives a fresh copy of the pickled objects."""
    # Bytecode of another minor version does not fail cleanly: it crashes the interpreter.
    if pickled["python"] != MINOR_VERSION:
        raise CodeError(
            f"the client and trainer were pickled by Python {pickled['python']}, which Python "
            f"{MINOR_VERSION} cannot load. Use the same minor version on both sides, or move "
            "their code into a module beside the script or notebook"
        )
    import pickle

    for filename, number, text in pickled["lines"]:
        show_in_tracebacks(filename, {number: text})
    data = base64.b64decode(pickled["data"])
    return lambda: pickle.loads(data)


def _hash(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
