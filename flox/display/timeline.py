"""What each endpoint did when, by the controller's clock."""

from __future__ import annotations

import bisect
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from flox.display.curves import is_drawable
from flox.display.wording import counted, natural_order
from flox.runs.cells import Row

ROUNDS_SHOWN = 10
_MOST_LANES = 30
#: A longer gap than this, with no round and no task in it, is a pause between two calls of `run`.
_LONGEST_GAP = 1.0


class Span(NamedTuple):
    """One phase of one task, as a bar of a timeline."""

    start: float
    seconds: float
    phase: str


@dataclass(frozen=True)
class Timeline:
    """Each endpoint's phases, in seconds from the start, less pauses between calls of `run`."""

    lanes: dict[str, list[Span]]
    #: Each round's number, start and end.
    rounds: list[tuple[int, float, float]]
    caption: str

    @property
    def seconds(self) -> float:
        ends = [span.start + span.seconds for spans in self.lanes.values() for span in spans]
        return max([*ends, *(end for _, _, end in self.rounds)], default=0.0)


def timeline_of(tasks: Iterable[Row], rounds: Iterable[Row], wanted: Collection[int]) -> Timeline:
    """The timeline of the rounds that are `wanted`. Of many endpoints, it keeps the slowest."""
    periods = {number: period for number, period in _periods_of(rounds).items() if number in wanted}
    by_lane = defaultdict(list)
    for task in tasks:
        # An asynchronous task is listed in the round in which it ended.
        spanned = range(task["round"] - (task.get("staleness") or 0), task["round"] + 1)
        if any(number in wanted for number in spanned) and (period := _period_of(task)):
            share = f" (share {task['share']})" if task.get("share") else ""
            by_lane[f"{task['endpoint']}{share}"].append((period, task))

    def slowness(lane: str) -> float:
        return statistics.fmean(end - start for (start, end), _ in by_lane[lane])

    names = sorted(sorted(by_lane, key=slowness)[-_MOST_LANES:], key=natural_order)
    shown = [entry for name in names for entry in by_lane[name]]
    own = [*periods.values(), *(period for period, task in shown if task["round"] in wanted)]
    if not shown or not own:
        return Timeline({}, [], "")
    clock = _RunningClock([*periods.values(), *(period for period, _ in shown)])
    origin = clock.at(min(start for start, _ in periods.values() or own))
    length = clock.at(max(end for _, end in own)) - origin
    lanes = {
        name: [
            span
            for (start, _), task in by_lane[name]
            for span in _spans(task, clock.at(start) - origin, length)
        ]
        for name in names
    }
    marks = [(n, clock.at(a) - origin, clock.at(b) - origin) for n, (a, b) in periods.items()]
    numbers = [*periods, *(task["round"] for _, task in shown if task["round"] in wanted)]
    first, last = min(numbers), max(numbers)
    caption = f"Rounds {first} to {last}" if first < last else f"Round {last}"
    if len(names) < len(by_lane):
        has_shares = any(entries[0][1].get("share") for entries in by_lane.values())
        total = counted(len(by_lane), "share" if has_shares else "endpoint")
        caption += f", the slowest {len(names)} of {total}"
    return Timeline(lanes, marks, caption)


def seconds_until(rounds: Iterable[Row]) -> dict[int, float]:
    """For each round, how long the run had been going at its end."""
    periods = _periods_of(rounds)
    clock = _RunningClock(list(periods.values()))
    return {number: clock.at(end) for number, (_, end) in periods.items()}


def _periods_of(rounds: Iterable[Row]) -> dict[int, tuple[float, float]]:
    periods, previous = {}, 0.0
    for row in rounds:
        if end := _time_of(row.get("finish_timestamp")):
            # A round's seconds may include its saving, which follows its timestamp.
            periods[row["round"]] = min(max(end - row["round_seconds"], previous), end), end
            previous = end
    return periods


def _period_of(task: Row) -> tuple[float, float] | None:
    start, end = _time_of(task.get("submit_timestamp")), _time_of(task.get("receive_timestamp"))
    return (start, max(start, end)) if start and end else None


def phases_of(task: Row) -> dict[str, float]:
    """A task's seconds, which add up to the time that it was out, whatever its endpoint claims.

    Transfer is all that is not otherwise accounted for, on the way there and back.
    """
    start, end = _period_of(task) or (0.0, 0.0)
    left = end - start

    def take(column: str) -> float:
        nonlocal left
        claimed = task.get(column)
        seconds = min(max(claimed, 0.0), left) if is_drawable(claimed) else 0.0
        left -= seconds
        return seconds

    waiting = take("queue_seconds")
    if task["status"] != "ok":
        return {"waiting": waiting, "aborted" if task["status"] == "aborted" else "failed": left}
    if task["kind"] == "evaluate":
        return {"waiting": waiting, "evaluation": left}
    training, data = take("training_runtime"), take("data_processing_runtime")
    return {"waiting": waiting, "transfer": left, "data": data, "training": training}


def _spans(task: Row, start: float, length: float) -> Iterator[Span]:
    """A task's phases, cut to what lies between 0 and `length`."""
    for phase, seconds in phases_of(task).items():
        left, right = max(start, 0), min(start + seconds, length)
        if right > left or (right == left and phase == "failed"):
            yield Span(left, right - left, phase)
        start += seconds


def _time_of(timestamp: object) -> float | None:
    try:
        return datetime.fromisoformat(str(timestamp)).timestamp()
    except ValueError:
        return None


class _RunningClock:
    """A clock that starts with the first period, and stands still between the periods."""

    def __init__(self, periods: Sequence[tuple[float, float]]) -> None:
        self._starts: list[float] = []
        self._skipped: list[float] = []
        reached = skipped = 0.0
        for start, end in sorted(periods):
            if start > reached + _LONGEST_GAP:
                skipped += start - reached
                self._starts.append(start)
                self._skipped.append(skipped)
            reached = max(reached, end)

    def at(self, moment: float) -> float:
        return moment - self._skipped[bisect.bisect_right(self._starts, moment) - 1]
