"""Checking that an older Python can parse the user's source."""

from __future__ import annotations

import ast
import io
import sys
import tokenize
import warnings


def parse(source: str, python: tuple[int, int] | None = None) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Running the code has shown them already.
        return ast.parse(source, feature_version=python)


def syntax_problem(source: str, python: tuple[int, int]) -> str | None:
    """What `python` would refuse in `source`, as far as can be told from here."""
    if python >= sys.version_info[:2]:
        return None
    try:
        parse(source, python)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}"
    if python < (3, 12) <= sys.version_info[:2] and (line := _line_of_new_f_string(source)):
        return f"line {line}: an f-string holds its own quotes or a backslash between braces"
    return None


def _line_of_new_f_string(source: str) -> int | None:
    """The first line with an f-string that needs Python 3.12, which `feature_version` misses."""
    open_quotes: list[str] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind, text = tokenize.tok_name[token.type], token.string
        nested = open_quotes and kind in ("STRING", "FSTRING_START")
        if nested and any(banned in text for banned in (*open_quotes, "\\")):
            return token.start[0]
        if kind == "FSTRING_START":
            open_quotes.append(text.lstrip("fFrR"))
        elif kind == "FSTRING_END":
            open_quotes.pop()
    return None
