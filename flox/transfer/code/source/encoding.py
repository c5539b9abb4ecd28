"""Encoding functions and classes that no endpoint can import, as source for another Python.

A function is rebuilt from its body and from the live values of its closure, defaults and globals.
A class has its statement run again, so that metaclasses and decorators such as `dataclass` do their
work in the endpoint's own way. So has a function that a library's decorator has wrapped.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import hashlib
import sys
from collections import namedtuple
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

from flox.transfer.code.bytecode import closure_values, global_reads
from flox.transfer.code.decoding import Node
from flox.transfer.code.encoding import ATTRIBUTE, Encoder, Unsendable
from flox.transfer.code.modules.dependencies import Dependencies
from flox.transfer.code.source import statements
from flox.transfer.code.source.decoding import Definition, compile_scope, standalone_source
from flox.transfer.code.source.live_classes import class_variables, enclosing_class, live_attributes
from flox.transfer.code.source.statements import Statement
from flox.transfer.code.source.syntax import syntax_problem

Namespace = dict[str, Any]
_VARIABLE = "{key} (used by {place})"


class _Globals:
    """A stand-in for the globals that some definitions share. Only what they read is sent."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace


class SourceEncoder(Encoder):
    """An encoder that sends the source of what cannot be imported, in `definitions`."""

    def __init__(self, dependencies: Dependencies, python: tuple[int, int]) -> None:
        super().__init__(dependencies)
        self.definitions: list[Definition] = []
        self._python = python
        self._globals: dict[int, _Globals] = {}

    def _encode_definition(self, value: Any, place: str) -> Node | None:
        if isinstance(value, _Globals):
            name, package = value.namespace.get("__name__"), value.namespace.get("__package__")
            node = {"kind": "namespace", "module": f"shipped_{name}", "package": package}
            return self._remember(value, node)
        if isinstance(value, CellType):
            return self._encode_cell(value, place)
        if isinstance(value, TypeVar):
            return self._encode_reduced(value, place, TypeVar, (value.__name__,))
        if isinstance(value, type):
            return self._encode_class(value, place)
        inner = statements.wrapped_function(value)
        if inner is not None and getattr(value, "__globals__", None) is not inner.__globals__:
            statement = statements.find_function(inner.__code__)
            if statement and statement.decorators:
                variables = closure_values(inner)
                return self._encode_statement(value, statement, inner.__globals__, variables, {})
        if isinstance(value, FunctionType):
            return self._encode_function(value, place)
        return super()._encode_definition(value, place)

    def _encode_cell(self, cell: CellType, place: str) -> Node:
        node = self._remember(cell, {"kind": "cell"})
        if cell != CellType():  # It is empty until its variable is assigned.
            node["value"] = self.encode(cell.cell_contents, place)
        return node

    def _encode_function(self, function: FunctionType, place: str) -> Node:
        statement = statements.find_function(function.__code__)
        if statement is None:
            raise Unsendable(place, f"is {function.__qualname__}, whose source cannot be found")
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        definition = self._define(statement, function.__globals__, cells, bare=True)
        attributes = {
            "__name__": function.__name__,
            "__qualname__": function.__qualname__,
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
            **vars(function),
        }
        node = {"kind": "function", "name": statement.name}
        return self._complete(function, node, definition, function.__globals__, [cells], attributes)

    def _encode_class(self, cls: type, place: str) -> Node:
        namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        statement = statements.find_class(cls, namespace)
        if statement is None and cls.__bases__ == (tuple,) and "_fields" in vars(cls):
            make = partial(namedtuple, defaults=list(vars(cls)["_field_defaults"].values()))
            return self._encode_reduced(cls, place, make, (cls.__name__, vars(cls)["_fields"]))
        if statement is None:
            raise Unsendable(place, f"is of class {cls.__qualname__}, whose source cannot be found")
        methods = [method for method in statements.methods(cls) if statement.holds(method.__code__)]
        namespace = methods[0].__globals__ if methods else namespace
        if owner := enclosing_class(cls, namespace):
            return self._encode_reduced(cls, place, getattr, (owner, cls.__name__))
        variables = class_variables(cls, statement, methods)
        attributes = dict(live_attributes(cls, statement, namespace))
        return self._encode_statement(cls, statement, namespace, variables, attributes)

    def _encode_statement(
        self,
        value: Any,
        statement: Statement,
        namespace: Namespace,
        variables: Namespace,
        attributes: Namespace,
    ) -> Node:
        variables = {name: item for name, item in variables.items() if item is not value}
        definition = self._define(statement, namespace, variables, bare=False)
        early = {}
        for name, *_ in global_reads(compile_scope(definition), with_functions=False):
            if name in namespace:
                early[name] = namespace[name]
            elif not hasattr(builtins, name):
                raise Unsendable(statement.name, f"was defined using {name}, which is gone")
        # `dataclass` looks for `ClassVar` and `InitVar` even in annotations that are not evaluated.
        for name in _annotation_names(statement):
            if getattr(namespace.get(name), "__name__", None) and name not in variables:
                early.setdefault(name, namespace[name])
        # An annotation may name the class itself, if an earlier version of it stood there.
        early = {name: object if item is value else item for name, item in early.items()}
        node = {"kind": "statement", "name": statement.name}
        return self._complete(value, node, definition, namespace, [variables, early], attributes)

    def _define(
        self, statement: Statement, namespace: Namespace, variables: Namespace, *, bare: bool
    ) -> Definition:
        text = statement.text
        if problem := syntax_problem(standalone_source(text, statement.line), self._python):
            reason = f"has newer syntax ({problem})"
            raise Unsendable(statement.name, reason, remedy="Rewrite that line")
        mark = hashlib.sha256(f"{statement.line}:{text}".encode()).hexdigest()[:8]
        origin = Path(statement.filename).name if "__file__" in namespace else "a notebook cell"
        return {
            "text": text,
            "filename": f"{statement.name} from {origin} [{mark}]",
            "line": statement.line,
            "variables": list(variables),
            "bare": bare,
            "lazy_annotations": namespace.get("annotations") is __future__.annotations,
        }

    def _complete(
        self,
        value: Any,
        node: Node,
        definition: Definition,
        namespace: Namespace,
        inputs: list[Namespace],
        attributes: Namespace,
    ) -> Node:
        """Encode what making `value` takes, then what it needs later, which may lead back to it."""
        user = node["name"]
        parts = [self.encode(self._globals.setdefault(id(namespace), _Globals(namespace)), user)]
        for variables in inputs:
            parts.append({"kind": "dict", "pairs": self._pairs(variables.items(), user, _VARIABLE)})
        if id(value) in self._seen:
            return self._reference(value, after=parts)
        self._remember(value, node)
        node["of"] = {"kind": "tuple", "items": parts}
        node["definition"] = len(self.definitions)
        self.definitions.append(definition)

        code = compile_scope(definition)
        self._dependencies.add_imports(code, namespace.get("__package__"))
        reads = list(global_reads(code))
        submodules = {module for read in reads for module in _submodules(namespace, *read)}
        node["submodules"] = []
        for name in sorted(submodules):
            self._dependencies.add_module(name)
            node["submodules"].append({"kind": "name", "name": ":".join(name.rsplit(".", 1))})
        used = {name: namespace[name] for name, *_ in reads if name in namespace}
        node["globals"] = self._pairs(used.items(), user, _VARIABLE)
        node["attributes"] = self._pairs(attributes.items(), user, ATTRIBUTE)
        return node


def _submodules(namespace: Namespace, name: str, *attributes: str) -> Iterator[str]:
    """The modules on a path such as `sklearn.metrics.f1_score`, which need imports of their own."""
    module = namespace.get(name)
    for attribute in attributes:
        if not isinstance(module, ModuleType):
            return
        path = f"{module.__name__}.{attribute}"
        if (module := sys.modules.get(path)) is not None:
            yield path


def _annotation_names(statement: Statement) -> Iterator[str]:
    for child in ast.iter_child_nodes(statement.node):
        if isinstance(child, ast.AnnAssign):
            yield from (
                part.id for part in ast.walk(child.annotation) if isinstance(part, ast.Name)
            )
