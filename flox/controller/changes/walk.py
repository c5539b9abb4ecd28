"""Everything that a setting leads to: its attributes, its code, and all that this code reads.

No value is passed over for its type. One that cannot be taken apart is listed as `unreadable`.
"""

from __future__ import annotations

import hashlib
import os
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import chain, islice
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from flox.controller.changes.code import code_digest, installed_release, is_library, source_digest
from flox.controller.changes.contents import (
    LOCKS,
    array_digest,
    attributes,
    contents_of,
    holds_plainly,
    is_address,
    is_written,
)
from flox.controller.changes.nodes import MOST_CHILDREN, Node, branch, leaf
from flox.transfer.code.assignments import with_assignments
from flox.transfer.code.bytecode import closure_values, global_reads, imported_names, nested_code
from flox.transfer.code.dependencies import Dependencies, running_scripts
from flox.transfer.code.importing import text_to_run

#: The key of the setting's own node, beside those of the definitions and variables.
ITSELF = "itself"

_PLAIN = frozenset({type(None), bool, int, float, complex, str, type(...), type(NotImplemented)})
_MOST_VALUES = 1_000_000
_MOST_DEPTH = 100
_MOST_PLAIN_VALUES = 20_000_000
_MOST_PLAIN_DEPTH = 6
_MADE_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_CONTAINERS = ("argparse", "builtins", "collections", "functools", "types")
_ADDRESS = leaf("an", "address")
_LOCK = leaf("lock")._replace(is_live=True)
_FINDS_BY_NAME = ("globals", "eval", "exec", "__import__")


