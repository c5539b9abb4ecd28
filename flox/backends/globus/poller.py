"""The thread that asks the service about the calls of every endpoint, many in one request."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from flox.backends.globus import limits
from flox.backends.globus.budget import Allowance, Budget
from flox.backends.globus.calls import RUNNING_STATES, Answer, Call, Fault
from flox.backends.globus.function import read_report
from flox.backends.globus.refusals import Failures, Refusal, as_refusal
from flox.core.clock import awake
from flox.workers.scratch import Scratch

if TYPE_CHECKING:
    from flox.backends.globus.service import Service

# In windows of 10 s: a first look after 0.25 s, then every 0.8 s. Every 2 s for a call that moves
# megabytes, and every 10 s once it is aborted.
_FIRST_PAUSE, _LONGEST_PAUSE, _SLOW_PAUSE, _UNWANTED_PAUSE = 0.025, 0.08, 0.2, 1.0
#: An endpoint is asked after only once a call has been out this long, and no two closer than this.
_ROLL_CALL_PAUSE = 1.0
#: To the SDK, a task that a poll's reply leaves out has no news yet. After this long it is lost.
_LONGEST_OMISSION = 6.0


@dataclass
class _Watch:
    since: float
    polled: float
    roll_called: float
    omitted_since: float | None = None
    offline: bool = False
    #: It was in a poll that the service refused, and may have been the cause.
    suspect: bool = False


class Poller:
    """All methods but `run` are called with the budget's lock held."""

    def __init__(self, service: Service, budget: Budget, scratch: Scratch) -> None:
        self._service = service
        self._budget = budget
        self._lock = budget.lock
        self._scratch = scratch
        self._watches: dict[Call, _Watch] = {}
        self._failures = Failures()
        self._resume_at = 0.0
        self._last_roll_call = 0.0
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True

    def add(self, call: Call) -> None:
        """Nobody waits for a piece on its way out: the task that needs it says if it is missing."""
        if call.waiters:
            now = time.monotonic()
            self._watches[call] = _Watch(now, now, now)

    def withdraw(self, call: Call) -> None:
        self._watches.pop(call, None)

    def run(self) -> None:
        while turn := self._next_turn():
            allowance, request = turn
            request()
            with self._lock:
                allowance.end()
                self._lock.notify_all()

    def _next_turn(self) -> tuple[Allowance, Callable[[], None]] | None:
        budget = self._budget
        with self._lock:
            while not self._stopped:
                now, spare_at = time.monotonic(), budget.spare_at
                first = min(map(self._due, self._watches), default=math.inf)
                due = max(first, self._resume_at, min(budget.polls.ready_at, spare_at))
                if due <= now:
                    allowance = budget.polls if budget.polls.ready_at <= now else budget.common
                    allowance.begin()
                    return allowance, partial(self._poll, self._next_calls())
                if spare_at <= now and (endpoint_id := self._next_roll_call(now)):
                    budget.common.begin()
                    return budget.common, partial(self._roll_call, endpoint_id)
                self._lock.wait(None if due == math.inf else due - now)
        return None

    def _due(self, call: Call) -> float:
        watch, window = self._watches[call], self._budget.window
        if not call.wanted:
            return watch.polled + _UNWANTED_PAUSE * window
        if call.slow:
            return watch.polled + _SLOW_PAUSE * window
        pause = max(_FIRST_PAUSE * window, watch.polled - watch.since)
        return watch.polled + min(pause, _LONGEST_PAUSE * window)

    def _next_calls(self) -> list[Call]:
        """The call that is due, and all that can ride along."""
        first, *others = sorted(self._watches, key=self._due)
        calls, size = [first], first.answer_bytes
        if not self._watches[first].suspect:
            for call in others[: limits.POLL_TASKS - 1]:
                fits = size + call.answer_bytes <= limits.POLL_BYTES
                if fits and not self._watches[call].suspect:
                    calls.append(call)
                    size += call.answer_bytes
        for call in calls:
            self._watches[call].polled = time.monotonic()
        return calls

    def _poll(self, calls: list[Call]) -> None:
        asked_at = awake.now()
        try:
            reports = self._service.reports([str(call.id) for call in calls])
        except Exception as error:
            with self._lock:
                self._take_refusal(calls, as_refusal(error))
            return
        self._failures = Failures()
        for call in calls:
            report = reports.get(str(call.id), {})
            state = str(report.get("status", "unknown")).lower() if report else None
            result = self._result(report) if state in ("success", "failed") else None
            with self._lock:
                self._take_news(call, state, result)
                if result is None:
                    call.seen_unfinished = asked_at

    def _result(self, report: dict[str, Any]) -> Answer | Fault:
        try:
            return read_report(report, self._scratch)
        except Fault as fault:
            return fault.again()
        except Exception as error:
            return Fault("error", f"the result cannot be taken in: {error}")

    def _take_news(self, call: Call, state: str | None, result: Answer | Fault | None) -> None:
        watch = self._watches.get(call)
        if watch is None:  # Withdrawn during the request.
            if isinstance(result, Answer) and result.data:
                result.data.discard()
            return
        watch.suspect = False
        now = time.monotonic()
        watch.omitted_since = None if state else watch.omitted_since or now
        if now - (watch.omitted_since or now) > _LONGEST_OMISSION * self._budget.window:
            result = Fault("lost", "the Globus service does not know the task")
        if result:
            self._end(call, result)
        else:
            call.note(state=state, trouble=_offline_note(state) if watch.offline else "")

    def _take_refusal(self, calls: list[Call], refusal: Refusal) -> None:
        """The tasks go on without us, so an outage is waited out, however long it lasts."""
        is_hopeless = self._failures.add(refusal)
        backoff = self._budget.backoff(len(self._failures))
        self._resume_at = time.monotonic() + backoff
        if refusal.pause is not None:
            self._budget.pause(max(refusal.pause, backoff))
        is_final = refusal.tries == 1
        login_lapsed = refusal.of_login and is_hopeless
        for call in filter(self._watches.__contains__, calls):
            if login_lapsed or (is_final and self._watches[call].suspect):
                self._end(call, Fault("error", str(refusal)))
            else:
                self._watches[call].suspect |= is_final
                call.note(trouble=f"no news: {refusal}")

    def _next_roll_call(self, now: float) -> str | None:
        """The service says "running" for ever of a task whose endpoint has stopped."""
        overdue = now - _ROLL_CALL_PAUSE * self._budget.window
        wanted = [call for call in self._watches if call.wanted]
        call = min(wanted, key=lambda call: self._watches[call].roll_called, default=None)
        if call is None or max(self._watches[call].roll_called, self._last_roll_call) > overdue:
            return None
        self._last_roll_call = now
        for watch in self._watches_at(call.address.endpoint_id):
            watch.roll_called = now
        return call.address.endpoint_id

    def _roll_call(self, endpoint_id: str) -> None:
        with suppress(Exception):  # It only adds to the display, and a poll will meet the cause.
            offline = self._service.is_offline(endpoint_id)
            with self._lock:
                for watch in self._watches_at(endpoint_id):
                    watch.offline = offline

    def _watches_at(self, endpoint_id: str) -> list[_Watch]:
        return [w for call, w in self._watches.items() if call.address.endpoint_id == endpoint_id]

    def _end(self, call: Call, result: Answer | Fault) -> None:
        del self._watches[call]
        call.end(result)


def _offline_note(state: str | None) -> str:
    if state in RUNNING_STATES:
        return "the endpoint went offline while the task ran, so it may never end"
    return "the endpoint is offline"
