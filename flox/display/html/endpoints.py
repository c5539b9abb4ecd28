"""The parts of the report that go endpoint by endpoint: times, hardware and failures."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from flox.display import palette
from flox.display.curves import is_drawable
from flox.display.html.markup import Html, bar, coloured, legend, paragraph, table, tag
from flox.display.timeline import phases_of
from flox.display.wording import (
    counted,
    duration,
    natural_order,
    number,
    short_name,
    shortened,
    size,
    some_of,
)
from flox.runs.cells import Row

MOST_ROWS = 30
_PHASES = ("waiting", "transfer", "data", "training")
_HARDWARE = {
    "host": "endpoint_platform_name",
    "processor": "endpoint_architecture",
    "cores": "endpoint_available_cores",
    "memory": "endpoint_available_memory",
    "GPU": "endpoint_gpu",
    "Python": "endpoint_python_version",
    "NumPy": "endpoint_numpy_version",
    "flox": "endpoint_flox_version",
}


def times(tasks: Sequence[Row], whole_rounds: range) -> Iterator[Html]:
    """Where the time of each endpoint's usual task goes, the slowest first."""
    updates = _updates(tasks)
    if not updates:
        return
    medians = {}
    for name, done in updates.items():
        phases = list(map(phases_of, done))
        medians[name] = [statistics.median(task[phase] for task in phases) for phase in _PHASES]
    slowest = sorted(medians, key=lambda name: -sum(medians[name]))[:MOST_ROWS]
    longest = sum(medians[slowest[0]]) or 1
    colours = [palette.PHASES[phase] for phase in _PHASES]

    def cells(name: str) -> list[str]:
        shares = (seconds / longest for seconds in medians[name])
        stack = bar(zip(shares, colours, strict=True), height=10, track=False)
        return [
            short_name(name, 60),
            number(len(updates[name])),
            number(updates[name][-1].get("samples_count")),
            *map(duration, medians[name]),
            tag("div", stack, style="width:260px"),
        ]

    if verdict := _last_to_finish(tasks, whole_rounds):
        yield verdict
    which = f" The slowest {len(slowest)} of {len(medians):,}." if len(medians) > MOST_ROWS else ""
    yield paragraph(f"Median times of a task.{which}", colour=palette.GREY)
    keys = [legend([entry]) for entry in zip(_PHASES, colours, strict=True)]
    yield table(
        ["endpoint", "updates", "rows", *keys, ""], map(cells, slowest), numbers=range(1, 7)
    )


def _last_to_finish(tasks: Sequence[Row], rounds: range) -> Html | None:
    """None for one endpoint, and for asynchronous rounds, which wait for nobody."""
    trained = [task for task in tasks if task["kind"] == "train" and task["round"] in rounds]
    is_alone = len({task["endpoint"] for task in trained}) < 2
    if is_alone or any(task.get("staleness") is not None for task in trained):
        return None
    by_arrival = sorted(trained, key=lambda task: str(task["receive_timestamp"]))
    last_in = {task["round"]: task["endpoint"] for task in by_arrival}
    ((name, count),) = Counter(last_in.values()).most_common(1)
    if 2 * count <= len(last_in):
        return paragraph("No one endpoint was the last to finish in most rounds.")
    total = counted(len(last_in), "round")
    return paragraph(tag("b", name), f" was the last to finish in {count:,} of {total}.")


def hardware(tasks: Sequence[Row]) -> Iterator[Html]:
    """Endpoints on the same machine share a row."""
    alike = defaultdict(list)
    for name, done in _updates(tasks).items():
        alike[tuple(done[-1].get(column) for column in _HARDWARE.values())].append(name)
    rows = [
        [some_names(names), *map(_fact, _HARDWARE, facts)]
        for facts, names in sorted(alike.items(), key=lambda item: natural_order(item[1][0]))
    ]
    if rows:
        yield table(["endpoints", *_HARDWARE], rows[:MOST_ROWS], numbers=[3, 4])
        yield from left_out(len(rows), "machine", "tasks.csv")


def failures(failed: Iterable[Row]) -> Iterator[Html]:
    """Failures with the same cause share a row, and the most frequent come first."""
    alike = defaultdict(list)
    for task in failed:
        alike[task["status"], task["kind"], task["error"] or ""].append(task)
    rows = [
        [
            some_names({task["endpoint"] for task in tasks}),
            coloured(f"{status}{' in evaluation' * (kind == 'evaluate')}", palette.RED),
            number(len(tasks)),
            some_of([str(n) for n in sorted({task["round"] for task in tasks})], 5),
            tag("div", shortened(error, 600), style="overflow-wrap:anywhere;min-width:240px"),
        ]
        for (status, kind, error), tasks in _most_frequent(alike)
    ]
    yield table(["endpoints", "status", "tasks", "in rounds", "cause"], rows, numbers=[2])
    yield from left_out(len(alike), "cause", "errors.log")


def left_out(count: int, noun: str, file: str) -> Iterator[Html]:
    if count > MOST_ROWS:
        more = counted(count - MOST_ROWS, f"more {noun}")
        yield paragraph(f"{more}: see {file}.", colour=palette.GREY)


def _most_frequent(
    groups: dict[tuple[str, str, str], list[Row]],
) -> list[tuple[tuple[str, str, str], list[Row]]]:
    return sorted(groups.items(), key=lambda group: -len(group[1]))[:MOST_ROWS]


def _updates(tasks: Iterable[Row]) -> dict[str, list[Row]]:
    by_endpoint = defaultdict(list)
    for task in tasks:
        if (task["kind"], task["status"]) == ("train", "ok"):
            by_endpoint[task["endpoint"]].append(task)
    return by_endpoint


def some_names(names: Iterable[str]) -> str:
    return some_of([short_name(name, 60) for name in sorted(names, key=natural_order)], 4)


def _fact(heading: str, value: object) -> str:
    return (
        size(value) if heading == "memory" and is_drawable(value) else shortened(number(value), 60)
    )
