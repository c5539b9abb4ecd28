"""Values that a script has given to the variables of its modules, as in `settings.RATE = 0.5`.

A module is sent as its file, which knows nothing of them. Only variables that the file sets to a
literal are looked at, and only if no module writes to them: others may be caches, or be meant to
differ from one machine to the next.
"""

from __future__ import annotations

import ast
import functools
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import psutil

from flox.core.secrets import without_secrets
from flox.transfer.code.modules.importing import ShippedModule
from flox.transfer.code.source.syntax import parse

_MUTATORS = {
    *("add", "append", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("remove", "reverse", "setdefault", "sort", "update"),
}
_SETS_ANY_NAME = re.compile(r"import \*|\b(globals|setattr|exec)\(")
#: For each variable: its module's spec, which a reload replaces, its literal, and the value that
#: counts as unchanged while those two stay.
_baselines: dict[tuple[str, ...], tuple[object, str, str | None]] = {}


def with_assignments(modules: Mapping[str, ShippedModule]) -> dict[str, ShippedModule]:
    """The modules, each with the statements that give its variables their present values."""
    loaded = {name: module["source"] for name, module in modules.items() if name in sys.modules}
    changed = [(name, path) for name in loaded for path in _changed(name, modules[name])]
    if changed:
        written = set().union(*(_written(module["source"]) for module in modules.values()))
        changed = [(name, path) for name, path in changed if path[-1] not in written]
    if names := {path[0] for _, path in changed if len(path) == 1}:
        # `from settings import RATE` took the value of its moment, and so must at the endpoint.
        changed += [(name, (n,)) for name, text in loaded.items() for n in _imports(text, names)]
    result = dict(modules)
    for name, path in changed:
        if value := _value(sys.modules[name], path):
            earlier = result[name].get("assignments", "")
            result[name] = {**result[name], "assignments": f"{earlier}{'.'.join(path)} = {value}\n"}
    return result


def _changed(name: str, shipped: ShippedModule) -> Iterator[tuple[str, ...]]:
    """The paths of the module's variables that no longer hold their literals."""
    module = sys.modules[name]
    spec = getattr(module, "__spec__", None)
    for path, literal in _literals(shipped["source"]).items():
        value, known = _value(module, path), _baselines.get((name, *path))
        if known is None or known[0] is not spec or known[1] != literal:
            # After an edit the file counts, and the value in memory is merely old.
            is_edited = known is not None and known[0] is spec
            is_old = value != literal and (is_edited or _may_be_edited(shipped, spec))
            known = _baselines[(name, *path)] = spec, literal, value if is_old else literal
        if value not in (None, literal, known[2]):
            yield path


def _may_be_edited(shipped: ShippedModule, spec: Any) -> bool:
    """Whether the file may have changed since it was imported."""
    with suppress(OSError, AttributeError, TypeError):
        edited = Path(str(shipped["path"])).stat().st_ctime
        started = psutil.Process().create_time() + 1  # The system rounds it down.
        return edited > started and edited > Path(spec.cached).stat().st_mtime
    return True


def _value(module: ModuleType, path: tuple[str, ...]) -> str | None:
    """A variable's value as source. None if it is not plain, or is a credential that must stay."""
    with suppress(KeyError, TypeError, RecursionError):
        value = functools.reduce(lambda owner, name: vars(owner)[name], path, module)
        if (text := _as_source(value)) == _as_source(without_secrets(value, path[-1])):
            return text
    return None


def _as_source(value: Any) -> str:
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float, str, bytes):
        return repr(value)
    if type(value) is dict:
        pairs = (f"{_as_source(key)}: {_as_source(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if type(value) in (list, tuple):
        items = "".join(f"{_as_source(item)}, " for item in value)
        return f"[{items}]" if type(value) is list else f"({items})"
    raise TypeError


@functools.lru_cache(maxsize=1024)
def _literals(source: str) -> dict[tuple[str, ...], str]:
    """The variables of a module and of its classes that one statement sets to a literal."""
    if _SETS_ANY_NAME.search(source):
        return {}
    literals, top = {}, parse(source).body
    classes = [([node.name], node.body) for node in top if isinstance(node, ast.ClassDef)]
    for prefix, body in [([], top), *classes]:
        bound = Counter(name for statement in body for name in _bound(statement))
        for statement in body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ) if bound[name] == 1 and not name.startswith("__"):
                    with suppress(ValueError, TypeError):
                        literals[(*prefix, name)] = _as_source(ast.literal_eval(value))
    return literals


def _bound(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds."""
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.ClassDef(name=name) | ast.FunctionDef(name):
            yield name
        case ast.alias(name=name, asname=alias):
            yield alias or name
        case _:
            yield from (name for child in ast.iter_child_nodes(node) for name in _bound(child))


def _written(source: str) -> Iterator[str]:
    """The names of the globals and attributes that a module's code may change."""
    for node in ast.walk(parse(source)):
        match node:
            case ast.Global(names=names):
                yield from names
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                pass
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield from _variable(node)
            case ast.Attribute(value=owner, attr=method) if method in _MUTATORS:
                yield from _variable(owner)


def _variable(node: ast.expr) -> Iterator[str]:
    match node:
        case ast.Subscript(value=owner):
            yield from _variable(owner)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            yield name


def _imports(source: str, names: set[str]) -> Iterator[str]:
    """The variables that a module fills with `from ... import` of one of `names`."""
    for node in parse(source).body:
        if isinstance(node, ast.ImportFrom):
            yield from (alias.asname or alias.name for alias in node.names if alias.name in names)
