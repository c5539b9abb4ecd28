"""The values that a live class holds and its source does not show."""

from __future__ import annotations

import ast
from abc import ABCMeta
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from flox.core.errors import CodeError
from flox.transfer.code.bytecode import closure_values
from flox.transfer.code.encoding import Encoder, Unsendable
from flox.transfer.code.modules.dependencies import Dependencies, running_scripts
from flox.transfer.code.source import statements
from flox.transfer.code.source.statements import FunctionNode, Statement


def enclosing_class(cls: type, namespace: dict[str, Any]) -> type | None:
    """The class in whose body `cls` was defined, whose statement then makes both."""
    *path, name = cls.__qualname__.split(".")
    owner = namespace.get(path[0]) if path else None
    for part in path[1:]:
        owner = getattr(owner, part, None)
    return owner if isinstance(owner, type) and vars(owner).get(name) is cls else None


def class_variables(cls: type, statement: Statement, methods: list[FunctionType]) -> dict[str, Any]:
    """The variables that a class took from enclosing scopes, as far as it still shows them."""
    assert isinstance(statement.node, ast.ClassDef)
    variables = {}
    if "<locals>" in cls.__qualname__:
        for name, expression in statements.assignments(statement.node):
            if isinstance(expression, ast.Name) and name in vars(cls):
                variables[expression.id] = vars(cls)[name]
    for method in methods:
        variables.update(closure_values(method))
    variables.pop("__class__", None)
    # A base's name may have been defined again since, even by this very class.
    bases = vars(cls).get("__orig_bases__", cls.__bases__)
    if not issubclass(cls, tuple | dict):  # `NamedTuple` and `TypedDict` replace their bases.
        for base, expression in zip(bases, statement.node.bases, strict=False):
            if isinstance(expression, ast.Name):
                variables[expression.id] = base
    return variables


def live_attributes(
    cls: type, statement: Statement, namespace: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """The attributes that running the statement again may not give, as after a later change."""
    assert isinstance(statement.node, ast.ClassDef)
    yield "__qualname__", cls.__qualname__
    if type(cls) not in (type, ABCMeta) or issubclass(cls, tuple):
        return  # Their metaclass makes their attributes.
    definitions = [
        part for part in statement.node.body if isinstance(part, FunctionNode | ast.ClassDef)
    ]
    assigned = {name for name, _ in statements.assignments(statement.node)}
    decorated = {part.name for part in definitions if part.decorator_list}
    for name, value in vars(cls).items():
        is_special = name.startswith("__") or name == "_abc_impl"
        if name in decorated or (isinstance(value, type) and enclosing_class(value, namespace)):
            continue
        if not isinstance(value, FunctionType):
            is_data = not is_special and not hasattr(type(value), "__get__")
            if is_data and (name not in assigned or _is_sendable(value)):
                yield name, value
        elif statement.holds(value.__code__):
            for defaults in ("__defaults__", "__kwdefaults__"):
                if getattr(value, defaults) and _is_sendable(getattr(value, defaults)):
                    yield f"{name}.{defaults}", getattr(value, defaults)
        elif value.__globals__ is namespace and statements.find_function(value.__code__):
            yield name, value


def _is_sendable(value: Any) -> bool:
    """Whether a value can go by name. A lock or an instance of a cell's class cannot."""
    try:
        Encoder(Dependencies(running_scripts())).encode_all({"value": value})
    except (Unsendable, CodeError):
        return False
    return True
