"""Making the user's modules importable at an endpoint, one package's set at a time."""

from __future__ import annotations

import os
import re
import sys
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, ClassVar, TypedDict

from flox.core.errors import CodeError
from flox.core.files.atomic import write_atomically
from flox.transfer.leftovers import DAY, remove_stale_folders

#: Seconds for which the cache keeps a set of modules that no task has used.
UNUSED_AGE = 7 * DAY


class _ModuleFile(TypedDict):
    source: str
    #: Where the controller read it. None for a package that has no `__init__.py`.
    path: str | None
    is_package: bool


class ShippedModule(_ModuleFile, total=False):
    """One of the user's modules, as a package carries it."""

    #: Statements that run after the file, and give its variables the controller's values.
    assignments: str


class ModuleSet:
    """An import hook for one set of modules, which keeps what it loaded while it is inactive.

    Any change to any module makes another set, so a module never outlives one that it imported.
    """

    _known: ClassVar[weakref.WeakValueDictionary[str, ModuleSet]] = weakref.WeakValueDictionary()

    @classmethod
    def get(cls, digest: str, modules: Mapping[str, ShippedModule], cache_dir: Path) -> ModuleSet:
        found = cls._known.get(digest) or cls(modules, cache_dir / "code" / digest[:32])
        cls._known[digest] = found
        return found

    def __init__(self, modules: Mapping[str, ShippedModule], tree: Path) -> None:
        self._modules = modules
        self._files: dict[str, Path] = {}
        # Where child processes, and imports by a computed name, look for the modules.
        self._folders: list[str] = []
        self._roots = {name for name in modules if name.rpartition(".")[0] not in modules}
        self._inactive: dict[str, ModuleType] = {}
        self._shadowed: dict[str, ModuleType] = {}
        self._added_folders: list[str] = []
        self._loaded_before: set[str] = set()
        self._tree = tree.absolute()
        #: The files that the cache must hold, with their text. Empty if the originals are here.
        self._copies: dict[Path, str] = {}
        self._place_files()

    def cache_files(self) -> None:
        """Mark the copies as used, and write those that are missing: any worker may prune."""
        if not self._copies:
            return
        try:
            for file, source in self._copies.items():
                if not _has_source(file, source):
                    file.parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(file, [source.encode()])
        except OSError as error:
            raise CodeError(
                f"cannot keep your modules in {self._tree.parent}: {error.strerror}. "
                "Set the endpoint's state_dir to a folder with room"
            ) from error
        with suppress(OSError):
            os.utime(self._tree)
        remove_stale_folders(self._tree.parent, seconds=UNUSED_AGE)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        if name not in self._files:
            return ModuleSpec(name, None, is_package=True)
        module, file = self._modules[name], self._files[name]
        return spec_from_file_location(
            name,
            file,
            loader=TextLoader(name, str(file), text_to_run(module)),
            submodule_search_locations=[str(file.parent)] if module["is_package"] else None,
        )

    def activate(self) -> None:
        self._shadowed = take_modules(self._roots)
        self._loaded_before = set(sys.modules)
        sys.modules.update(self._inactive)
        self._added_folders = [folder for folder in self._folders if folder not in sys.path]
        sys.path.extend(self._added_folders)
        sys.meta_path.insert(0, self)

    def deactivate(self) -> None:
        sys.meta_path.remove(self)
        sys.path[:] = [folder for folder in sys.path if folder not in self._added_folders]
        self._roots.update(filter(self._is_beside, set(sys.modules) - self._loaded_before))
        self._inactive = take_modules(self._roots)
        sys.modules.update(self._shadowed)

    def _is_beside(self, name: str) -> bool:
        """Whether a module that was not shipped came from one of the set's folders."""
        file = getattr(sys.modules[name], "__file__", None) if "." not in name else None
        return file in {
            str(Path(folder, relative))
            for folder in self._folders
            for relative in (f"{name}.py", f"{name}/__init__.py")
        }

    def _place_files(self) -> None:
        """Use each original that is here and unchanged, so that data beside it is found."""
        tree, copies = self._tree, {}
        for name, module in self._modules.items():
            if module["path"] is None:
                continue
            relative = _relative_path(name, module["is_package"])
            copies[tree / relative] = module["source"]
            original = Path(module["path"])
            file = original if _has_source(original, module["source"]) else tree / relative
            self._files[name] = file
            if file.parts[-len(relative.parts) :] == relative.parts:
                self._folders.append(str(file.parents[len(relative.parts) - 1]))
        if str(tree) in self._folders:
            self._folders.insert(0, str(tree))
            self._copies = copies
        self._folders = list(dict.fromkeys(self._folders))


def text_to_run(module: ShippedModule) -> str:
    assignments = module.get("assignments")
    return f"{module['source']}\n{assignments}" if assignments else module["source"]


class TextLoader(SourceFileLoader):
    """A loader that runs given source. Cached bytecode misses an edit within the same second."""

    def __init__(self, name: str, path: str, source: str) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


_active: ModuleSet | None = None
#: The modules of each task that is running in this process. They are all equal.
_in_use: list[Mapping[str, ShippedModule]] = []
_use_ended = threading.Condition()


def switch_to(modules: ModuleSet | None) -> None:
    """Make `modules` the only shipped modules that `import` finds."""
    global _active
    if modules is not _active:
        if _active is not None:
            _active.deactivate()
        _active = modules
        if modules is not None:
            modules.activate()


@contextmanager
def using_modules(modules: Mapping[str, ShippedModule]) -> Iterator[None]:
    """Wait until no task in another thread uses other modules, and keep such tasks waiting."""
    with _use_ended:
        _use_ended.wait_for(lambda: not _in_use or _in_use[0] == modules)
        _in_use.append(modules)
    try:
        yield
    finally:
        with _use_ended:
            _in_use.pop()
            _use_ended.notify_all()


def take_modules(roots: Collection[str]) -> dict[str, ModuleType]:
    """Remove these packages, and all within them, from `sys.modules`."""
    prefixes = tuple(f"{root}." for root in roots)
    names = [name for name in list(sys.modules) if f"{name}.".startswith(prefixes)]
    return {name: sys.modules.pop(name) for name in names}


def _relative_path(name: str, is_package: bool) -> Path:
    # Only letters, digits, "_" and "-" are left, so no name leads out of the folder.
    parts = [re.sub(r"[^\w-]", "_", part) or "_" for part in name.split(".")]
    return Path(*parts, "__init__.py") if is_package else Path(*parts).with_suffix(".py")


def _has_source(file: Path, source: str) -> bool:
    with suppress(OSError, SyntaxError, ValueError):
        return file.is_file() and decode_source(file.read_bytes()) == source
    return False
