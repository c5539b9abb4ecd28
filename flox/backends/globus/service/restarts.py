"""Noticing the calls that were lost when their user endpoint stopped.

Under each Globus endpoint, a user endpoint holds the caller's tasks and workers. If it stops, its
tasks never end, and the service still calls the endpoint online. So workers whose calls take long
are greeted now and then. A greeting makes Globus start a stopped user endpoint again, and the
answer says how long it has been running. A greeting also counts as movement, without which Globus
stops a user endpoint after `idle_heartbeats_hard`.
"""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from flox.backends.globus.calls import Address, Call, CallError, CallResult, Waiter
from flox.backends.globus.service.poller import Poller
from flox.backends.globus.service.rate_limit import RateLimiter

#: In windows of 10 s: a greeting every ten minutes. They queue behind a task that has the only
#: worker, and two days of them then take a few seconds.
_GREETING_PAUSE = 60.0
#: A user endpoint that started this soon after a call left the service may have started for it.
#: Five minutes also cover a file server whose clock differs from the worker's.
_STARTUP_ALLOWANCE = 30.0
_CANNOT_START = ("Unable to start user endpoint", "Failed to start or unexpected error")
_STOPPED = "the user endpoint that held the task stopped, as it does when the endpoint is restarted"


@dataclass
class _Greeting:
    call: Call
    sent_at: float = field(default_factory=time.time)
    waiter: Waiter = field(default_factory=Waiter)
    answered_at: float = math.inf

    def shows_loss_of(self, call: Call, allowance: float) -> bool:
        """Whether `call` went to a user endpoint that has stopped since."""
        # A call that seems to wait long after a later one was answered has left the queue: its
        # user endpoint stopped before reporting that it had taken it.
        is_overtaken = call.seen_waiting_at > self.answered_at + allowance
        taken_at = call.accepted_at if is_overtaken else max(call.accepted_at, call.seen_waiting_at)
        return taken_at < self.stopped_before() - allowance

    def stopped_before(self) -> float:
        """A time by which, as far as the answer shows, the last user endpoint had stopped."""
        match self.call.result:
            case CallResult(fields={"uptime": float(uptime)}) if uptime >= 0:
                return self.sent_at - uptime
            case CallError() as error if any(words in str(error) for words in _CANNOT_START):
                return self.sent_at
        return -math.inf


class RestartWatch:
    """Greets the addresses whose calls take long, and ends those calls that prove to be lost."""

    def __init__(
        self,
        limiter: RateLimiter,
        poller: Poller,
        send: Callable[[Call, Waiter], None],
        leave: Callable[[Call, Waiter], None],
    ) -> None:
        self._limiter = limiter
        self._poller = poller
        self._send = send
        self._leave = leave
        self._greetings: dict[Address, _Greeting] = {}
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def run(self) -> None:
        while not self._stopped.wait(self._limiter.window):
            with self._limiter.lock:
                waiting = self._waiting_calls()
                for address in waiting.keys() | self._greetings.keys():
                    self._watch(address, waiting[address])

    def _waiting_calls(self) -> defaultdict[Address, list[Call]]:
        greetings = {greeting.call for greeting in self._greetings.values()}
        waiting = defaultdict(list)
        for call in self._poller.calls:
            if call.wanted and call not in greetings:
                waiting[call.address].append(call)
        return waiting

    def _watch(self, address: Address, calls: list[Call]) -> None:
        window = self._limiter.window
        overdue = time.time() - _GREETING_PAUSE * window
        if greeting := self._greetings.get(address):
            if greeting.call.result:
                greeting.answered_at = min(greeting.answered_at, time.time())
            for call in calls:
                if greeting.shows_loss_of(call, _STARTUP_ALLOWANCE * window):
                    self._poller.end(call, CallError("lost", _STOPPED, preempted=True))
            if calls and greeting.sent_at > overdue:
                return
            # An unanswered greeting may have been lost too.
            self._leave(greeting.call, greeting.waiter)
            del self._greetings[address]
        if any(call.accepted_at <= overdue and not call.result for call in calls):
            greeting = self._greetings[address] = _Greeting(Call(address, {"op": "greet"}))
            self._send(greeting.call, greeting.waiter)
