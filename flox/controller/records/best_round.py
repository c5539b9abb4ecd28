"""Which round is the best so far, where not every endpoint scores every round."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, TypeAlias

from flox.core.arguments import is_finite_number
from flox.core.errors import SettingsError
from flox.display.curves import lower_is_better, source_of
from flox.runs.cells import Row

#: An endpoint has left when it has missed this many scored rounds in a row.
LEFT_AFTER = 5
#: A round is compared with the best if it lacks no more than this share of that one's rows.
MOST_LACKING = 0.1

_TASK_KINDS = {"train": "train", "eval": "evaluate"}

#: For each endpoint that was asked: its rows and its own score, or None if it gave nothing.
ScoresByEndpoint: TypeAlias = dict[Hashable, tuple[int, Any] | None]


@dataclass(frozen=True)
class _Scored:
    row: Row
    value: float
    asked: Set[Hashable]
    endpoints: Mapping[Hashable, tuple[int, Any]]

    def scores(self) -> dict[Hashable, float]:
        return {name: s for name, (_, s) in self.endpoints.items() if is_finite_number(s)}

    def covers(self, other: _Scored, excused: Set[Hashable] = frozenset()) -> bool:
        rows = {name: n for name, (n, _) in other.endpoints.items() if name not in excused}
        lacking = sum(n for name, n in rows.items() if name not in self.endpoints)
        return lacking <= MOST_LACKING * sum(rows.values())


class BestRound:
    """Follows one column of rounds.csv. Only scores on the same endpoints are compared."""

    def __init__(self, metric: str, mode: str | None, min_delta: float = 0.0) -> None:
        if mode not in (None, "min", "max"):
            raise SettingsError(f"mode must be 'min' or 'max', not {mode!r}")
        self.metric = str(metric)
        minimizes = mode == "min" if mode else lower_is_better(self.metric)
        self._sign = -1 if minimizes else 1
        self._min_delta = min_delta
        self._kind = _TASK_KINDS.get(source_of(self.metric))
        self.restart([], {})

    @property
    def row(self) -> Row | None:
        return self._best.row if self._best else None

    @property
    def reserve(self) -> Row | None:
        """The best round before some endpoints left, which counts again if they come back."""
        return self._reserve.row if self._reserve else None

    def endpoint_scores(self, tasks: Iterable[Row]) -> dict[int, ScoresByEndpoint]:
        """For each round, what the metric rests on according to these rows of tasks.csv."""
        rounds: dict[int, ScoresByEndpoint] = defaultdict(dict)
        for task in tasks if self._kind else ():
            if task.get("kind") == self._kind:
                scores, name = rounds[task["round"]], (task["endpoint"], task.get("share"))
                scores.setdefault(name, None)
                is_withheld = task.get("metrics_withheld") and task.get(self.metric) is None
                if task["status"] == "ok" and not is_withheld:
                    scores[name] = (
                        task.get("samples_count") or 1,
                        task.get(self.metric),
                    )  # A masked task has neither.
        return rounds

    def restart(self, rounds: Iterable[Row], scores: Mapping[int, ScoresByEndpoint]) -> None:
        self.compared_since = 0
        self._best: _Scored | None = None
        self._reserve: _Scored | None = None
        self._recent: deque[Set[Hashable]] = deque(maxlen=LEFT_AFTER)
        for row in rounds:
            self.see(row, scores)

    def see(self, row: Row, scores: Mapping[int, ScoresByEndpoint]) -> None:
        value = row.get(self.metric)
        if not isinstance(value, int | float):
            return
        if not self._sign * value > -math.inf:
            self.compared_since += 1
            return
        asked = scores.get(row["round"], {})
        endpoints = {
            name: given for name, given in asked.items() if given and not _is_nan(given[1])
        }
        new = _Scored(row, value, asked.keys(), endpoints)
        self._recent.append(endpoints.keys())
        if self._reserve and self._best and not self._best.covers(new):
            self._best, self._reserve = self._reserve, None
        gain = self._gain(new, self._best) if self._best else math.inf
        if gain is None:
            return
        if gain <= self._min_delta:
            self.compared_since += 1
            return
        if self._best and not self._is_sampled(new, self._best) and not new.covers(self._best):
            self._reserve = self._reserve or self._best
        self._best, self.compared_since = new, 0

    def _gain(self, new: _Scored, best: _Scored) -> float | None:
        """By how much `new` is better, or None if the two cannot be compared."""
        if new.endpoints.keys() == best.endpoints.keys() or self._is_sampled(new, best):
            return self._sign * (new.value - best.value) if new.value != best.value else 0
        if not new.covers(best, excused=set(best.endpoints).difference(*self._recent)):
            return None
        if not best.covers(new):
            return math.inf  # The first score on more endpoints sets the mark.
        now, before = new.scores(), best.scores()
        rows = {name: new.endpoints[name][0] for name in now if name in before}
        change = sum(n * (now[name] - before[name]) for name, n in rows.items())
        return self._sign * change / sum(rows.values()) if rows else None

    def _is_sampled(self, new: _Scored, best: _Scored) -> bool:
        """Whether a selector or the schedule chose who trains, so that no two rounds are alike."""
        return self._kind == "train" and new.asked != best.asked


def _is_nan(score: object) -> bool:
    return isinstance(score, float) and math.isnan(score)
