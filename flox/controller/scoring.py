"""Scoring a round's model, on the controller and at the endpoints."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace

from flox.controller.dispatch.exchange import Exchange
from flox.controller.queries.evaluation import gathering_for, score_at_endpoints
from flox.controller.records.failure_log import FailureLog
from flox.controller.setup.federation import Federation
from flox.core.state_versions import Upkeep
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint


class RoundScorer:
    """Gives a run's `test_*` and `eval_*` columns. Its tasks go out beside those of `training`."""

    def __init__(
        self, federation: Federation, training: Exchange, failures: FailureLog, total_rounds: int
    ) -> None:
        self._federation = federation
        self._exchange = replace(training, beside=training)
        self._gather = gathering_for(federation, will_repeat=True)
        self._failures = failures
        self._total_rounds = total_rounds

    def has_work(self, done: Checkpoint) -> bool:
        """Whether anybody scores the model under the config of that round."""
        return bool(self._federation.evaluator or self._federation.evaluating(done.config))

    def score(
        self, done: Checkpoint, tasks: list[Row], upkeep: Mapping[str, Upkeep] | None = None
    ) -> tuple[Row, Checkpoint]:
        """The columns for rounds.csv, and `done` with the state that was saved under `upkeep`.

        The rows of the tasks that it takes are added to `tasks`.
        """
        if not self.has_work(done):
            return {}, done
        federation, start = self._federation, time.perf_counter()
        columns = federation.scores(done, self._total_rounds)
        if members := federation.evaluating(done.config):
            scores = score_at_endpoints(
                federation, self._exchange, members, done, self._total_rounds, self._gather, upkeep
            )
            self._failures.of_evaluation(done.round, scores)
            tasks += scores.tasks
            columns |= scores.round_columns()
            done = replace(done, endpoint_states=done.endpoint_states | scores.state_versions)
        return {**columns, "evaluation_seconds": time.perf_counter() - start}, done
