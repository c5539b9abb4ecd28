"""Choosing the endpoints that teach the most in the least time (Lai et al., "Oort", 2021)."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flox.core.arguments import is_finite_number, real_number, whole_number
from flox.core.errors import SettingsError
from flox.core.seeds import shuffled
from flox.strategies.selectors.base import LearningSelector, SelectorState

#: Utilities are capped at this quantile, so that one corrupt data set cannot claim every round.
_CLIP = 0.95
#: An endpoint competes for a place if its score is at least this share of the last place's.
_CONFIDENCE = 0.95
#: The state is JSON, which has no infinity.
_MOST_UTILITY = 1e300


class OortSelector(LearningSelector):
    """Picks the endpoints whose data teaches the most in the least time.

    Args:
        count: How many it picks in each round.
        exploration: The share of the places that goes to those that were absent longest.
        penalty: An endpoint that takes t seconds, more than `target_seconds`, has its score
            multiplied by (target_seconds / t) ** penalty.
        target_seconds: By default, the median of the endpoints' times.
    """

    def __init__(
        self,
        count: int,
        *,
        exploration: float = 0.2,
        penalty: float = 2.0,
        target_seconds: float | None = None,
    ) -> None:
        self.count = whole_number("count", count)
        self.exploration = real_number("exploration", exploration, minimum=0)
        if self.exploration > 1:
            raise SettingsError(f"exploration must be a share from 0 to 1, not {exploration}")
        self.penalty = real_number("penalty", penalty, minimum=0)
        self.target_seconds = target_seconds
        if target_seconds is not None:
            self.target_seconds = real_number("target_seconds", target_seconds, above=0)

    @property
    def max_endpoints(self) -> int:
        """The most endpoints that a round has."""
        return self.count

    def select(self, endpoints: Sequence[str], seed: int, state: SelectorState) -> Sequence[str]:
        rng, names = np.random.default_rng(seed), shuffled(endpoints, seed)
        known = {name: state[name] for name in names if name in state}
        # Rounded at random, so that even a count of 1 explores now and then.
        explorers = math.floor(self.exploration * self.count + rng.random())
        # As in the paper, exploring comes first while little is known.
        if len(known) < len(names):
            explorers = max(explorers, min(len(names) - len(known), math.ceil(self.count / 2)))
        chosen = _draw(self._scores(known), self.count - explorers, rng)
        others = [name for name in names if name not in chosen]
        others.sort(key=lambda name: known[name]["round"] if name in known else 0)
        return [*chosen, *others][: self.count]

    def learn(self, tasks: Sequence[Mapping[str, Any]], state: SelectorState) -> SelectorState:
        by_endpoint, state = defaultdict(list), dict(state)
        for task in tasks:
            by_endpoint[task["endpoint"]].append(task)
        for name, own in by_endpoint.items():
            record = state.get(name, {"utility": 0.0, "seconds": None, "failures": 0})
            if good := [task for task in own if task["status"] == "ok"]:
                record = {
                    "utility": _total_utility(good),
                    "rows": sum(task["samples_count"] for task in good),
                    "seconds": max(map(_seconds, good)),
                    "failures": 0,
                }
            else:
                record = {**record, "failures": record["failures"] + 1}
            state[name] = {**record, "round": own[-1]["round"]}
        return state

    def _scores(self, known: SelectorState) -> dict[str, float]:
        heard = {name: record for name, record in known.items() if record["seconds"] is not None}
        if not heard:
            return {}
        now = max(record["round"] for record in known.values()) + 1
        utilities = _utilities(heard)
        cap = float(np.quantile(list(utilities.values()), _CLIP))
        target = self.target_seconds or statistics.median(r["seconds"] for r in heard.values())
        scores = {}
        for name, record in heard.items():
            utility = min(utilities[name], cap) / cap if cap else 0.0
            uncertainty = math.sqrt(0.1 * math.log(now) / record["round"])
            speed = (
                (target / record["seconds"]) ** self.penalty if record["seconds"] > target else 1
            )
            scores[name] = (utility + uncertainty) * speed * 0.5 ** record["failures"]
        return scores


def _draw(scores: dict[str, float], count: int, rng: np.random.Generator) -> dict[str, None]:
    """Up to `count` of the leaders, each with a chance in proportion to its score."""
    if count < 1 or not scores:
        return {}
    bar = _CONFIDENCE * sorted(scores.values(), reverse=True)[:count][-1]
    # The first to arrive in a race of exponential clocks are such a sample.
    clocks = {name: rng.exponential() / s for name, s in scores.items() if s >= bar and s > 0}
    return dict.fromkeys(sorted(clocks, key=clocks.__getitem__)[:count])


def _utilities(records: SelectorState) -> dict[str, float]:
    """Each endpoint's utility. One that withholds its loss is taken to be typical, row for row."""
    known = [r for r in records.values() if r["utility"] is not None and r.get("rows")]
    typical = statistics.median([r["utility"] / r["rows"] for r in known] or [1.0])
    return {
        name: min(typical * r["rows"], _MOST_UTILITY) if r["utility"] is None else r["utility"]
        for name, r in records.items()
    }


def _total_utility(tasks: Sequence[Mapping[str, Any]]) -> float | None:
    """The utility of one endpoint's tasks in a round, or None if it withheld their losses."""
    for task in tasks:
        scores = task.get("train_statistical_utility"), task.get("train_loss")
        if task.get("metrics_withheld") and not any(map(is_finite_number, scores)):
            return None
    return min(sum(map(_utility, tasks)), _MOST_UTILITY)


def _utility(task: Mapping[str, Any]) -> float:
    """What the trainer reports, or else the nearest thing that it does."""
    if is_finite_number(utility := task.get("train_statistical_utility")):
        return max(float(utility), 0.0)
    loss = task.get("train_loss")
    return float(task["samples_count"]) * (abs(float(loss)) if is_finite_number(loss) else 1.0)


def _seconds(task: Mapping[str, Any]) -> float:
    """The task's time without the queue, which says more of others' tasks than of this one."""
    parts = (task.get("task_runtime"), task.get("transfer_seconds"))
    return max(sum(float(part) for part in parts if is_finite_number(part)), 0.0)
