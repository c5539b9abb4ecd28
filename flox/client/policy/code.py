"""Building the client and trainer from nothing but what the site has installed and listed.

The usual way copies an object's attributes, which would let a task replace a method, or a value
that the class fixes. Here each object is made anew, by calling its class with its arguments.
"""

from __future__ import annotations

import copy
import functools
import inspect
import json
import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from flox.client.client import Client
from flox.core.disclosure import confidential
from flox.core.errors import PolicyError
from flox.core.trainer import Trainer
from flox.transfer.code.decoding import Node, nodes_in
from flox.transfer.code.package import Package

_ALWAYS_ALLOWED = (
    "flox.client.client:Client",
    "flox.core.dpsgd:DPSGD",
    "flox.study.training.client:TableClient",
)
_PLAIN_CALLS: dict[str, Any] = {"builtins:range": range, "pathlib:Path": Path}
_CONTAINERS = {"list": list, "tuple": tuple, "set": set}


def allowed(name: str, allowed_code: tuple[str, ...]) -> Any:
    """The listed object that a task calls `name`. Only the site's own names are ever imported."""
    module, _, qualified = name.rpartition(":")
    for listed in (*allowed_code, *_ALWAYS_ALLOWED):
        if listed.rpartition(":")[2] == qualified:
            found = _installed(listed)
            # A package may export what one of its modules defines.
            if name == listed or f"{getattr(found, '__module__', '')}.".startswith(f"{module}."):
                return found
    raise PolicyError("allowed_code", f"{name[:200]} is not listed")


def refuse_shipped_code(package: Package, allowed_code: tuple[str, ...]) -> None:
    if package.objects is None or package.pickle is not None or package.definitions:
        raise PolicyError(
            "allow_shipped_code",
            "the task has code from a script or a notebook. This site runs only "
            f"{', '.join(allowed_code) or 'nothing'}",
        )
    for name, module in package.modules.items():
        if variable := module.get("assignments", "").partition(" ")[0]:
            raise PolicyError(
                "allow_shipped_code",
                f"the controller has changed {name:.200}.{variable:.200}, and this site runs the "
                "module as it is written. Give the value as an argument, or in the config",
            )


def build_allowed(
    package: Package, allowed_code: tuple[str, ...], generation: int
) -> dict[str, Any]:
    """Build the package's objects from listed code. They are kept while `generation` stays."""
    nodes = json.dumps(package.objects, sort_keys=True)
    return copy.deepcopy(_built(nodes, allowed_code, generation))


@functools.lru_cache(maxsize=4)  # So that a trainer finds the model that it keeps in a worker.
def _built(nodes: str, allowed_code: tuple[str, ...], generation: int) -> dict[str, Any]:
    given = json.loads(nodes)
    builder = _Builder(given, allowed_code)
    objects = {name: builder.value(node) for name, node in given.items()}
    for name, kind in (("client", Client), ("trainer", Trainer)):
        if name in objects and not isinstance(objects[name], kind):
            raise PolicyError("allowed_code", f"the {name} is not a flox.{kind.__name__}")
    return objects


def arguments_of(made: object) -> Any:
    """What an object that was built here was given, as JSON for the audit log."""
    given = {n: getattr(made, n, getattr(made, f"_{n}", None)) for n in _parameters(type(made))}
    with suppress(TypeError, ValueError):  # JSON has no such keys, or they refer to themselves.
        return json.loads(json.dumps(given, default=_named))
    return _named(given)


def _named(value: object) -> str:
    name = getattr(value, "__qualname__", None)
    return f"{value.__module__}:{name}" if name else repr(value)[:1000]


class _Builder:
    def __init__(self, nodes: Any, allowed_code: tuple[str, ...]) -> None:
        self._allowed_code = allowed_code
        self._shared = {node["id"]: node for node in nodes_in(nodes) if "id" in node}
        self._made: dict[int, Any] = {}

    def value(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node["kind"] == "ref":
            node = self._shared[node["to"]]
        if id(node) not in self._made:
            self._made[id(node)] = self._new(node)
        return self._made[id(node)]

    def _new(self, node: Node) -> Any:
        match node:
            case {"kind": "name", "name": str(name)}:
                return allowed(name, self._allowed_code)
            case {"kind": "float", "text": str(text)}:
                return float(text)
            case {"kind": "dict", "pairs": pairs}:
                return {self.value(key): self.value(item) for key, item in pairs}
            case {"kind": kind, "items": items} if kind in _CONTAINERS:
                return _CONTAINERS[kind](map(self.value, items))
            case {"kind": "call", "of": [{"name": name}, *arguments]} if name in _PLAIN_CALLS:
                return _PLAIN_CALLS[name](*map(self.value, arguments))
            case {"of": [{"name": "functools:partial"}, _], "state": {"items": [*parts, _]}}:
                function, arguments, keywords = map(self.value, parts)
                return functools.partial(function, *arguments, **keywords)
            # The second is a class that has a function of its own for making blank instances.
            case {"kind": "instance", "of": [kind]} | {
                "of": [_, {"kind": "name"} as kind],
                "state": _,
            }:
                return self._instance(self.value(kind), node.get("state", {"pairs": []}))
        named = next((n["name"] for n in nodes_in(node) if "name" in n), node["kind"])
        raise PolicyError(
            "allowed_code", f"arguments must be JSON values or listed code, not {named!s:.200}"
        )

    def _instance(self, kind: Any, state: Any) -> Any:
        if not inspect.isclass(kind) or not isinstance(state, dict) or "pairs" not in state:
            raise PolicyError("allowed_code", f"{kind!r:.200} cannot be built from arguments")
        attributes, arguments = dict(state["pairs"]), {}
        for name in _parameters(kind):
            if not (keys := [key for key in (name, f"_{name}") if key in attributes]):
                raise PolicyError(
                    "allowed_code",
                    f"{kind.__name__} cannot be built here, because it does not keep its argument "
                    f"{name} in an attribute of that name. A listed function can stand in for it",
                )
            arguments[name] = self.value(attributes[keys[0]])
        made = kind(**arguments)
        for name, sent in attributes.items():
            if not name.startswith("_") and not self._agrees(made, name, sent):
                raise PolicyError(
                    "allowed_code",
                    f"{kind.__name__}.{name[:200]} comes out otherwise when it is built here. A "
                    "class must keep its arguments as they were given, and not be changed later",
                )
        return made

    def _agrees(self, made: object, name: str, sent: Any) -> bool:
        """Whether two plain values are equal. Others pass, since the site's own is used anyway."""
        own = getattr(made, "__dict__", {})
        is_plain = all(node["kind"] in (*_CONTAINERS, "dict") for node in nodes_in(sent))
        return name in own and (not is_plain or self.value(sent) == own[name])


def _parameters(kind: type) -> Iterator[str]:
    """The parameters of `__init__`, and of its bases' for as long as it passes keywords on."""
    for base in kind.__mro__[:-1]:
        if initializer := vars(base).get("__init__"):
            _, *parameters = inspect.signature(initializer).parameters.values()
            yield from (
                p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            )
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                return


def _installed(listed: str) -> Any:
    try:
        return pkgutil.resolve_name(listed)
    except (ImportError, AttributeError, ValueError) as error:
        cause = confidential(f": {error}")  # It may name a file.
        raise PolicyError("allowed_code", f"{listed} is listed, but not installed{cause}") from None
