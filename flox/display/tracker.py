"""The state of a run, which the controller writes and views read from threads of their own."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from flox.display.curves import Curves
from flox.display.watcher import Slot, Watcher
from flox.display.wording import duration, scores, some_of
from flox.runs.cells import Row, one_line

Ending: TypeAlias = Literal["finished", "stopped", "failed"]

#: Of an endpoint's tasks, the one whose state comes first here speaks for it.
STATES = ("failed", "training", "evaluating", "waiting", "stopped", "done", "idle")
_URGENCY = {"training": 0, "evaluating": 0, "waiting": 1}
_OPEN = ("waiting", "running")


class _News(NamedTuple):
    state: str
    detail: str
    #: When the task began to wait, or to run.
    since: float
    heard: float


class _Failure(NamedTuple):
    rounds: int
    last_round: int
    status: str
    error: str


class Standing(NamedTuple):
    """How an endpoint is doing. `seconds` is how long its task has waited or run, or did."""

    endpoint: str
    state: str
    seconds: float | None
    note: str
    has_failed: bool


class RunTracker(Watcher):
    """Taking news costs a dict's update. All the sorting is left to whoever draws."""

    def __init__(
        self,
        endpoints: Iterable[str] = (),
        rounds_done: int = 0,
        total_rounds: int = 0,
        history: Sequence[Row] = (),
    ) -> None:
        self.total_rounds = max(total_rounds, rounds_done)
        self.rounds_done = rounds_done
        self.round = min(rounds_done + 1, self.total_rounds)
        self.last_row: Row = history[-1] if history else {}
        self.curves = Curves(history)
        self.first_words = ""
        self.last_words: Sequence[str] = ()
        self.warnings: list[str] = []
        self.ending: Ending | None = None
        #: Called with each finished round's row, in the thread that has saved it.
        self.listeners: list[Callable[[Row], None]] = []
        self.round_start = self._start = self._last_finish = time.monotonic()
        self._end: float | None = None
        self._rounds_before = self.rounds_done
        self._endpoints = list(endpoints)
        self._tasks: dict[Slot, _News] = {}
        self._failures: dict[str, _Failure] = {}

    def round_started(self, number: int) -> None:
        self.round, self.round_start = number, time.monotonic()

    def task_changed(self, slot: Slot, state: str, detail: str = "") -> None:
        now, before = time.monotonic(), self._tasks.get(slot)
        if before is None or (state in _OPEN and state != before.state):
            self._tasks[slot] = _News(state, detail, now, now)
        elif before.state in _OPEN:
            self._tasks[slot] = _News(state, detail, before.since, now)
        else:  # An update that came in time is rejected.
            self._tasks[slot] = before._replace(state=state, detail=detail)
        if _state_of(slot, state) == "failed":
            earlier = self._failures.get(slot.endpoint)
            rounds = earlier.rounds + (earlier.last_round != self.round) if earlier else 1
            status = state + " in evaluation" * (slot.kind == "evaluate")
            self._failures[slot.endpoint] = _Failure(rounds, self.round, status, detail)

    def round_finished(self, row: Row) -> None:
        self.curves.add(row)
        self._last_finish = time.monotonic()
        self.rounds_done, self.last_row = row["round"], row
        for listener in list(self.listeners):
            listener(row)

    def round_scored(self, scores: Row) -> None:
        self.curves.add({"round": self.rounds_done, **scores})
        self.last_row = self.last_row | scores

    def run_ended(self, ending: Ending, last_words: Sequence[str]) -> None:
        self._end, self.last_words, self.ending = time.monotonic(), last_words, ending

    @property
    def current_round(self) -> int:
        """The round that is under way, or after the end the last that was finished."""
        return self.rounds_done if self.ending else self.round

    @property
    def scores(self) -> list[str]:
        return scores(self.last_row)

    def pace(self) -> str:
        """The time so far, and a guess at the rest."""
        elapsed = (self._end or time.monotonic()) - self._start
        played = self.rounds_done - self._rounds_before
        if self.ending or played < 2:
            return duration(elapsed) if played or not self.ending else ""
        left = (self._last_finish - self._start) / played * (self.total_rounds - self.rounds_done)
        return duration(elapsed) + (f", about {duration(left)} left" if left >= 1 else "")

    def standings(self, most: int) -> tuple[list[Standing], dict[str, int]]:
        """Up to `most` endpoints, and how many of all are in each state.

        If not all fit, those that failed and those that have been busy longest share the places.
        """
        now, tasks = time.monotonic(), defaultdict(list)
        for slot, news in self._tasks.copy().items():
            tasks[slot.endpoint].append((slot, news))
        everyone = [self._standing(name, tasks.get(name, []), now) for name in self._endpoints]
        counts = Counter(standing.state for standing in everyone)
        if len(everyone) > most:
            everyone.sort(key=lambda one: (_URGENCY.get(one.state, 2), -(one.seconds or 0)))
            failed = [one for one in everyone if one.has_failed][: most // 2]
            everyone = failed + [one for one in everyone[:most] if one not in failed]
        return everyone[:most], {state: counts[state] for state in STATES if counts[state]}

    def holding_up(self) -> str:
        """Whom the round is waiting for, and why. Empty if nobody."""
        tasks = [(slot, news) for slot, news in self._tasks.copy().items() if news.state in _OPEN]
        named: dict[str, str] = {}
        # Those with something to say come first: they may never start.
        for slot, news in sorted(tasks, key=lambda task: not task[1].detail):
            named.setdefault(slot.endpoint, f"{slot.endpoint} ({news.detail or news.state})")
        return one_line(f"waiting for {some_of(list(named.values()))}") if named else ""

    def _standing(self, name: str, tasks: list[tuple[Slot, _News]], now: float) -> Standing:
        if not tasks:
            return Standing(name, "idle", None, "", has_failed=False)
        # An evaluation that has ended is old news once training has gone on.
        newest = max(news.since for _, news in tasks)
        current = [
            (_state_of(slot, news.state), news)
            for slot, news in tasks
            if slot.kind == "train"
            or news.state in _OPEN
            or (news.state != "ok" and news.since == newest)
        ] or [("done", tasks[0][1])]
        state, news = min(current, key=lambda task: (STATES.index(task[0]), task[1].since))
        notes = [news.detail] if news.state in _OPEN and news.detail else []
        if (shares := max(slot.share for slot, _ in tasks)) and state != "done":
            done = sum(slot.kind == "train" and news.state == "ok" for slot, news in tasks)
            notes.append(f"{done} of {shares + 1} shares done")
        if failure := self._failures.get(name):
            notes.append(_told(failure, is_current=state == "failed"))
        seconds = (now if news.state in _OPEN else news.heard) - news.since
        return Standing(name, state, seconds, "; ".join(notes), has_failed=failure is not None)


def _state_of(slot: Slot, state: str) -> str:
    if state == "running":
        return "evaluating" if slot.kind == "evaluate" else "training"
    return {"waiting": "waiting", "ok": "done", "aborted": "stopped"}.get(state, "failed")


def _told(failure: _Failure, *, is_current: bool) -> str:
    rounds, last_round, status, error = failure
    if rounds > 1:
        return f"failed in {rounds:,} rounds (last: round {last_round}, {status}): {error}"
    return (
        f"{status}: {error}" if is_current else f"failed in round {last_round} ({status}): {error}"
    )
