"""The ways in which a round's updates reach its aggregator: one by one, or as a masked sum."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial

from flox.controller.dispatch.exchange import Exchange
from flox.controller.roster import Member
from flox.controller.round import Round
from flox.controller.schedules.base import ScheduleRunner
from flox.controller.setup.federation import Federation


def update_gathering(
    federation: Federation, exchange: Exchange, schedule: ScheduleRunner, total_rounds: int
) -> Callable[[Round, list[Member]], None]:
    """What has a round's members train, and gives the round their updates, in one run."""
    if not federation.aggregation.is_masked:
        return partial(_one_by_one, schedule)
    from flox.controller.secure.training import MaskedTraining

    return MaskedTraining(federation, exchange, total_rounds).gather


def _one_by_one(schedule: ScheduleRunner, round: Round, members: list[Member]) -> None:
    with closing(schedule.run(round, members)) as replies:
        for attempt in replies:
            round.aggregate(attempt)
