"""What a run does when a round has too few updates because privacy budgets are spent."""

from __future__ import annotations

from flox.controller.records.round_stats import RoundStats
from flox.controller.setup.federation import Federation
from flox.core.errors import warn
from flox.core.messages import Reply
from flox.display.wording import natural_order, some_of
from flox.runs.cells import one_line

#: How a site's policy and a trainer's DPSGD both refuse a task that would go past their budget.
_REFUSAL = "(max_epsilon): the privacy budget"


class SpentEndpoints:
    """The endpoints that left a round short because their privacy budgets were spent."""

    def __init__(self, federation: Federation) -> None:
        #: A selector passes them over for the rest of this call of `run`.
        self.names: set[str] = set()
        self._federation = federation

    def may_select_again(self, stats: RoundStats) -> bool:
        """Whether all that were selected are spent, and a selector has others to choose from."""
        federation = self._federation
        is_new = not self.names.issuperset(stats.losses)
        if federation.selector is None or stats.updates or not (is_new and _are_spent(stats)):
            return False
        self.names.update(stats.losses)
        return len(federation.roster.members) - len(self.names) >= federation.schedule.min_endpoints

    def end_the_run(self, stats: RoundStats) -> bool:
        """Whether budgets alone have left this round short. If so, the user is warned.

        Before round 1 there is no trained model to keep, so that remains an error.
        """
        if stats.round == 1 or not _are_spent(stats):
            return False
        names = sorted(stats.losses, key=natural_order)
        whose = f"endpoint{'s' * (len(names) > 1)} {some_of(list(map(repr, names)), 10)}"
        warn(
            one_line(
                f"the run stops before round {stats.round}, because the privacy budget of {whose} "
                f"is spent, and too few updates are left. The model of round {stats.round - 1} is "
                f"kept. Endpoint {names[0]!r}: {stats.losses[names[0]].error}"
            )
        )
        return True


def _are_spent(stats: RoundStats) -> bool:
    return bool(stats.losses) and all(map(_is_spent, stats.losses.values()))


def _is_spent(reply: Reply) -> bool:
    return reply.status == "rejected" and _REFUSAL in reply.error
