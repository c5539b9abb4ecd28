"""Finding the source that made a live function or class, in a file or a notebook cell.

`inspect.getsource` looks for a class in its module's file, which a notebook lacks, and gives a
lambda's whole line.
"""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from flox.transfer.code.bytecode import closure_values, code_digest, inner_code
from flox.transfer.code.source.syntax import parse

FunctionNode: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
DefinitionNode: TypeAlias = FunctionNode | ast.Lambda | ast.ClassDef


@dataclass(frozen=True)
class Statement:
    """A `def`, `class` or `lambda` within `source`."""

    node: DefinitionNode
    source: str
    filename: str

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>")

    @property
    def decorators(self) -> list[ast.expr]:
        return getattr(self.node, "decorator_list", [])

    @property
    def line(self) -> int:
        return min(part.lineno for part in (self.node, *self.decorators))

    @property
    def text(self) -> str:
        if isinstance(self.node, ast.Lambda):
            return f"({ast.get_source_segment(self.source, self.node)})"
        return "\n".join(self.source.split("\n")[self.line - 1 : self.node.end_lineno])

    def holds(self, code: CodeType) -> bool:
        lines = range(self.line, (self.node.end_lineno or self.line) + 1)
        return code.co_filename == self.filename and code.co_firstlineno in lines


def find_function(code: CodeType) -> Statement | None:
    found = [
        statement
        for statement in _statements_in_file(code.co_filename)
        if not isinstance(statement.node, ast.ClassDef)
        and (statement.name, statement.line) == (code.co_name, code.co_firstlineno)
    ]
    if len(found) > 1:  # Lambdas that share a line.
        found = [statement for statement in found if _compiles_to(statement, code)]
    return found[0] if found else None


def find_class(cls: type, namespace: dict[str, Any]) -> Statement | None:
    """The statement that made `cls`, however often its name has been defined since."""
    for method in methods(cls):
        around = [
            statement
            for statement in _statements_in_file(method.__code__.co_filename)
            if _is_class_named(statement, cls) and statement.holds(method.__code__)
        ]
        if around:
            return max(around, key=lambda statement: statement.line)

    # With no method to point at its source, it is the latest statement that fits what it holds.
    cells = enumerate(namespace.get("_ih", ()))
    candidates = [
        *_statements_in_file(namespace.get("__file__") or ""),
        *(found for number, cell in cells for found in _statements(cell, f"In[{number}]")),
    ]
    fitting = [found for found in candidates if _is_class_named(found, cls) and _fits(found, cls)]
    return max(reversed(fitting), key=lambda found: _match_score(found, cls), default=None)


def methods(cls: type) -> list[FunctionType]:
    """The functions in a class's body, also those inside properties and decorators."""
    found: list[FunctionType] = []
    pending = list(vars(cls).values())
    while pending:
        value = pending.pop()
        if isinstance(value, staticmethod | classmethod):
            pending.append(value.__func__)
        elif isinstance(value, property):
            pending += [value.fget, value.fset, value.fdel]
        elif isinstance(value, functools.cached_property):
            pending.append(value.func)
        elif isinstance(value, FunctionType):
            if value not in found:
                found.append(value)
                pending += closure_values(value).values()
        elif (inner := wrapped_function(value)) is not None:
            pending.append(inner)
    return found


def wrapped_function(value: Any) -> FunctionType | None:
    """The function beneath the decorators that made `value`, if they set `__wrapped__`."""
    inner = getattr(value, "__dict__", {}).get("__wrapped__")
    if inner is None or isinstance(value, type):
        return None
    return wrapped_function(inner) or (inner if isinstance(inner, FunctionType) else None)


def assignments(node: ast.ClassDef) -> Iterator[tuple[str, ast.expr | None]]:
    """The names that a class's body assigns or annotates, each with its expression."""
    for child in node.body:
        if isinstance(child, ast.Assign | ast.AnnAssign):
            targets = child.targets if isinstance(child, ast.Assign) else [child.target]
            yield from ((name.id, child.value) for name in targets if isinstance(name, ast.Name))


def _statements_in_file(filename: str) -> list[Statement]:
    return _statements("".join(linecache.getlines(filename)), filename)


@functools.lru_cache(maxsize=64)
def _statements(source: str, filename: str) -> list[Statement]:
    try:
        nodes = ast.walk(parse(source))
    except (SyntaxError, ValueError):  # A notebook's history keeps the cells that failed, too.
        return []
    found = [
        Statement(node, source, filename) for node in nodes if isinstance(node, DefinitionNode)
    ]
    return sorted(found, key=lambda statement: statement.line)


def _is_class_named(statement: Statement, cls: type) -> bool:
    return isinstance(statement.node, ast.ClassDef) and statement.name == cls.__name__


def _fits(statement: Statement, cls: type) -> bool:
    assert isinstance(statement.node, ast.ClassDef)
    body = statement.node.body
    annotated = [ast.unparse(child.target) for child in body if isinstance(child, ast.AnnAssign)]
    defined = [child.name for child in body if isinstance(child, FunctionNode)]
    assigned = [name for name, _ in assignments(statement.node) if name not in annotated]
    return (
        set(annotated) <= set(getattr(cls, "__annotations__", ()))
        and bool(statement.node.bases) == (cls.__bases__ != (object,))
        and all(name in vars(cls) or name.startswith("_") for name in (*defined, *assigned))
    )


def _match_score(statement: Statement, cls: type) -> int:
    """How much of what a statement says is true of `cls`, less how much is false."""
    assert isinstance(statement.node, ast.ClassDef)
    bases = {base.__name__ for base in cls.__bases__}
    score = sum(ast.unparse(base).rpartition(".")[2] in bases for base in statement.node.bases)
    for name, expression in assignments(statement.node):
        score += 1
        with suppress(ValueError, TypeError):  # It is no constant.
            value = getattr(cls, "_field_defaults", vars(cls)).get(name)
            if expression and ast.literal_eval(expression) != getattr(value, "value", value):
                score -= 2
    return score


def _compiles_to(statement: Statement, code: CodeType) -> bool:
    in_scope = f"lambda {', '.join(code.co_freevars)}: {statement.text}"
    scope = inner_code(compile(in_scope, "<lambda>", "eval", dont_inherit=True))[-1]
    return code_digest(inner_code(scope)[-1]) == code_digest(code)
