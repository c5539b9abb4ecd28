"""What a reader of the report must know to judge its curves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flox.display.curves import is_drawable
from flox.display.html.endpoints import MOST_ROWS, left_out, some_names
from flox.display.html.markup import Html, paragraph, table, tag
from flox.display.wording import shortened, some_of
from flox.runs.cells import Row


def changes(recorded: Sequence[dict[str, Any]], shown: Callable[[Any, str], str]) -> Iterator[Html]:
    """Of settings, code and data. `shown` gives the text for a setting's value and name."""

    def told(name: str, values: dict[str, Any]) -> str:
        plain = f"{name}: {shown(values['from'], name)} → {shown(values['to'], name)}"
        return str(values.get("what", plain))

    def cells(change: dict[str, Any]) -> list[str]:
        text = some_of([told(*entry) for entry in change["changed"].items()], 10, "; ")
        cell = tag("div", shortened(text, 1000), style="overflow-wrap:anywhere")
        return [f"changed from round {change['from_round']}", cell]

    if recorded:
        yield table(["when", "what"], map(cells, recorded[-MOST_ROWS:]))
        yield from left_out(len(recorded), "change", "run.json")


def site_privacy(tasks: Sequence[Row]) -> Iterator[Html]:
    """Endpoints whose policies had the same numbers in the same rounds share a row."""
    rounds = defaultdict(list)
    for task in tasks:
        norm, multiplier = task.get("site_clip_norm"), task.get("site_noise_multiplier")
        if task["status"] == "ok" and is_drawable(norm):
            rule = norm, multiplier if is_drawable(multiplier) else 0
            rounds[task["endpoint"], rule].append(task["round"])
    alike = defaultdict(list)
    for (name, rule), numbers in rounds.items():
        alike[(min(numbers), max(numbers), *rule)].append(name)
    if not alike:
        return
    yield paragraph(
        "These sites' own privacy rules changed their updates before they left, so the model is "
        "not the one that plain training would give."
    )
    rows = [
        [some_names(names), f"{first}" if first == last else f"{first} to {last}", _rule(*rule)]
        for (first, last, *rule), names in alike.items()
    ]
    yield table(["endpoints", "rounds", "each update"], rows[:MOST_ROWS])
    yield from left_out(len(rows), "rule", "tasks.csv")


def _rule(norm: float, multiplier: float) -> str:
    noise = f"got noise of deviation {norm * multiplier:g} in each value" if multiplier else ""
    return f"had its change clipped to a norm of at most {norm:g}, and {noise or 'got no noise'}"
