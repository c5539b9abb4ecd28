"""One model's scores on the endpoints' own test data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from flox.controller.dispatch.attempt import Attempt
from flox.controller.records.pooled_scores import PooledScores
from flox.controller.records.task_rows import task_row
from flox.controller.setup.federation import Federation
from flox.display.wording import some_of
from flox.runs.cells import Row, column_name, one_line


class EndpointScores:
    """The scores of each endpoint, their pooled values, and the rows of the tasks."""

    def __init__(self, round_number: int, federation: Federation) -> None:
        self.tasks: list[Row] = []
        self.failed: list[Attempt] = []
        #: For each endpoint that answered: the scores that it gave, and its `samples_count`.
        self.by_endpoint: dict[str, dict[str, Any]] = {}
        #: The versions of endpoint state that the tasks saved.
        self.state_versions: dict[str, str] = {}
        #: Under secure aggregation: the pooled scores, or else why there are none.
        self.summed: Row = {}
        self.fault = ""
        self._round = round_number
        self._federation = federation
        self._scores = PooledScores(federation.trainer)

    def add(self, attempt: Attempt) -> None:
        """Take an attempt in. If its counts are unusable, raise `WeightsError` instead."""
        is_readable = attempt.reply.status == "ok" and attempt.value is not None
        summary = self._take(attempt) if is_readable else {}
        if attempt.reply.status != "ok":
            self.failed.append(attempt)
        elif attempt.task.request.state_upkeep and attempt.reply.state_version:
            self.state_versions[attempt.member.name] = attempt.reply.state_version
        self.tasks.append(task_row(self._round, attempt) | _as_columns(summary))

    def add_failures(self, calls: Iterable[Attempt]) -> None:
        """Record calls for keys that failed."""
        self.tasks += (task_row(self._round, call) for call in calls)

    def faults(self) -> str:
        """Why each endpoint that gave no scores did not, in one line."""
        told = [
            f"endpoint {a.member.name!r} gave no scores ({a.reply.status}): {a.reply.error}"
            for a in self.failed
            if not a.retried
        ]
        return one_line(some_of([*filter(None, [self.fault]), *told], 5, "; "))

    def round_columns(self) -> Row:
        return _as_columns(self.summed or self._scores.result() | self._scores.totals())

    def _take(self, attempt: Attempt) -> dict[str, Any]:
        evaluation, name, count = attempt.value, attempt.member.name, attempt.value.samples_count
        summarize = self._scores.partial_summary if attempt.withholds else self._scores.summary
        summary = summarize(evaluation)
        self.by_endpoint[name] = {
            **evaluation.metrics,
            **summary,
            "samples_count": count,
        }
        share = Fraction(self._federation.capped(attempt.member, count), count)
        self._scores.add(evaluation, share, endpoint=name, withholds=attempt.withholds)
        return summary


def _as_columns(scores: Mapping[str, Any]) -> Row:
    return {column_name("eval_", name): value for name, value in scores.items()}
