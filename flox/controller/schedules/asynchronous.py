"""Rounds that wait for nobody: FedBuff (Nguyen et al., 2022)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator, Set
from contextlib import closing

from flox.aggregation.change_fold import ChangeFold
from flox.aggregation.round_fold import RoundFold
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.exchange import Exchange
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import MAX_TASKS, Member
from flox.controller.schedules.base import OpenRound, Schedule, ScheduleRunner, seconds_or_none
from flox.core.arguments import whole_number
from flox.strategies.fedavg import FedAvg

#: An endpoint that keeps failing is asked again after 1, 2, 4 ... 64 rounds.
_MOST_DOUBLINGS = 6


class Asynchronous(Schedule):
    """A schedule that waits for nobody: an endpoint gets new work as soon as it returns.

    Args:
        buffer_size: The number of updates that make a round.
        max_staleness: An update is rejected if more rounds than this ended while it was out.
        timeout: The seconds that one task may take from its start, or from its submission where
            the start cannot be seen.
        retries: How often a task is tried again after an error or a dead worker.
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

    def runner(self, exchange: Exchange) -> ScheduleRunner:
        return _AsynchronousRunner(self, exchange)

    def fold_type(self, strategy: FedAvg) -> type[RoundFold]:
        return strategy.fold_type if strategy.fold_type.takes_stale_updates else ChangeFold


class _AsynchronousRunner(ScheduleRunner):
    """Keeps tasks out from one round to the next, and each model open while a task rests on it."""

    def __init__(self, schedule: Asynchronous, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._schedule = schedule
        #: The endpoint of each share that has a task out.
        self._out: dict[str, str] = {}
        self._holders: Counter[RoundModel] = Counter()
        #: For each member that failed last time: how often in a row, and when it is asked again.
        self._failures: dict[str, tuple[int, int]] = {}

    @property
    def busy(self) -> Set[str]:
        return set(self._out.values())

    def run(self, round: OpenRound, members: list[Member]) -> Generator[Attempt, None, None]:
        self._holders[round.model] += 1
        chosen = {member.label: member for member in members}
        idle = [member for label, member in chosen.items() if label not in self._out]
        paused = {m: None for m in idle if self._failures.get(m.label, (0, 0))[1] > round.number}
        for member in idle:
            if member not in paused:
                self._send(member, round)
        yield from self._fill_buffer(round, chosen)
        if round.updates < self._schedule.buffer_size:  # Nobody else is left to ask.
            for member in paused:
                self._send(member, round)
            yield from self._fill_buffer(round, chosen)
        self._release(round.model)

    def stop(self) -> list[Attempt]:
        attempts = super().stop()
        for model in self._holders:
            model.close()
        self._out.clear()
        self._holders.clear()
        return attempts

    def _fill_buffer(self, round: OpenRound, chosen: dict[str, Member]) -> Iterator[Attempt]:
        """Give out attempts until the buffer is full, or no task is out any more."""
        most = self._schedule.max_staleness
        with closing(self._exchange.as_completed()) as ended:
            for attempt in ended:
                attempt.notes["staleness"] = staleness = round.number - 1 - attempt.model.made_in
                if (
                    is_late := attempt.reply.status == "ok"
                    and most is not None
                    and staleness > most
                ):
                    reason = f"its staleness is {staleness}, and max_staleness is {most}"
                    self._exchange.reject(attempt, reason)
                yield attempt
                may_go_on = not attempt.retried and self._note_end(attempt, round, is_late)
                if round.updates == self._schedule.buffer_size:
                    return
                if may_go_on and attempt.member.label in chosen:
                    self._send(chosen[attempt.member.label], round)

    def _send(self, member: Member, round: OpenRound) -> None:
        self._out[member.label] = member.name
        self._holders[round.model] += 1
        self._exchange.submit(round.attempt(member))

    def _note_end(self, attempt: Attempt, round: OpenRound, is_late: bool) -> bool:
        """Note that a member's task is over. Return whether it may have more in this round."""
        label = attempt.member.label
        del self._out[label]
        self._release(attempt.model)
        if is_late or attempt.reply.status == "ok":
            self._failures.pop(label, None)
            return is_late or not round.one_update_per_endpoint
        failures = self._failures.get(label, (0, 0))[0]
        self._failures[label] = failures + 1, round.number + 2 ** min(failures, _MOST_DOUBLINGS)
        return False

    def _release(self, model: RoundModel) -> None:
        self._holders[model] -= 1
        if not self._holders[model]:
            del self._holders[model]
            model.close()
