"""A round's updates, gathered as one masked sum."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import closing

from flox.controller.dispatch.exchange import Exchange
from flox.controller.records.task_rows import task_row
from flox.controller.roster import Member
from flox.controller.round import Round
from flox.controller.secure.scores import pooled_scores
from flox.controller.secure.summation import Summation
from flox.controller.setup.federation import Federation
from flox.core.errors import warn
from flox.core.trainer import Update


class MaskedTraining:
    """Takes the place of the schedule's runner in one call of `run`."""

    def __init__(self, federation: Federation, exchange: Exchange, total_rounds: int) -> None:
        self._federation, self._exchange, self._total_rounds = federation, exchange, total_rounds
        self._summation = Summation(federation.roster, federation.least_in_a_sum)

    def gather(self, round: Round, members: Sequence[Member]) -> None:
        federation, stats = self._federation, round.stats
        is_last = round.number >= self._total_rounds
        with closing(round.model):
            result = self._summation.add_up(
                self._exchange,
                list(map(round.attempt, members)),
                round.note,
                model=round.model.weights,
                next_members=() if is_last else federation.foreseen_for(round.number + 1),
                max_samples_count=federation.max_samples_count,
            )
        stats.tasks += [task_row(round.number, call) for call in result.failed_calls]
        if (totals := result.totals) is None or totals.weight <= 0:
            stats.losses |= result.left
            round.needed = result.needed or "sample counts that are positive"
            return
        start = time.perf_counter()
        integers, changes = totals.mean_model()
        round.aggregate_mean(Update(integers | changes, totals.weight))
        try:
            scores = pooled_scores(
                totals, len(result.survivors), federation.trainer, stats.tasks, finite_only=True
            )
        except Exception as error:  # Bad counts are no reason to lose the weights.
            warn(f"round {round.number}: the summed counts made summarize raise {error!r:.200}")
            scores = {}
        if scores is None:
            self._summation.make_room(totals)
            warn(f"round {round.number} had no room for all its train_* scores. The next has")
        stats.add_sum(totals.weight, scores or {})
        stats.aggregation_seconds += result.seconds + time.perf_counter() - start
