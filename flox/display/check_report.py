"""The result of `Controller.check`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from flox.display import palette
from flox.display.policy_sentences import sentences, short_rules
from flox.display.tables import as_text, grouped, text_table
from flox.display.wording import counted, duration, shortened, size, some_of
from flox.runs.cells import Row, one_line

if TYPE_CHECKING:
    from rich.console import RenderableType

_HEADINGS = ["endpoint", "machine", "versions", "data", "weights", "state"]
_MOST_IN_HTML = 30


class CheckReport:
    """What `Controller.check` found at each endpoint. It prints as a table, and is true if `ok`.

    Args:
        rows: A dict for each endpoint, with its `problem` if any, its machine, data and policy.
        warnings: What deserves a look, but would not stop a run.
        advice: What would make a run cheaper.
    """

    def __init__(self, rows: list[Row], warnings: list[str], advice: Sequence[str] = ()) -> None:
        self.rows = rows
        self.warnings = warnings
        self.advice = list(advice)

    @property
    def ok(self) -> bool:
        """Whether every endpoint is ready."""
        return all(row["ok"] for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return as_text(self)

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        from rich.text import Text

        yield text_table(_HEADINGS, map(_cells, self.rows), separate_rows=True)
        for rules, subject in _alike(self.rows, lambda row: tuple(short_rules(row["policy"]))):
            # A column would not fit a terminal.
            yield Text(one_line(f"{subject} has a site policy. {'; '.join(rules)}"))
        for note in _policy_notes(self.rows):
            yield Text(one_line(note))
        for problem in _problems(self.rows):
            yield Text(one_line(problem), style="red")
        for warning in self.warnings:
            yield Text(one_line(f"warning: {warning}"), style="yellow")
        for advice in self.advice:
            yield Text(one_line(f"advice: {advice}"))
        yield Text(self._verdict())

    def _repr_html_(self) -> str:
        from flox.display.html import markup

        def html_cells(row: Row) -> list[str]:
            cells = [
                *_cells(row),
                short_rules(row["policy"]) or ["none" if row["reachable"] else ""],
            ]
            (name, state, *more), *others = ([shortened(line, 200) for line in c] for c in cells)
            state = markup.coloured(state, palette.GREEN if row["ok"] else palette.RED)
            return list(map(markup.lines, [[markup.tag("b", name), state, *more], *others]))

        rows, verdict = self.rows, self._verdict()
        if len(rows) > _MOST_IN_HTML:
            rows = sorted(rows, key=lambda row: (row["ok"], not row["policy"]))[:_MOST_IN_HTML]
            verdict += f" The table has {_MOST_IN_HTML}, problems first; .rows has all."
        return markup.output(
            markup.table([*_HEADINGS, "policy"], map(html_cells, rows)),
            *(markup.paragraph(problem, colour=palette.RED) for problem in _problems(rows)),
            *(markup.paragraph(f"warning: {w}", colour=palette.ORANGE) for w in self.warnings),
            *map(
                markup.paragraph,
                [*_policy_notes(rows), *(f"advice: {a}" for a in self.advice), verdict],
            ),
        )

    def _verdict(self) -> str:
        total = counted(len(self.rows), "endpoint")
        failed = sum(not row["ok"] for row in self.rows)
        return f"{failed} of {total} not ready." if failed else f"{total} ready."


def _problems(rows: list[Row]) -> Iterator[str]:
    failed = [row for row in rows if not row["ok"]]
    for (problem,), subject in _alike(failed, lambda row: (str(row["problem"]),)):
        yield f"{subject}: {problem}"


def _policy_notes(rows: list[Row]) -> Iterator[str]:
    """What the policies mean for a study."""
    for told, subject in _alike(rows, lambda row: tuple(sentences(row["policy"]))):
        yield f"{subject} {' It '.join(told)}"


def _alike(
    rows: list[Row], remarks: Callable[[Row], tuple[str, ...]]
) -> Iterator[tuple[tuple[str, ...], str]]:
    """What there is to say, once for all the endpoints that it is true of, and who those are."""
    for said, names in grouped((remarks(row), repr(row["endpoint"])) for row in rows).items():
        if said:
            subject = "endpoint" if len(names) == 1 else "each of the endpoints"
            yield said, f"{subject} {some_of(names, 10)}"


def _cells(row: Row) -> list[list[str]]:
    def shown(column: str, form: Callable[[Any], str] = str) -> list[str]:
        try:
            return [] if row[column] is None else [form(row[column])]
        except (TypeError, ValueError):  # These come from the endpoint, and may be anything.
            return [str(row[column])]

    verdict = "ready" if row["ok"] else "PROBLEM" if row["reachable"] else "UNREACHABLE"
    return [
        [row["endpoint"], verdict, *shown("round_trip_seconds", lambda s: f"ping {duration(s)}")],
        [
            *shown("host"),
            *shown("cores", lambda cores: counted(cores, "core")),
            *shown("memory", size),
            *shown("gpu"),
        ],
        [
            *shown("python", "Python {}".format),
            *shown("numpy", "NumPy {}".format),
            *shown("flox", "flox {}".format),
        ],
        [*shown("samples_count", lambda rows: counted(rows, "row")), *shown("data")],
        [
            *shown("transfer"),
            *shown("requests_per_round", lambda count: counted(count, "request")),
            *shown("seconds_per_round", lambda s: f"{duration(s)} a round"),
        ],
        shown("state_shared", lambda shared: "shared" if shared else "NOT shared"),
    ]
