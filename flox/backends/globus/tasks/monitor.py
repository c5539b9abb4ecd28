"""Waiting for a task's calls, while telling the controller how they stand."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from flox.backends.base import Progress, Report, Task
from flox.backends.globus.calls import (
    RUNNING_STATES,
    WAITING_FOR_ENDPOINT,
    Call,
    CallError,
    CallResult,
    Waiter,
)
from flox.backends.globus.service.connection import Connection
from flox.backends.task_log import log_task

_log = logging.getLogger(__name__)
#: Windows for which an aborted task is watched: half an hour. It may have vanished.
_ABORTED_WATCH = 180
_QUEUES = {
    WAITING_FOR_ENDPOINT: "queued until the endpoint takes it; it may be offline",
    "waiting-for-nodes": "in the cluster's queue",
    "waiting-for-launch": "queued for a free worker",
}


class CallMonitor:
    """Sends one task's calls and waits for them. Any thread may `abort` or `abandon` it."""

    def __init__(self, task: Task, connection: Connection, report: Report) -> None:
        self.bytes_sent = 0
        self.bytes_received = 0
        #: The service's id of the call that runs the task.
        self.backend_task_id: str | None = None
        self._task = task
        self._connection = connection
        self._report = report
        self._waiter = Waiter()
        self._calls: list[Call] = []
        self._last_reported: tuple[str, str] | None = None
        self._clock_runs = False
        self._leave_at = math.inf

    @property
    def aborted(self) -> bool:
        return self._waiter.aborted

    def abort(self) -> None:
        """Drop what has not been sent. The service cannot cancel, so the rest is only watched."""
        seconds = _ABORTED_WATCH * self._connection.window
        self._leave_at = min(self._leave_at, time.monotonic() + seconds)
        self._waiter.aborted = True
        self._waiter.wake.set()

    def abandon(self) -> None:
        """Abort, and do not even watch: the backend is stopping."""
        self._leave_at = 0.0
        self.abort()

    def send(self, call: Call) -> Call:
        self.raise_if_aborted()
        self._connection.send(call, self._waiter)
        self._calls.append(call)
        self.bytes_sent += call.size
        return call

    def adopt(self, call: Call, task_id: str, accepted_at: float) -> Call:
        self._connection.adopt(call, task_id, accepted_at, self._waiter)
        self._calls.append(call)
        return call

    def join(self, call: Call) -> bool:
        if joined := self._connection.join(call, self._waiter):
            self._calls.append(call)
        return joined

    def wait_for(
        self, call: Call, doing: str = "", on_accepted: Callable[[str], None] | None = None
    ) -> CallResult:
        """Wait for a call to end. Raises `CallError`.

        `on_accepted` gets the call's id when the service accepts it, and again when the endpoint
        does after a wait.
        """
        accepted, waited, logged = False, False, ""
        while True:
            self._waiter.wake.clear()
            result = call.result
            if just_accepted := call.id is not None and not accepted:
                accepted = True
                if on_accepted:
                    self.backend_task_id = call.id
                    on_accepted(str(call.id))
            waits = call.state == WAITING_FOR_ENDPOINT
            if on_accepted and waited and not (waits or result):
                on_accepted(str(call.id))
            waited = waits
            if self.aborted and not result:
                self._await_aborted(call)
                continue
            # A later call's time in our own queue is not the endpoint's. That wait needs no limit:
            # the sender gives up on an endpoint that keeps failing.
            in_our_queue = self._clock_runs and not accepted
            grace = math.inf if in_our_queue else 0.0
            progress = Progress(*_state_of(call, doing), grace=grace, last_seen=call.last_seen)
            if (
                call.id
                and not result
                and (line := f"call {call.id}: {call.state or 'submitted'}") != logged
            ):
                log_task(_log, self._task, "%s", line)
                logged = line
            self._report_change(progress, starts_clock=just_accepted or in_our_queue)
            if isinstance(result, CallError):
                raise result.copy()
            if result:
                self.bytes_received += result.size
                return result
            self._waiter.wake.wait()

    def note(self, doing: str) -> None:
        """Report a step that is no call. Once the clock runs, each step gets a whole timeout."""
        self._report_change(Progress("waiting", doing), starts_clock=self._clock_runs)

    def raise_if_aborted(self) -> None:
        if self.aborted:
            raise CallError("aborted", "the controller gave the task up")

    def close(self) -> None:
        for call in self._calls:
            self._connection.leave(call, self._waiter)
        self._calls.clear()

    def _await_aborted(self, call: Call) -> None:
        if call.sending:  # In a moment it has an id, which the journal should get.
            self._waiter.wake.wait(0.05)
        elif call.id and (left := self._leave_at - time.monotonic()) > 0:
            self._waiter.wake.wait(left)
        elif not self._waiter.wake.is_set():
            self.raise_if_aborted()

    def _report_change(self, progress: Progress, *, starts_clock: bool) -> None:
        if starts_clock or (progress.state, progress.detail) != self._last_reported:
            self._clock_runs |= starts_clock
            self._last_reported = progress.state, progress.detail
            task_id = self.backend_task_id
            self._report(replace(progress, starts_clock=starts_clock, backend_task_id=task_id))


def _state_of(call: Call, doing: str) -> tuple[Literal["running", "waiting"], str]:
    if call.obstacle:
        detail = call.obstacle
    elif call.id is None:
        detail = "to be sent within the Globus service's limits"
    elif call.state in RUNNING_STATES:
        detail = ""
    else:
        detail = _QUEUES.get(call.state, "with the Globus service")
    detail = ": ".join(filter(None, [doing, detail]))
    return "waiting" if detail else "running", detail
