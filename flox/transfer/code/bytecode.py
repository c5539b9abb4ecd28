"""The one reader of bytecode: what compiled code imports, what it reads, and what it does."""

from __future__ import annotations

import bisect
import dis
import functools
import hashlib
import importlib.util
import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

# These come and go with the layout of the source, and with which cell holds an import.
_PADDING = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_BOOKKEEPING = ("__doc__", "__module__", "__qualname__", "__firstlineno__")


def compile_module(source: str, filename: str | Path) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Importing the module has shown them already.
        return compile(source, filename, "exec", dont_inherit=True)


def inner_code(code: CodeType) -> list[CodeType]:
    """The functions, classes and comprehensions that stand directly in `code`."""
    return list(filter(inspect.iscode, code.co_consts))


def nested_code(code: CodeType, *, with_functions: bool = True) -> Iterator[CodeType]:
    """`code` and all within it. Without functions, that is what runs when `code` itself does."""
    yield code
    for inner in inner_code(code):
        is_class_body = not inner.co_flags & inspect.CO_OPTIMIZED
        is_comprehension = inner.co_name.startswith("<") and inner.co_name != "<lambda>"
        if with_functions or is_class_body or is_comprehension:
            yield from nested_code(inner, with_functions=with_functions)


def imported_names(code: CodeType, package: str | None) -> Iterator[str]:
    """The modules that `code` may import. For `from a import b`, both "a" and "a.b"."""
    for steps in map(_instructions, nested_code(code)):
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, members = steps[index - 2].argval, steps[index - 1].argval
                yield from _absolute("." * level + step.argval, members or (), package)
            elif step.opname == "LOAD_CONST" and steps[index - 1].argval == "import_module":
                yield from _absolute(str(step.argval), (), package)


def global_reads(code: CodeType, *, with_functions: bool = True) -> Iterator[list[str]]:
    """Each global that `code` reads, followed by the attributes that it takes from it."""
    for steps in map(_instructions, nested_code(code, with_functions=with_functions)):
        assigned = {"__name__", "__annotations__", "__builtins__"}
        for index, step in enumerate(steps):
            if step.opname == "STORE_NAME":
                assigned.add(step.argval)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval not in assigned:
                attributes = takewhile(lambda s: s.opname == "LOAD_ATTR", steps[index + 1 :])
                yield [step.argval, *(attribute.argval for attribute in attributes)]


def closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


@functools.lru_cache(maxsize=1024)
def code_digest(code: CodeType) -> str:
    """A digest of what code does, whatever its file, lines, comments and docstrings."""
    steps: list[dis.Instruction] = []
    for step in _instructions(code):
        if step.opname == "STORE_NAME" and step.argval in _BOOKKEEPING:
            steps.pop()
            continue
        if step.opname == "MAKE_FUNCTION" and isinstance(steps[-1].argval, str):
            steps.pop()  # Python 3.10 loads the qualified name, which says where the code stands.
        steps.append(step)
    index_of = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def meaning(step: dis.Instruction) -> object:
        if step.opcode in dis.hasconst:
            return step.opname, _constant(code.co_consts[step.arg or 0])
        is_jump = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
        return step.opname, index_of(step.argval) if is_jump else step.argval

    handlers = [  # Before Python 3.11, these are instructions.
        [index_of(offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in getattr(dis.Bytecode(code), "exception_entries", ())
    ]
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    return digest_of(signature, list(map(meaning, steps)), handlers)


def digest_of(*parts: object) -> str:
    """A digest of values, which must have the same `repr` in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """The instructions of one block, without padding, and with methods loaded as attributes."""
    return [
        step._replace(opname="LOAD_ATTR") if step.opname == "LOAD_METHOD" else step
        for step in dis.get_instructions(code)
        if step.opname not in _PADDING
    ]


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, tuple):
        return tuple(map(_constant, value))
    if isinstance(value, frozenset):  # Its order follows the hash seed.
        return sorted(ascii(_constant(item)) for item in value)
    return value


def _absolute(name: str, members: tuple[str, ...], package: str | None) -> Iterator[str]:
    with suppress(ImportError):  # A relative import outside a package fails here, too.
        module = importlib.util.resolve_name(name, package)
        yield module
        yield from (f"{module}.{member}" for member in members if member != "*")
