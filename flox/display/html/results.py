"""A run and a cross-site matrix as HTML tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flox.display import palette
from flox.display.curves import is_drawable, lower_is_better
from flox.display.html.markup import Html, coloured, framed, output, paragraph, table, tag
from flox.display.tables import rounds_excerpt
from flox.display.wording import counted, near_path, number, short_name, shortened
from flox.runs.snapshot import Snapshot


def run_table(run: Snapshot) -> Html:
    headings, rows = rounds_excerpt(run.rounds)
    title = tag("b", f"Run of {counted(len(run.rounds), 'round')}")
    return output(
        paragraph(title, coloured(f" in {near_path(run.path)}", palette.GREY)),
        table(headings, rows, numbers=range(len(headings))),
    )


def heat_map(metric: str, matrix: Mapping[str, Mapping[str, Any]]) -> Html:
    """A table of scores in which the better ones have the stronger colour."""
    endpoints = list(next(iter(matrix.values())))
    shown = {model: list(scores.values()) for model, scores in matrix.items()}
    values = [value for row in shown.values() for value in row if is_drawable(value)] or [0]
    worst, best = sorted([min(values), max(values)], reverse=lower_is_better(metric))
    style = "padding:5px 12px;text-align:right;white-space:nowrap"

    def name(text: str) -> Html:
        return tag("th", short_name(text, 24), style=style)

    def cell(value: Any) -> Html:
        strength = (value - worst) / ((best - worst) or 1) if is_drawable(value) else 0
        shade = f"background-color:rgba(61,133,224,{0.7 * abs(strength):.2f})"
        return tag("td", shortened(number(value), 12), style=f"{style};{shade}")

    plain = "background:none"  # A notebook's stripes would show through.
    rows = (tag("tr", name(model), *map(cell, row), style=plain) for model, row in shown.items())
    return framed(tag("thead", tag("tr", *map(name, ["", *endpoints]))), tag("tbody", *rows))
