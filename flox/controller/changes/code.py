"""Digests of what code does, whatever its file, lines, comments and docstrings."""

from __future__ import annotations

import bisect
import dis
import functools
import json
import sys
import warnings
from contextlib import suppress
from types import CodeType

from flox.controller.changes.nodes import digest_of
from flox.transfer.code.origins import find_distribution, find_origin, is_installed

# These come and go with the layout of the source, and with which cell holds an import.
_PADDING = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_BOOKKEEPING = ("__doc__", "__module__", "__qualname__", "__firstlineno__")


@functools.lru_cache(maxsize=1024)
def code_digest(code: CodeType) -> str:
    bytecode = dis.Bytecode(code)
    steps: list[dis.Instruction] = []
    for step in bytecode:
        if step.opname == "STORE_NAME" and step.argval in _BOOKKEEPING:
            steps.pop()
        elif step.opname not in _PADDING:
            steps.append(step)
    index_of = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def meaning(step: dis.Instruction) -> object:
        if step.opcode in dis.hasconst:
            return step.opname, _constant(code.co_consts[step.arg or 0])
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return step.opname, index_of(step.argval)
        return step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), step.argval

    handlers = [
        [index_of(offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in getattr(bytecode, "exception_entries", ())  # Before 3.11, they are steps.
    ]
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    return digest_of(signature, list(map(meaning, steps)), handlers)


@functools.lru_cache(maxsize=256)
def source_digest(source: str) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Importing the module has shown them already.
        return code_digest(compile(source, "<module>", "exec", dont_inherit=True))


def is_library(module: str) -> bool:
    """Whether its code is known by its name and version. Any other code is the user's."""
    top = module.partition(".")[0]
    origin = find_origin(module) if module in sys.modules and top != "__main__" else None
    if origin is None or not is_installed(module, origin):
        return False
    if top in (*sys.stdlib_module_names, "flox") or origin.file is None:
        return True
    # The user's own package counts as installed if it has a compiled part.
    is_in_site = any(part.endswith("-packages") for part in origin.file.parts)
    return is_in_site or origin.file.suffix != ".py" or bool(find_distribution(module, origin))


def installed_release(distribution: str) -> tuple[str, str | None]:
    """Its version and, if it was installed from a checkout, a digest of its files."""
    import importlib.metadata  # It is slow to load, and many runs refer to no library.

    with suppress(importlib.metadata.PackageNotFoundError, OSError, ValueError):
        found = importlib.metadata.distribution(distribution)
        if not {"dir_info", "vcs_info"} & set(
            json.loads(found.read_text("direct_url.json") or "{}")
        ):
            return found.version, None
        lines = (found.read_text("RECORD") or "").splitlines()
        return found.version, digest_of(sorted(line for line in lines if ".py," in line))
    return "unknown", None


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, tuple):
        return tuple(map(_constant, value))
    if isinstance(value, frozenset):  # Its order follows the hash seed.
        return sorted(ascii(_constant(item)) for item in value)
    return value
