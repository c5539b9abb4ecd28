"""Seeing each task from the queue to a worker, and on to its outcome.

Parsl cannot take a task back, so tasks wait here and are sent only as workers come free.
"""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from parsl.executors.high_throughput.errors import ManagerLost, WorkerLost

from flox.backends.base import RUNNING, Outcome, Progress, Report, Task
from flox.backends.parsl.interchange import Interchange
from flox.backends.parsl.jobs.manager import JobEnd, JobManager
from flox.backends.parsl.signal_files import SignalFiles
from flox.backends.parsl.tasks.packer import PackedTask, TaskPacker
from flox.backends.task_log import log_task
from flox.client.entry import failure
from flox.client.parsl.task import Answer
from flox.core.errors import ProtocolError
from flox.core.messages import Reply

_log = logging.getLogger(__name__)
#: After this many jobs had too little time left for a task, it starts in the next regardless.
_MOST_DECLINES = 3
#: Seconds for a worker's start-up and imports, where the start of a task cannot be seen.
_STARTUP_SECONDS = 60.0


@dataclass(eq=False)
class _TaskEntry:
    task: Task
    report: Report
    progress: Progress | None = None
    aborted: bool = False
    declines: int = 0

    def update(self, progress: Progress) -> None:
        if progress != self.progress:
            self.progress = progress
            self.report(progress)


@dataclass(eq=False)
class _Submission:
    """One submission of a task to Parsl. A task that a worker declines is submitted again."""

    entry: _TaskEntry
    number: str
    packed: PackedTask
    sent_at: float
    #: Known once the task has been seen to start.
    job: str | None = None
    clock_renewal: float = 0.0


