"""The parts of the report that show a run's settings, and how they changed."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from flox.display.html.markup import MOST_ROWS, Html, left_out, long_text, table
from flox.display.tables import grouped
from flox.display.wording import short_name, some_of


def changes(recorded: Sequence[dict[str, Any]]) -> Iterator[Html]:
    """A table of the latest changes to the settings, code and data."""

    def described(name: str, values: dict[str, Any]) -> str:
        plain = f"{name}: {_as_code(values['from'], name)} → {_as_code(values['to'], name)}"
        return str(values.get("what", plain))

    def cells(change: dict[str, Any]) -> list[str]:
        text = some_of([described(*entry) for entry in change["changed"].items()], 10, "; ")
        return [f"changed from round {change['from_round']}", long_text(text, 1000)]

    if recorded:
        yield table(["when", "what"], map(cells, recorded[-MOST_ROWS:]))
        yield from left_out(len(recorded), "change", "run.json")


def settings_table(recorded: dict[str, Any]) -> Iterator[Html]:
    """A table of the settings, in which endpoints that have the same ones share a row."""
    settings = dict(recorded)
    endpoints = settings.pop("endpoints")
    alike = grouped((_arguments(own | {"index": None}), name) for name, own in endpoints.items())
    rows = [(name, _as_code(v, name)) for name, v in settings.items() if v not in (None, {})]
    rows += [
        (f"endpoint {some_of([short_name(name, 60) for name in names])}", text)
        for text, names in list(alike.items())[:MOST_ROWS]
    ]
    font = ";font-family:ui-monospace,monospace;font-size:12px"
    yield table(["setting", "value"], ([name, long_text(text, 1000, font)] for name, text in rows))
    yield from left_out(len(alike), "endpoint", "run.json")


def _as_code(value: Any, name: str = "") -> str:
    """A setting, much as it was written in Python."""
    if "config" in name.split("."):  # Its keys are the user's, so "type" names no class.
        return repr(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_as_code, value))}]"
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else str(value)
    arguments = _arguments(value)
    return f"{value['type']}({arguments})" if "type" in value else f"{{{arguments}}}"


def _arguments(settings: dict[str, Any]) -> str:
    given = ((key, value) for key, value in settings.items() if value not in (None, {}))
    return ", ".join(f"{k}={_as_code(v, k)}" for k, v in given if k not in ("type", "fingerprint"))
