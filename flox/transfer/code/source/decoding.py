"""Decoding functions and classes from their source, which this Python compiles."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import sys
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypedDict

from flox.transfer.code.bytecode import inner_code
from flox.transfer.code.decoding import Decoder, Node, show_in_tracebacks


class Definition(TypedDict):
    """The text of one `def`, `class` or `lambda`, with its original indentation."""

    text: str
    #: Where tracebacks place it.
    filename: str
    line: int
    #: The names that it takes from an enclosing function rather than from the globals.
    variables: list[str]
    #: Whether only the body counts. Decorators and default values are then not evaluated.
    bare: bool
    lazy_annotations: bool


class SourceDecoder(Decoder):
    """A decoder that also builds the definitions that `SourceEncoder` wrote."""

    def __init__(self, definitions: list[Definition]) -> None:
        super().__init__()
        self._definitions = definitions
        for definition in definitions:
            if definition["filename"] not in linecache.cache:
                lines = standalone_source(definition["text"], definition["line"]).split("\n")
                texts = {number: f"{line}\n" for number, line in enumerate(lines, 1)}
                show_in_tracebacks(definition["filename"], texts)

    def decode(self, node: Any) -> Any:
        match node:
            case {"kind": "namespace"}:
                # A real module: dataclasses and type hints look annotations up in `sys.modules`.
                module = sys.modules[node["module"]] = ModuleType(node["module"])
                module.__package__ = node["package"]
                return self._keep(node, vars(module))
            case {"kind": "cell"}:
                cell = self._keep(node, CellType())
                if "value" in node:
                    cell.cell_contents = self.decode(node["value"])
                return cell
            case {"kind": "function"}:
                namespace, cells = self.decode(node["of"])
                variables = self._definitions[node["definition"]]["variables"]
                code = self._run(node, namespace, dict.fromkeys(variables)).__code__
                code = code.replace(co_name=node["name"])
                closure = tuple(cells[name] for name in code.co_freevars)
                return self._finish(FunctionType(code, namespace, closure=closure), node, namespace)
            case {"kind": "statement"}:
                namespace, variables, early_globals = self.decode(node["of"])
                namespace.update(early_globals)
                return self._finish(self._run(node, namespace, variables), node, namespace)
        return super().decode(node)

    def _run(self, node: Node, namespace: dict[str, Any], variables: dict[str, Any]) -> Any:
        definition = self._definitions[node["definition"]]
        return FunctionType(compile_scope(definition), namespace)(**variables)

    def _finish(self, made: Any, node: Node, namespace: dict[str, Any]) -> Any:
        self._keep(node, made)
        for name in node["submodules"]:
            self.decode(name)
        namespace.update(self._pairs(node["globals"]))
        for path, value in self._pairs(node["attributes"]):
            *owners, name = path.split(".")
            setattr(functools.reduce(getattr, owners, made), name, value)
        return made


def compile_scope(definition: Definition) -> CodeType:
    """The code of a function that takes the definition's variables and returns what it defines."""
    return _compile_scope(**{**definition, "variables": tuple(definition["variables"])})


def standalone_source(text: str, line: int) -> str:
    """`text` as a module, at its own line. Dedenting it would change multi-line strings."""
    if text[0].isspace():
        return "if True:" + "\n" * max(line - 1, 1) + text
    return "\n" * (line - 1) + text


@functools.lru_cache(maxsize=1024)
def _compile_scope(
    text: str,
    filename: str,
    line: int,
    variables: tuple[str, ...],
    bare: bool,
    lazy_annotations: bool,
) -> CodeType:
    statement: Any = ast.parse(standalone_source(text, line), filename).body[0]
    if isinstance(statement, ast.If):
        statement = statement.body[0]
    is_lambda = isinstance(statement, ast.Expr)
    if bare:
        function = statement.value if is_lambda else statement
        function.decorator_list = function.args.defaults = []
        function.args.kw_defaults = [None] * len(function.args.kwonlyargs)

    module: Any = ast.parse(f"def scope({', '.join(variables)}): return")
    body = module.body[0].body
    if is_lambda:
        body[0].value = statement.value
    else:
        body[0].value = ast.Name(statement.name, ast.Load())
        body.insert(0, statement)
        if bare and statement.name not in variables:
            # Under its own name it would call itself, and not the decorated version in the globals.
            body[1].value.id = statement.name = "<function>"
    flags = __future__.annotations.compiler_flag if bare or lazy_annotations else 0
    code = compile(ast.fix_missing_locations(module), filename, "exec", flags, dont_inherit=True)
    return inner_code(code)[0]
