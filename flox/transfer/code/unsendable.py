"""Naming the attribute or variable that keeps an object from being copied or pickled."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

from flox.core.errors import CodeError
from flox.transfer.code.bytecode import closure_values, global_reads

Attempt = Callable[[Any], object]


def copy_error(objects: Mapping[str, Any], attempt: Attempt, error: Exception) -> CodeError:
    """The error for `objects`, on which `attempt` raised `error`. It names the part at fault."""
    failures: dict[int, tuple[Any, Exception | None]] = {}

    def failure(value: Any) -> Exception | None:
        if id(value) not in failures:
            failures[id(value)] = value, None
            try:
                attempt(value)
            except Exception as raised:
                failures[id(value)] = value, raised
        return failures[id(value)][1]

    # Breadth first, for the shortest path to a part that fails although its own parts do not.
    pending = deque((name, value) for name, value in objects.items() if failure(value))
    visited = {id(value) for _, value in pending}
    at_fault = pending[0][0] if pending else " or ".join(objects)
    while pending:
        place, value = pending.popleft()
        failing = [(path, part) for path, part in _parts(place, value) if failure(part)]
        if not failing:
            at_fault, error = place, failure(value) or error
            break
        pending.extend((path, part) for path, part in failing if id(part) not in visited)
        visited.update(id(part) for _, part in failing)
    return CodeError(
        f"{at_fault} cannot be sent to an endpoint: {error}. "
        "Create it in the method that uses it, or leave it out in __getstate__"
    )


def _parts(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What is copied along with `value`, each part with the path to it."""
    if isinstance(value, dict):
        yield from ((f"{place}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"{place}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, FunctionType):
        used = {name: value.__globals__.get(name) for name, *_ in global_reads(value.__code__)}
        used |= closure_values(value)
        used["a default value"] = value.__defaults__, value.__kwdefaults__
        yield from ((f"{name} (used by {place})", item) for name, item in used.items())
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield place, getattr(value, "__self__", value.__func__)
    elif isinstance(value, partial):
        yield from ((place, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, type):
        for name, item in vars(value).items():
            is_slot = isinstance(item, GetSetDescriptorType | MemberDescriptorType)
            if not is_slot and name != "_abc_impl":
                yield f"{value.__name__}.{name}", item
        yield from ((base.__name__, base) for base in value.__bases__)
    else:
        yield from ((f"{place}.{name}", item) for name, item in _attributes(value).items())
        yield place, type(value)


def _attributes(value: Any) -> dict[str, Any]:
    """The attributes that are copied, which leaves out those that `__getstate__` drops."""
    with suppress(Exception):
        state = value.__reduce_ex__(4)[2]
        parts = state if isinstance(state, tuple) else (state,)  # A tuple when there are slots.
        return {name: item for part in parts if part for name, item in part.items()}
    return {}
