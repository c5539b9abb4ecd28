"""A model's scores at the endpoints, gathered as one masked sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.exchange import Exchange
from flox.controller.records.endpoint_scores import EndpointScores
from flox.controller.secure.scores import pooled_scores
from flox.controller.secure.summation import Summation
from flox.controller.setup.federation import Federation

#: Enough for the counts of a hundred classes. More, as for an AUC, cost one further sum.
_USUAL_NAMES = 400


class MaskedEvaluation:
    def __init__(self, federation: Federation, *, will_repeat: bool) -> None:
        self._federation, self._will_repeat = federation, will_repeat
        self._summation = Summation(
            federation.roster, federation.least_in_a_sum, names=_USUAL_NAMES
        )

    def gather(
        self, exchange: Exchange, attempts: Callable[[], Sequence[Attempt]], scores: EndpointScores
    ) -> None:
        federation, columns = self._federation, None
        for _ in range(2):
            tasks = attempts()
            result = self._summation.add_up(
                exchange,
                tasks,
                scores.add,
                next_members=[task.member for task in tasks] if self._will_repeat else (),
                max_samples_count=federation.max_samples_count,
            )
            scores.add_failures(result.failed_calls)
            if (totals := result.totals) is None:
                scores.fault = f"no scores are known, since a masked sum needs {result.needed}"
                return
            sites = len(result.survivors)
            columns = pooled_scores(
                totals, sites, federation.trainer, scores.tasks, finite_only=False
            )
            if columns is not None:
                scores.summed = {"participants": sites, "samples_count": totals.rows} | columns
                return
            self._summation.make_room(totals)
        scores.fault = "no scores are known, since their masked sum could not be read"
