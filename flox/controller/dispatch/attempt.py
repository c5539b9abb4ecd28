"""One task, as the controller follows it from submission to its end."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field, replace

from flox.backends.base import Outcome, Progress, Task
from flox.controller.roster import Member
from flox.core.clock import Moment, utc_now
from flox.core.messages import Reply, Status
from flox.runs.cells import Row

_NO_NEWS = Progress("waiting")
_NO_OUTCOME = Outcome(Reply("aborted"))


@dataclass(eq=False)
class Attempt:
    """Times are of the controller's monotonic clock, and `deadline` of the `awake` one."""

    member: Member
    task: Task
    number: int = 1
    #: How many of the attempts before this one were pre-empted.
    preemptions: int = 0
    submit_timestamp: str | None = None
    submitted: float = 0.0
    progress: Progress = _NO_NEWS
    backend_task_id: str | None = None
    seen_running: float | None = None
    clock_started: float | None = None
    deadline: float = math.inf
    ended: float = 0.0
    receive_timestamp: str | None = None
    outcome: Outcome = _NO_OUTCOME
    #: Whether another attempt follows this one in the same round.
    retried: bool = False
    #: The schedule's columns in tasks.csv.
    notes: Row = field(default_factory=dict)

    @property
    def reply(self) -> Reply:
        return self.outcome.reply

    @property
    def seconds(self) -> float:
        """From submission to the end."""
        return self.ended - self.submitted

    def note(self, progress: Progress, at: Moment) -> None:
        self.progress = progress
        self.backend_task_id = progress.backend_task_id or self.backend_task_id
        if progress.starts_clock:
            self.deadline = at.awake + (self.task.request.timeout or math.inf) + progress.grace
            self.clock_started = self.clock_started if progress.grace else at.real
        if progress.state == "running" and self.seen_running is None:
            self.seen_running = at.real

    def end(self, outcome: Outcome, at: float) -> None:
        self.outcome, self.ended = outcome, at
        self.receive_timestamp = utc_now(seconds_ago=time.monotonic() - at)

    def reject(self, reason: str, status: Status = "rejected") -> None:
        reply = replace(self.reply, status=status, error=reason)
        self.outcome = replace(self.outcome, reply=reply)

    def discard_update(self) -> None:
        if self.outcome.update:
            self.outcome.update.discard()

    def successor(self) -> Attempt:
        first_id = self.task.request.task_id.removesuffix(f"-try{self.number}")
        request = replace(self.task.request, task_id=f"{first_id}-try{self.number + 1}")
        preemptions = self.preemptions + self.outcome.preempted
        task = replace(self.task, request=request)
        return Attempt(self.member, task, self.number + 1, preemptions, notes=dict(self.notes))
