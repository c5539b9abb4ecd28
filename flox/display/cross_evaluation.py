"""The result of `Controller.cross_evaluate`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from flox.core.errors import SettingsError, suggest
from flox.display import palette
from flox.display.curves import is_drawable
from flox.display.tables import as_text, wrapped_tables
from flox.display.withheld import ADVICE, who_withholds, withholding
from flox.display.wording import number, short_name, shortened
from flox.runs.cells import Row, one_line

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderableType

_NOT_METRICS = (
    "round",
    "model",
    "endpoint",
    "status",
    "error",
    "samples_count",
    "metrics_withheld",
)
_SHOWN_FIRST = ("accuracy", "f1", "loss")
_MOST_SITES = 30
_MOST_PROBLEMS = 10


class CrossEvaluation:
    """The scores of each model on each endpoint's test data. It prints as a table.

    Args:
        rows: A dict for each model and endpoint, with the task's `status` and the metrics.
        missing: The endpoints whose local model could not be fetched, each with the reason.
    """

    def __init__(self, rows: list[Row], missing: dict[str, str]) -> None:
        self.rows = rows
        self.missing = missing

    def matrix(self, metric: str) -> dict[str, dict[str, Any]]:
        """One metric's scores as `[model][endpoint]`, with None where an endpoint gave none.

        Args:
            metric: The name of a metric that the endpoints reported, such as "accuracy".
        """
        if metric not in (known := self._metrics()):
            hints = [suggest(metric, known)] if known else self._withheld()
            raise SettingsError(". ".join([f"no endpoint reported {metric!r}", *hints]))
        matrix: dict[str, dict[str, Any]] = {}
        for row in self.rows:
            matrix.setdefault(row["model"], {})[row["endpoint"]] = row.get(metric)
        return matrix

    def __repr__(self) -> str:
        return as_text(self)

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        from rich.text import Text

        if metric := self.main_metric():
            matrix, which = self._excerpt(metric)
            yield Text(one_line(f"{metric} of each model on each endpoint's test data{which}"))
            headings = ["model", *(short_name(name, 24) for name in next(iter(matrix.values())))]
            rows = [
                [short_name(model, 24), *(shortened(number(v), 12) for v in scores.values())]
                for model, scores in matrix.items()
            ]
            yield from wrapped_tables(headings, rows, options.max_width)
        for problem in self._problems():
            yield Text(one_line(problem), style="yellow")

    def _repr_html_(self) -> str:
        from flox.display.html.markup import output, paragraph, tag
        from flox.display.html.results import heat_map

        problems = [paragraph(text, colour=palette.ORANGE) for text in self._problems()]
        if not (metric := self.main_metric()):
            return output(*problems)
        matrix, which = self._excerpt(metric)
        caption = f" of each model (rows) on each endpoint's test data (columns){which}"
        return output(paragraph(tag("b", metric), caption), heat_map(metric, matrix), *problems)

    def main_metric(self) -> str | None:
        """The metric that is shown by default. None if no endpoint gave a score."""
        known = self._metrics()
        ranked = [name for name in (*_SHOWN_FIRST, *known) if name in known]
        numeric = (name for name in ranked if any(is_drawable(row.get(name)) for row in self.rows))
        return next(numeric, ranked[0] if ranked else None)

    def _problems(self) -> list[str]:
        failures = (
            f"endpoint {row['endpoint']!r} gave no scores ({row['status']}): {row['error']}"
            for row in self.rows
            if row["status"] != "ok"
        )
        problems = list(dict.fromkeys([*self._withheld(), *self.missing.values(), *failures]))
        more = len(problems) - _MOST_PROBLEMS
        return problems[:_MOST_PROBLEMS] + [f"And {more:,} more."] * (more > 0)

    def _withheld(self) -> list[str]:
        names = withholding(self.rows)
        return [f"{who_withholds(names)}. {ADVICE}"] if names else []

    def _excerpt(self, metric: str) -> tuple[dict[str, dict[str, Any]], str]:
        """As much of the matrix as a table can hold, and words for that if it is not all."""
        matrix = self.matrix(metric)
        endpoints = list(next(iter(matrix.values())))
        shown = {
            model: {endpoint: scores.get(endpoint) for endpoint in endpoints[:_MOST_SITES]}
            for model, scores in islice(matrix.items(), _MOST_SITES + 1)
        }
        which = f", for the first {_MOST_SITES} of {len(endpoints):,} endpoints"
        return shown, which * (len(endpoints) > _MOST_SITES)

    def _metrics(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if name not in _NOT_METRICS]