class Walk:
    """`tree` has a node for the value, and one for each class, variable and module by its name."""

    def __init__(self, value: object, name: str) -> None:
        self.unreadable: dict[str, None] = {}
        #: The version of each installed distribution that the code refers to.
        self.libraries: dict[str, str] = {}
        #: The texts that could be paths, and the folders of the user's code.
        self.texts: set[str] = set()
        self.folders: set[str] = set()
        #: The names and texts in the user's code, among which are the config keys that it reads.
        self.words: set[str] = set()
        self._dependencies = Dependencies(running_scripts())
        self._is_library = cache(is_library)
        self._done: dict[int, tuple[object, Node]] = {}
        self._under_way: dict[int, int] = {}
        self._queued: dict[object, object] = {}
        self._queue: deque[tuple[str, Callable[[], Node]]] = deque()

        # Two things may share a name, as a class does with the one that a rerun cell replaced.
        found: dict[str, dict[str, Node]] = defaultdict(dict)
        self._queue.append((ITSELF, partial(self._node, value)))
        while self._queue:
            key, read = self._queue.popleft()
            self._reading = name if key == ITSELF else f"the {key}"
            node = self._tolerantly(read, "value")
            found[key].setdefault(node.digest, node)
        parts = {key: _merged(list(nodes.values())) for key, nodes in found.items()}
        self.tree = branch(dict(sorted((parts | self._modules()).items())))
        self._done.clear()

    def _node(self, value: Any) -> Node:
        if type(value) in _PLAIN:
            self._note_texts([value])
            return _ADDRESS if is_address(value) else leaf(value)
        if id(value) in self._done:
            return self._done[id(value)][1]
        if id(value) in self._under_way:
            return leaf("cycle", len(self._under_way) - self._under_way[id(value)])
        if len(self._under_way) >= _MOST_DEPTH or len(self._done) >= _MOST_VALUES:
            return self._give_up("is too large to go through")
        self._under_way[id(value)] = len(self._under_way)
        node = self._tolerantly(partial(self._take_apart, value), type(value).__name__)
        del self._under_way[id(value)]
        self._done[id(value)] = value, node  # Keeping it keeps its id from being used again.
        return node

    def _tolerantly(self, read: Callable[[], Node], kind: str) -> Node:
        try:
            return read()
        except Exception:  # The user's `__reduce__` or `__getattr__` may raise anything.
            return self._give_up(f"holds an unreadable {kind}")

    def _give_up(self, why: str) -> Node:
        self.unreadable[f"{self._reading}, which {why}"] = None
        return leaf(why)

    def _take_apart(self, value: Any) -> Node:
        kind = type(value)
        if kind in (bytes, bytearray, memoryview):
            return leaf(hashlib.sha256(value).hexdigest())
        if kind in (list, tuple):
            return self._sequence(value)
        if kind is dict:
            return self._dict(value)
        if issubclass(kind, set | frozenset):
            return leaf(self._node(kind).digest, sorted(self._node(item).digest for item in value))
        if kind in (np.ndarray, np.memmap):
            if value.dtype.hasobject:
                return self._node((value.shape, value.ravel().tolist()))
            return leaf(array_digest(value))
        if issubclass(kind, ModuleType):
            return self._module(value)
        if issubclass(kind, PurePath):
            return self._node(("path", str(value)))
        if kind is CodeType:
            return Node(code_digest(value), is_code=True)
        if callable(value) and (name := self._name_in_library(value)):
            return leaf(name)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            self._later(id(value), f"class {value.__name__}", self._class, value)
            return leaf("class", value.__qualname__)
        return self._object(value)

    def _object(self, value: Any) -> Node:
        kind, known = type(value), len(self.unreadable)
        if issubclass(kind, LOCKS):
            return _LOCK
        try:
            node = self._named(contents_of(value))
        except Exception:  # What it shows of itself still counts.
            self._give_up(f"holds an unreadable {kind.__name__}")
            node = self._named({"type": kind, **attributes(getattr(value, "__dict__", {}))})
            node = node._replace(is_live=True)
        library = str(kind.__module__).partition(".")[0]
        if not node.is_live or library in _CONTAINERS:
            return node
        if library == "flox" or not self._is_library(kind.__module__):
            return node._replace(is_live=False)
        # A writer of logs or a client of a service: its state holds times, addresses and ids.
        while len(self.unreadable) > known:
            self.unreadable.popitem()
        return self._give_up(f"holds an unreadable {kind.__name__}")._replace(is_live=True)

    def _named(self, parts: dict[str, Any]) -> Node:
        return branch({name: self._node(part) for name, part in parts.items()})

    def _dict(self, entries: dict[Any, Any]) -> Node:
        nodes = {"type": leaf("dict")}
        for key, value in entries.items():
            name = f"[{self._node(key).digest[:12]}]"  # Unequal objects may have the same contents.
            nodes[f"{name}{len(nodes)}" if name in nodes else name] = self._node(value)
        return branch(nodes, has_named_keys=bool(entries) and all(type(k) is str for k in entries))

    def _sequence(self, items: list[Any] | tuple[Any, ...]) -> Node:
        if _PLAIN.issuperset(map(type, items)) and not any(map(is_address, items[:100])):
            self._note_texts(items[:100])
            return leaf(items)
        if len(items) > MOST_CHILDREN and _is_plain_throughout(items):  # Ten times as quick.
            self._node(items[:100])  # For the files that they name.
            return leaf(items)
        nodes = {f"[{index}]": self._node(item) for index, item in enumerate(items)}
        return branch({"type": leaf(type(items).__name__), **nodes}, has_named_keys=False)

    def _name_in_library(self, value: Any) -> str | None:
        if type(value) is BuiltinMethodType and vars(random).get(value.__name__) == value:
            return f"random:{value.__name__}"  # It claims no module, and its state is never sent.
        if isinstance(value, type) and not value.__flags__ & _MADE_AT_RUN_TIME:
            return self._dependencies.name_of(value) or value.__qualname__
        name = self._dependencies.name_of(value)
        if name is None or not self._is_library(name.partition(":")[0]):
            return None
        return name

    def _module(self, module: ModuleType) -> Node:
        if self._dependencies.name_of(module):
            return leaf("module", module.__name__)  # The user's own count by their source.
        shown = {name: part for name, part in vars(module).items() if not name.startswith("__")}
        return self._named(attributes(shown))

    def _class(self, cls: type) -> Node:
        members = {name: part for name, part in vars(cls).items() if is_written(name, part)}
        return self._named({"bases": cls.__bases__, "type": type(cls), **attributes(members)})

    def _function(self, function: FunctionType) -> Node:
        namespace, closure = function.__globals__, closure_values(function)
        parts = {"defaults": (function.__defaults__, function.__kwdefaults__)}
        own = {name: part for name, part in vars(function).items() if not name.startswith("__")}
        if not self._is_library(str(namespace.get("__name__"))):
            self._follow(function.__code__, namespace)
            return self._named({"code": function.__code__, **parts, **attributes(closure | own)})
        if "__wrapped__" in vars(function):  # A decorator's objects hold the state of its calls.
            closure = {name: part for name, part in closure.items() if type(part) in _PLAIN}
            closure["__wrapped__"] = vars(function)["__wrapped__"]
        return self._named({"code": function.__code__, **parts, **attributes(closure)})

    def _follow(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Queue all that the user's code reads from outside itself."""
        if isinstance(file := namespace.get("__file__"), str):
            self.folders.add(str(PurePath(file).parent))
        self._dependencies.add_module(str(namespace.get("__name__")))
        self._dependencies.add_imports(code, namespace.get("__package__"))
        for block in nested_code(code):
            texts = [constant for constant in block.co_consts if type(constant) is str]
            self._note_texts(texts)
            self.words.update(texts, block.co_names, block.co_varnames)
            if {"environ", "getenv"}.intersection(block.co_names):
                for name in set(texts).intersection(os.environ):
                    self._later(name, f"environment variable {name}", leaf, os.environ[name])
            if "import_module" in block.co_names and not any(imported_names(block, None)):
                self._give_up("imports a module by a computed name")
            for first, *rest in global_reads(block):
                if first in namespace:
                    self._variable(namespace, first, rest)
                elif first in _FINDS_BY_NAME:
                    self._give_up(f"calls {first}()")

    def _variable(self, namespace: dict[str, Any], name: str, path: list[str]) -> None:
        """Where code reads just `args.rate`, the rest of `args` does not count."""
        value = namespace[name]
        for attribute in path:
            is_library = isinstance(value, ModuleType) and self._is_library(value.__name__)
            if (is_library and value is not sys) or not holds_plainly(value, attribute):
                break
            if value is sys and attribute != "argv":
                break
            if isinstance(value, ModuleType):
                self._dependencies.name_of(value)
            value, name = vars(value)[attribute], f"{name}.{attribute}"
        if value is os.environ or name.startswith("__"):
            return
        kinds = {FunctionType: "function", ModuleType: "import"}
        kind = "name" if issubclass(type(value), type) else kinds.get(type(value), "variable")
        self._later((id(namespace), name), f"{kind} {name}", self._node, value)

    def _later(self, identity: object, key: str, read: Callable[[Any], Node], value: Any) -> None:
        if identity not in self._queued:
            self._queued[identity] = value
            self._queue.append((key, partial(read, value)))

    def _modules(self) -> dict[str, Node]:
        """The user's modules as endpoints get them: their files, and what was assigned since."""
        digests = {
            f"module {name}": source_digest(text_to_run(module))
            for name, module in with_assignments(self._dependencies.modules).items()
        }
        for name in set(self._dependencies.distributions.values()):
            self.libraries[name], digest = installed_release(name)
            digests |= {f"package {name}": digest} if digest else {}
        return {key: Node(digest, is_code=True) for key, digest in digests.items()}

    def _note_texts(self, values: Iterable[object]) -> None:
        self.texts.update(v for v in values if type(v) is str and could_be_a_path(v))


def could_be_a_path(text: str) -> bool:
    return len(text) < 1024 and ("." in text[-12:] or os.sep in text)


def _is_plain_throughout(items: Iterable[Any]) -> bool:
    """Whether `repr` tells all of it, as of rows that are tuples or dicts of texts and numbers."""
    level, room = list(items), _MOST_PLAIN_VALUES
    for _ in range(_MOST_PLAIN_DEPTH):
        kinds = set(map(type, level)) - _PLAIN
        if (room := room - len(level)) < 0 or not kinds <= {list, tuple, dict}:
            return False
        if not kinds:
            return True
        inner = ((*v, *v.values()) if type(v) is dict else v for v in level if type(v) in kinds)
        level = list(islice(chain.from_iterable(inner), room + 1))
    return False


def _merged(nodes: list[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else branch({str(i): node for i, node in enumerate(nodes)})