class TaskQueue:
    """The unfinished tasks. It belongs to one thread, into which `defer` brings others' calls."""

    def __init__(
        self,
        jobs: JobManager,
        interchange: Interchange,
        packer: TaskPacker,
        signals: SignalFiles,
        defer: Callable[[Callable[[], None]], object],
    ) -> None:
        self._jobs = jobs
        self._interchange = interchange
        self._packer = packer
        self._signals = signals
        self._defer = defer
        self._waiting: OrderedDict[Task, _TaskEntry] = OrderedDict()
        self._sent: dict[Task, _Submission] = {}
        self._numbers = map(str, itertools.count())
        self._wait_reason = ""

    @property
    def count(self) -> int:
        return len(self._waiting) + len(self._sent)

    def accept(self, task: Task, report: Report) -> None:
        self._waiting[task] = entry = _TaskEntry(task, report)
        if self._wait_reason:
            entry.update(Progress("waiting", self._wait_reason))

    def abort(self, task: Task) -> None:
        if entry := self._waiting.pop(task, None):
            entry.report(Outcome(Reply.given_up(task.request, overdue=False)))
        elif sent := self._sent.get(task):
            sent.entry.aborted = True
            self._signals.abort(sent.number)

    def refresh(self) -> None:
        """Look for what sends no message: tasks that have started and jobs that have ended."""
        started, ended_jobs = self._signals.read()
        for sent in self._sent.values():
            if sent.job is None and (job := started.get(sent.number)):
                sent.job = job
                sent.entry.update(replace(RUNNING, backend_task_id=self._jobs.job_id(job)))
            elif sent.job is None and not self._packer.shares_folder:
                self._run_clock_unseen(sent)
        for end in self._jobs.refresh(ended_jobs):
            self._fail_tasks_of(end)
        self._jobs.grow(self.count)
        if (reason := self._jobs.reason_to_wait) != self._wait_reason:
            self._wait_reason = reason
            for entry in self._waiting.values():
                entry.update(Progress("waiting", reason))

    def send_ready(self) -> None:
        while self._waiting and len(self._sent) < self._jobs.capacity:
            task, entry = self._waiting.popitem(last=False)
            number, may_decline = next(self._numbers), entry.declines < _MOST_DECLINES
            try:
                order, packed = self._packer.pack(task, number, may_decline=may_decline)
                future = self._interchange.submit(order)
            except Exception as error:
                entry.report(Outcome(failure(error)))
                continue
            self._sent[task] = sent = _Submission(entry, number, packed, time.monotonic())
            entry.update(Progress("waiting", "its worker is getting ready"))
            future.add_done_callback(partial(self._on_done, sent))

    def fail_all(self, reply: Reply) -> None:
        entries = [*self._waiting.values(), *(sent.entry for sent in self._sent.values())]
        self._waiting.clear()
        self._sent.clear()
        for entry in entries:
            entry.report(Outcome(reply))

    def _run_clock_unseen(self, sent: _Submission) -> None:
        """Renew the clock of a task whose start cannot be seen. Its worker times it exactly."""
        now, timeout = time.monotonic(), sent.entry.task.request.timeout
        if sent.clock_renewal <= now < sent.sent_at + _STARTUP_SECONDS:
            sent.clock_renewal = now + timeout / 4 if timeout else math.inf
            sent.entry.report(RUNNING)

    def _on_done(self, sent: _Submission, future: Future[Answer]) -> None:
        self._defer(partial(self._finish, sent, future))

    def _finish(self, sent: _Submission, future: Future[Answer]) -> None:
        entry, error = sent.entry, future.exception()
        job = self._job_of_lost(sent) if error else future.result().job
        self._signals.forget(sent.number, job)
        if self._sent.get(entry.task) is not sent:  # It was reported lost with its job.
            sent.packed.discard()
            return
        if not error and future.result().refusal:
            self._requeue(sent, future.result())
            return
        del self._sent[entry.task]
        if job is not None and sent.job is None:  # Too quick to be seen running.
            entry.update(Progress("running", backend_task_id=self._jobs.job_id(job)))
        try:
            answer = future.result()
            self._packer.shares_folder &= answer.sees_folder
            outcome = self._packer.unpack(entry.task, sent.packed, answer)
        except Exception as cause:
            sent.packed.discard()
            outcome = replace(_outcome_of(cause), bytes_sent=sent.packed.bytes_sent)
        entry.report(outcome)

    def _job_of_lost(self, sent: _Submission) -> str | None:
        """The job of a lost task, which may have started and died between two refreshes."""
        return sent.job or self._signals.read()[0].get(sent.number)

    def _requeue(self, sent: _Submission, answer: Answer) -> None:
        entry = sent.entry
        sent.packed.discard()
        del self._sent[entry.task]
        self._waiting[entry.task] = entry
        self._waiting.move_to_end(entry.task, last=False)
        if entry.aborted:  # Its model may be gone with its round, which says nothing of the disk.
            self.abort(entry.task)
        elif answer.refusal == "folder":
            log_task(_log, entry.task, "its worker cannot see shared_dir, so it is sent again")
            self._packer.shares_folder = False
        else:
            entry.declines += 1
            entry.update(Progress("waiting", f"{self._jobs.title(answer.job)} ends too soon"))
            self._jobs.retire(answer.job)

    def _fail_tasks_of(self, end: JobEnd) -> None:
        reply = Reply("lost" if end.preempted else "error", end.cause)
        outcome = Outcome(reply, preempted=end.preempted)
        # While other jobs live, a task that was not seen to start is left to Parsl's heartbeats.
        alone = not self._jobs.has_workers
        for task, sent in list(self._sent.items()):
            if sent.job == end.job or alone:
                del self._sent[task]
                self._signals.abort(sent.number)  # In case Parsl had not yet sent it anywhere.
                sent.entry.report(replace(outcome, bytes_sent=sent.packed.bytes_sent))
        if alone and not end.had_workers and not self._jobs.has_jobs:
            while self._waiting:
                self._waiting.popitem(last=False)[1].report(outcome)


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, ManagerLost):
        cause = f"the job on {error.hostname} ended under the task, or stopped answering"
        return Outcome(Reply("lost", cause), preempted=True)
    if isinstance(error, WorkerLost):
        cause = f"a Parsl worker on {error.hostname} died, perhaps for lack of memory"
        return Outcome(Reply("lost", cause))
    if isinstance(error, ProtocolError):  # The worker has another flox, and says which.
        return Outcome(Reply("error", str(error), foreseen=True))
    return Outcome(failure(error))
