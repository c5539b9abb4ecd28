"""Decoding objects from the JSON nodes that `encoding` writes.

None, booleans, integers, strings and finite floats stand for themselves. Any other value is a dict
with a "kind". A node with an "id" is an object that a later "ref" node uses again.
"""

from __future__ import annotations

import base64
import linecache
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

Node: TypeAlias = dict[str, Any]
T = TypeVar("T")


class Decoder:
    """Decodes the nodes of one package, in the order in which they were encoded."""

    def __init__(self) -> None:
        self._shared: dict[int, Any] = {}

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        match node["kind"]:
            case "ref":
                # An object that its own arguments lead back to was made while they were decoded.
                self.decode(node.get("after"))
                return self._shared[node["to"]]
            case "name":
                return resolve(node["name"])
            case "float":
                return float(node["text"])
            case "bytes":
                return base64.b64decode(node["base64"])
            case "tuple":
                return tuple(map(self.decode, node["items"]))
            case "list":
                return self._fill([], node)
            case "dict":
                return self._fill({}, node)
            case "set":
                items = self._keep(node, set[Any]())
                items.update(map(self.decode, node["items"]))
                return items
            case "instance":
                cls, *arguments = map(self.decode, node["of"])
                return self._fill(cls.__new__(cls, *arguments), node)
            case "call":
                function, *arguments = map(self.decode, node["of"])
                return self._fill(function(*arguments), node)
        raise ValueError(f"{node['kind']!r} is not a kind of node")

    def _keep(self, node: Node, value: T) -> T:
        if "id" in node:
            self._shared[node["id"]] = value
        return value

    def _pairs(self, pairs: list[list[Any]]) -> Iterator[tuple[Any, Any]]:
        return ((self.decode(key), self.decode(value)) for key, value in pairs)

    def _fill(self, value: Any, node: Node) -> Any:
        """Give a new object its contents, which may refer to it."""
        self._keep(node, value)
        for item in node.get("items", ()):
            value.append(self.decode(item))
        for key, item in self._pairs(node.get("pairs", ())):
            value[key] = item
        if "state" in node:
            _set_state(value, self.decode(node["state"]))
        return value


def resolve(name: str) -> Any:
    """The object called "module:qualified.name", or the module called "module:"."""
    module, _, qualified = name.rpartition(":")
    __import__(module)  # Quicker than importlib for one that is loaded, as most are.
    found: Any = sys.modules[module]
    for part in qualified.split(".") if qualified else ():
        if isinstance(found, ModuleType) and part not in vars(found) and hasattr(found, "__path__"):
            __import__(found.__name__, fromlist=[part])  # It may be a submodule.
        found = getattr(found, part)
    return found


def names_in(value: Any) -> Iterator[str]:
    """Every name that decoding `value` resolves."""
    return (node["name"] for node in nodes_in(value) if node.get("kind") == "name")


def nodes_in(value: Any) -> Iterator[Node]:
    """Every node in `value`, outer ones first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from nodes_in(child)


def strings_in(value: Any) -> Iterator[str]:
    """Every string in nested lists and dicts, apart from the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from strings_in(child)


def show_in_tracebacks(filename: str, texts: Mapping[int, str]) -> None:
    """Give tracebacks these lines, by number, of a file that only the controller has."""
    known = linecache.getlines(filename)
    lines = known + ["\n"] * (max(texts) - len(known))
    for number, text in texts.items():
        lines[number - 1] = text
    if lines != known:
        linecache.cache[filename] = (0, None, lines, filename)


def _set_state(value: Any, state: Any) -> None:
    if hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(value).update(attributes)
    for name, item in slots.items():
        setattr(value, name, item)
