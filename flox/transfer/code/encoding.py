"""Encoding objects as JSON nodes: classes and functions by name, and state as plain values.

It follows the protocol of `pickle` and `copy`, so `__getstate__` and `__reduce__` are honoured.
Unlike a pickle, the result can be read and checked without being run, and holds no bytecode.
"""

from __future__ import annotations

import base64
import copyreg
import math
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from flox.transfer.code.decoding import Node
from flox.transfer.code.modules.dependencies import Dependencies
from flox.transfer.code.reductions import portable_recipe

# How an error names a part of the value at a place.
ATTRIBUTE = "{place}.{key}"
_ENTRY = "{place}[{key!r}]"


class Unsendable(Exception):
    """The error for a value that an encoder cannot encode. `place` is such as "trainer.loss"."""

    def __init__(self, place: str, reason: str, *, remedy: str | None = None) -> None:
        super().__init__(f"{place} {reason}")
        self.remedy = remedy


class Encoder:
    """Encodes values whose code an endpoint can import, and notes the modules that this takes."""

    def __init__(self, dependencies: Dependencies) -> None:
        self._dependencies = dependencies
        # Each value is held beside its node, so that its id is not given to another.
        self._seen: dict[int, tuple[Any, Node]] = {}
        self._shared_count = 0

    def encode_all(self, objects: Mapping[str, Any]) -> dict[str, Any]:
        nodes = {}
        for name in sorted(objects):
            try:
                nodes[name] = self.encode(objects[name], name)
            except RecursionError:
                raise Unsendable(name, "is nested too deeply, or is made from itself") from None
        return nodes

    def encode(self, value: Any, place: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"kind": "float", "text": repr(value)}
        if kind is bytes:
            return {"kind": "bytes", "base64": base64.b64encode(value).decode()}
        if kind is tuple:
            return {"kind": "tuple", "items": self._items(value, place)}
        if id(value) in self._seen:
            return self._reference(value)
        if kind in (list, set):
            node = self._remember(value, {"kind": kind.__name__})
            # The order of a set of strings differs from process to process; a digest should not.
            node["items"] = self._items(sorted(value, key=repr) if kind is set else value, place)
            return node
        if kind is dict:
            node = self._remember(value, {"kind": "dict"})
            node["pairs"] = self._pairs(value.items(), place, _ENTRY)
            return node
        return self._encode_object(value, place)

    def _encode_object(self, value: Any, place: str) -> Node:
        if name := self._dependencies.name_of(value):
            return {"kind": "name", "name": name}
        recipe = portable_recipe(value)
        if recipe is None and (definition := self._encode_definition(value, place)):
            return definition
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            reduced = recipe or (reduce(value) if reduce else value.__reduce_ex__(4))
        except Exception as error:
            raise Unsendable(place, f"cannot be copied ({error})") from error
        if not isinstance(reduced, str):
            return self._encode_reduced(value, place, *reduced)
        if name := self._dependencies.name_of(value, called=reduced):
            return {"kind": "name", "name": name}
        raise Unsendable(place, f"is {reduced}, which an endpoint cannot import")

    def _encode_definition(self, value: Any, place: str) -> Node | None:
        """The node for code that has no importable name. None if `value` is not code."""
        if isinstance(value, type | FunctionType | ModuleType):
            raise Unsendable(place, f"is {value.__name__}, which an endpoint cannot import")
        return None

    def _encode_reduced(
        self,
        value: Any,
        place: str,
        make: Any,
        arguments: tuple[Any, ...],
        state: Any = None,
        items: Iterable[Any] | None = None,
        pairs: Iterable[tuple[Any, Any]] | None = None,
        set_state: Any = None,
    ) -> Node:
        if set_state is not None:
            raise Unsendable(place, "sets its state in a way that only a pickle can")
        is_instance = getattr(make, "__name__", None) == "__newobj__"
        recipe = arguments if is_instance else (make, *arguments)
        parts = [self.encode(part, place) for part in recipe]
        if id(value) in self._seen:
            return self._reference(value, after=parts)
        node = self._remember(value, {"kind": "instance" if is_instance else "call", "of": parts})
        if items is not None:
            node["items"] = self._items(items, place)
        if pairs is not None:
            node["pairs"] = self._pairs(pairs, place, _ENTRY)
        if type(state) is dict and id(state) not in self._seen:
            node["state"] = attributes = self._remember(state, {"kind": "dict"})
            attributes["pairs"] = self._pairs(state.items(), place, ATTRIBUTE)
        elif state is not None:
            node["state"] = self.encode(state, place)
        return node

    def _items(self, items: Iterable[Any], place: str) -> list[Any]:
        return [self.encode(item, f"{place}[{index}]") for index, item in enumerate(items)]

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], place: str, path: str) -> list[list[Any]]:
        return [
            [self.encode(key, place), self.encode(value, path.format(place=place, key=key))]
            for key, value in pairs
        ]

    def _remember(self, value: Any, node: Node) -> Node:
        self._seen[id(value)] = value, node
        return node

    def _reference(self, value: Any, *, after: list[Any] | None = None) -> Node:
        """A second use of `value`. `after` holds the nodes among which its first use lies."""
        _, first = self._seen[id(value)]
        if "id" not in first:
            first["id"] = self._shared_count
            self._shared_count += 1
        reference = {"kind": "ref", "to": first["id"]}
        if after:
            reference["after"] = {"kind": "tuple", "items": after}
        return reference
