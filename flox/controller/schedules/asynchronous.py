"""Rounds that wait for nobody: FedBuff (Nguyen et al., 2022)."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.dispatcher import Dispatcher
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import MAX_TASKS, Member
from flox.controller.schedules.base import Player, Schedule, seconds_or_none
from flox.core.arguments import whole_number

if TYPE_CHECKING:
    from flox.controller.round import Round

#: An endpoint that keeps failing is asked again after 1, 2, 4 ... 64 rounds.
_MOST_DOUBLINGS = 6


class Asynchronous(Schedule):
    """An endpoint gets new work as soon as it returns. Every `buffer_size` updates make a round.

    An update's staleness is the number of rounds that ended while it was out. Beyond
    `max_staleness` it is rejected. `timeout` and `retries` are those of `Synchronous`.
    """

    buffer_size: int

    def __init__(
        self,
        *,
        buffer_size: int,
        max_staleness: int | None = None,
        timeout: float | None = None,
        retries: int = 1,
    ) -> None:
        self.buffer_size = whole_number("buffer_size", buffer_size, limit=MAX_TASKS)
        self.max_staleness = max_staleness
        if max_staleness is not None:
            self.max_staleness = whole_number("max_staleness", max_staleness, minimum=0)
        self.timeout = seconds_or_none("timeout", timeout)
        self.retries = whole_number("retries", retries, minimum=0)

    def player(self, dispatcher: Dispatcher) -> Player:
        return _Buffering(self, dispatcher)


class _Buffering(Player):
    """Tasks stay out from one round to the next."""

    def __init__(self, schedule: Asynchronous, dispatcher: Dispatcher) -> None:
        self._schedule = schedule
        self._dispatcher = dispatcher
        #: What each member that has a task out is training from.
        self._out: dict[str, RoundModel] = {}
        self._busy: Counter[str] = Counter()
        self._holders: Counter[RoundModel] = Counter()
        #: For each member that failed last time: how often in a row, and when it is asked again.
        self._failures: dict[str, tuple[int, int]] = {}

    def play(self, round: Round) -> None:
        self._holders[round.handout] += 1
        chosen = {member.label: member for member in round.choose(busy=(+self._busy).keys())}
        idle = [member for label, member in chosen.items() if label not in self._out]
        resting = {m: None for m in idle if self._failures.get(m.label, (0, 0))[1] > round.number}
        for member in idle:
            if member not in resting:
                self._send(member, round)
        self._fill_buffer(round, chosen)
        if round.tally.updates < self._schedule.buffer_size:  # Nobody else is left to ask.
            for member in resting:
                self._send(member, round)
            self._fill_buffer(round, chosen)
        self._release(round.handout)

    def _fill_buffer(self, round: Round, chosen: dict[str, Member]) -> None:
        """Ends early if no task is out any more."""
        for attempt in self._dispatcher.ended():
            may_go_on = self._absorb(attempt, round)
            if round.tally.updates == self._schedule.buffer_size:
                return
            if may_go_on and attempt.member.label in chosen:
                self._send(chosen[attempt.member.label], round)

    def stop(self) -> list[Attempt]:
        attempts = self._dispatcher.abort_all()
        for handout in self._holders:
            handout.close()
        self._out.clear()
        self._busy.clear()
        self._holders.clear()
        return attempts

    def _send(self, member: Member, round: Round) -> None:
        self._out[member.label] = round.handout
        self._busy[member.name] += 1
        self._holders[round.handout] += 1
        self._dispatcher.submit(round.attempt(member))

    def _absorb(self, attempt: Attempt, round: Round) -> bool:
        """Return whether the member may have more work in this round."""
        label, most = attempt.member.label, self._schedule.max_staleness
        handout = self._out[label]
        attempt.notes["staleness"] = staleness = round.number - handout.round
        is_late = attempt.reply.status == "ok" and most is not None and staleness > most
        if is_late:
            attempt.reject(f"its staleness is {staleness}, and max_staleness is {most}")
        round.absorb(attempt, handout)
        if attempt.retried:
            return False
        self._release(self._out.pop(label))
        self._busy[attempt.member.name] -= 1
        if is_late or attempt.reply.status == "ok":
            self._failures.pop(label, None)
            return is_late or not round.is_vote
        failures = self._failures.get(label, (0, 0))[0]
        self._failures[label] = failures + 1, round.number + 2 ** min(failures, _MOST_DOUBLINGS)
        return False

    def _release(self, handout: RoundModel) -> None:
        self._holders[handout] -= 1
        if not self._holders[handout]:
            del self._holders[handout]
            handout.close()
