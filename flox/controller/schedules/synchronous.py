"""Rounds in which every chosen endpoint is waited for."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.dispatcher import Dispatcher
from flox.controller.roster import Member
from flox.controller.schedules.balance import Balancer
from flox.controller.schedules.base import Player, Schedule, seconds_or_none
from flox.core.arguments import boolean, whole_number
from flox.core.clock import awake

if TYPE_CHECKING:
    from flox.controller.round import Round


class Synchronous(Schedule):
    """The default schedule.

    `timeout` is the seconds that one task may take from its start, or from its submission where
    the start cannot be seen. `round_timeout` ends a whole round. A round needs `min_endpoints`
    good updates. After an error or a dead worker, a task is tried `retries` more times.
    With `balance`, slow endpoints take fewer steps, so that all finish together.
    """

    def __init__(
        self,
        *,
        timeout: float | None = None,
        round_timeout: float | None = None,
        min_endpoints: int = 1,
        retries: int = 1,
        balance: bool = False,
    ) -> None:
        self.timeout = seconds_or_none("timeout", timeout)
        self.round_timeout = seconds_or_none("round_timeout", round_timeout)
        self.min_endpoints = whole_number("min_endpoints", min_endpoints)
        self.retries = whole_number("retries", retries, minimum=0)
        self.balance = boolean("balance", balance)

    def player(self, dispatcher: Dispatcher) -> Player:
        return _InStep(self, dispatcher)


class _InStep(Player):
    def __init__(self, schedule: Synchronous, dispatcher: Dispatcher) -> None:
        self._schedule = schedule
        self._dispatcher = dispatcher
        self._has_warned = False

    def play(self, round: Round) -> None:
        members, balancer = round.choose(), None
        if self._schedule.balance:
            balancer = Balancer(self._schedule, round, members)
            self._has_warned = self._has_warned or balancer.warn_if_starved()
        attempts = list(map(balancer.attempt if balancer else round.attempt, members))
        with closing(round.handout), closing(self._in_order(attempts)) as ended:
            try:
                for attempt in ended:
                    round.absorb(attempt, round.handout)
                    if balancer:
                        balancer.measure(attempt)
            except BaseException:
                ended.close()
                self._dispatcher.hand_back(self._dispatcher.abort_all())  # Before the model goes.
                raise

    def stop(self) -> list[Attempt]:
        return self._dispatcher.abort_all()

    def _in_order(self, attempts: Sequence[Attempt]) -> Generator[Attempt, None, None]:
        """Submit a round's tasks, and give out every attempt once it has ended.

        Updates are given out in the order of `attempts`, not of arrival: floating-point sums
        depend on their order. Those that come early wait, and hold up no other task.
        """
        dispatcher, limit, start = self._dispatcher, self._schedule.round_timeout, awake.now()
        # Those that hung last time go last, or they could hold every worker until the round ends.
        suspects = dispatcher.overdue if limit else set()
        for attempt in sorted(attempts, key=lambda attempt: attempt.member.label in suspects):
            dispatcher.submit(attempt)

        turns = deque(attempt.member for attempt in attempts)
        early: dict[Member, Attempt] = {}
        try:
            for attempt in dispatcher.ended(within=limit and limit - (awake.now() - start)):
                if attempt.retried:
                    yield attempt
                    continue
                early[attempt.member] = attempt
                while turns and turns[0] in early:
                    yield early.pop(turns.popleft())
        finally:
            dispatcher.hand_back(early.values())
