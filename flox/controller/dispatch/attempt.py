"""One task, as the controller follows it from submission to its end."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flox.backends.base import Outcome, Progress, Task
from flox.client.operations.base import Operation
from flox.compression.compressor import Compressor
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Member
from flox.core.arguments import is_finite_number
from flox.core.config import Config
from flox.core.errors import WeightsError
from flox.core.messages import Reply, Status
from flox.core.system.clock import Moment, utc_now
from flox.core.weights import Weights, size_in_bytes
from flox.display.watcher import TaskKey
from flox.runs.cells import Row

_NO_NEWS = Progress("waiting")
_NO_OUTCOME = Outcome(Reply("aborted"))


@dataclass(eq=False)
class Attempt:
    """One try at a task. Times are of the monotonic clock, and `deadline` of the `awake` one."""

    member: Member
    task: Task
    operation: Operation[Any]
    model: RoundModel
    max_array_bytes: int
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
    #: What the operation made of an `ok` reply, and the time that its checks took.
    value: Any = None
    check_seconds: float = 0.0
    #: Whether another attempt follows this one in the same round.
    retried: bool = False
    #: The schedule's columns in tasks.csv.
    notes: Row = field(default_factory=dict)
    #: Set if its update is to come back compressed.
    compressor: Compressor | None = None
    #: Whether the endpoint is to keep the model, and whether it lacked one that it should have had.
    keeps_model: bool = False
    has_missed: bool = False
    #: The bytes of weights that did not have to travel, both ways.
    bytes_saved: int = 0
    #: What is added to the backend's count of the bytes sent.
    bytes_offset: int = 0
    #: The most rows that its update counts for in a mean.
    most_samples: int = sys.maxsize
    #: If it has travelled in a group's task, the `overheads` of that.
    group_overheads: tuple[float | None, float | None] | None = None

    @property
    def keys(self) -> Sequence[TaskKey]:
        """What a display shows in its place."""
        return [TaskKey(self.member.name, self.task.request.kind, self.member.share)]

    @property
    def configs(self) -> Sequence[Config]:
        """What the user's code sees: one config, or one for each member of a group."""
        return [self.task.request.config]

    @property
    def overtime(self) -> float:
        """The seconds for which it is waited for after `round_timeout`."""
        return 0.0

    @property
    def reply(self) -> Reply:
        return self.outcome.reply

    @property
    def withholds(self) -> bool:
        """Whether the endpoint kept some or all of this task's metrics to itself."""
        return self.reply.result.get("metrics_withheld") is True

    @property
    def seconds(self) -> float:
        """The time from submission to the end."""
        return self.ended - self.submitted

    @property
    def first_id(self) -> str:
        """The id of the task's first attempt."""
        return self.task.request.task_id.removesuffix(f"-try{self.number}")

    def __str__(self) -> str:
        request = self.task.request
        return f"endpoint {self.member.label!r}, {request.kind} task {request.task_id}"

    def overheads(self) -> tuple[float | None, float | None]:
        """The time before the task ran, and the rest of the time in which it did not run.

        Both are differences of durations, so the endpoint's clock need not agree with ours.
        """
        if self.group_overheads:
            return self.group_overheads
        runtime: Any = self.reply.result.get("task_runtime")
        if not is_finite_number(runtime):
            return self.seen_running and self.seen_running - self.submitted, None
        overhead = max(self.seconds - runtime, 0.0)
        if self.seen_running is None:
            return None, overhead
        queued = min(self.seen_running - self.submitted, overhead)
        return queued, overhead - queued

    def note(self, progress: Progress, at: Moment) -> None:
        self.progress = progress
        self.backend_task_id = progress.backend_task_id or self.backend_task_id
        if progress.starts_clock:
            self.deadline = at.awake + (self.task.request.timeout or math.inf) + progress.grace
            self.clock_started = self.clock_started if progress.grace else at.real
        if progress.state == "running" and self.seen_running is None:
            self.seen_running = at.real

    def end(self, outcome: Outcome, at: float) -> None:
        if self.bytes_offset:
            outcome = replace(outcome, bytes_sent=max(outcome.bytes_sent + self.bytes_offset, 0))
        self.outcome, self.ended = outcome, at
        self.receive_timestamp = utc_now(seconds_ago=time.monotonic() - at)

    def switch_to_whole_model(self, missed: Outcome) -> bool:
        """Get ready to go out again after a miss. Return False if the model was whole already."""
        task, delivery = self.task, self.task.request.delivery
        if delivery is None or delivery["is_whole"]:
            return False
        request = replace(task.request, delivery={**delivery, "is_whole": True})
        self.task = replace(task, request=request, model=self.model.broadcast)
        self.has_missed, self.bytes_saved, self.bytes_offset = True, 0, missed.bytes_sent
        self.progress, self.deadline = _NO_NEWS, math.inf
        self.seen_running = self.clock_started = None
        return True

    def accept(self) -> None:
        """Check an `ok` reply, and set `value`. Raises `WeightsError` to reject it."""
        self.value = self.operation.accept(self.reply.result, self.arrays(), self.model.weights)

    def arrays(self) -> Weights:
        """The reply's arrays, decoded, if their size is within what its operation has declared."""
        limit, update = self.max_array_bytes, self.outcome.update
        if update is None and limit:
            raise WeightsError("the result came without weights")
        arrays = update.open() if update else {}  # This reads only the header.
        if (size := size_in_bytes(arrays)) > limit:
            cause = f"the update has {size:,} bytes, and this model allows {limit:,}"
            raise WeightsError(cause + self.operation.size_advice)
        if self.compressor:
            arrays = self.compressor.decode_update(self._start_of_change(), arrays)
            self.bytes_saved += size_in_bytes(arrays) - size
        return arrays

    def _start_of_change(self) -> Weights:
        return self.model.weights

    def by_endpoint(self) -> Sequence[Attempt]:
        """The attempts that get a row each, once it has ended: itself, or a group's members."""
        return [self]

    def reject(self, reason: str, status: Status = "rejected") -> None:
        reply = replace(self.reply, status=status, error=reason)
        self.outcome = replace(self.outcome, reply=reply)

    def release(self) -> None:
        """Free the arrays that came back."""
        self.value = None
        if self.outcome.update:
            self.outcome.update.discard()

    def successor(self) -> Attempt:
        """The next attempt at the same task."""
        request = replace(self.task.request, task_id=f"{self.first_id}-try{self.number + 1}")
        return Attempt(
            self.member,
            replace(self.task, request=request),
            self.operation,
            self.model,
            self.max_array_bytes,
            number=self.number + 1,
            preemptions=self.preemptions + self.outcome.preempted,
            notes=dict(self.notes),
            compressor=self.compressor,
            keeps_model=self.keeps_model,
            has_missed=self.has_missed,
            bytes_saved=self.bytes_saved,
            bytes_offset=min(self.bytes_offset, 0),
            most_samples=self.most_samples,
        )
