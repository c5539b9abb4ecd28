"""The tasks that wait for a worker, and the batches in which they leave the line."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from flox.backends.base import Report, Task
from flox.workers.process import WorkerProcess

#: The work that a batch may hold. It is about what saving a round takes, so it delays none.
BATCH_SECONDS = 0.01
#: Seconds after which the tasks that a worker has not begun are given to another.
LONGEST_HOLD = 0.025


@dataclass(eq=False)
class Job:
    task: Task
    report: Report
    #: How long it is expected to take. Infinite for one that must go alone.
    seconds: float = math.inf
    aborted: bool = False


@dataclass(eq=False)
class Batch:
    """Jobs with one program and model that have not been answered. The first is running."""

    jobs: deque[Job]
    worker: WorkerProcess | None = None
    began: float = field(default_factory=time.monotonic)


class Line:
    """Handing a quick task to a worker costs more than running it, so those go in batches.

    One that turns out slow holds up no other: what its worker has not begun is taken back.
    Thread-safe.
    """

    def __init__(self) -> None:
        # Never `with self._changed`: that is Python code, in which Ctrl-C can leave the lock held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Job] = deque()
        self._batches: list[Batch] = []
        self._unfinished: dict[Task, Job] = {}
        self._closed = False

    def __len__(self) -> int:
        return len(self._unfinished)

    def join(self, job: Job) -> None:
        with self._lock:
            self._unfinished[job.task] = job
            self._waiting.append(job)
            self._changed.notify()

    def next(self) -> Batch | None:
        """Wait for work. None once the line is closed and empty."""
        with self._lock:
            while True:
                for batch in reversed(self._holding()):
                    if time.monotonic() - batch.began >= LONGEST_HOLD:
                        self._recall(batch)
                if self._waiting:
                    break
                if self._closed:
                    return None
                self._changed.wait(LONGEST_HOLD if self._holding() else None)
            self._batches.append(batch := Batch(self._leading_jobs()))
            if self._holding():  # Some idle thread has to watch the time.
                self._changed.notify()
            return batch

    def hand_over(self, batch: Batch, worker: WorkerProcess) -> list[Job]:
        """The jobs to send. From now on, it takes a ticket to begin or recall any but the first."""
        with self._lock:
            batch.worker = worker
            if len(batch.jobs) > 1:
                worker.claims.issue(len(batch.jobs) - 1)
            self._heed_abort(batch)
            return list(batch.jobs)

    def advance(self, batch: Batch) -> bool:
        """The batch's first job has ended. Return whether its worker will answer another."""
        with self._lock:
            del self._unfinished[batch.jobs.popleft().task]
            if batch.worker:
                batch.worker.end_task()
            if not batch.worker or batch.worker.killed:
                self._put_back(batch, len(batch.jobs))
            if batch.jobs:
                self._heed_abort(batch)
            else:
                self._batches.remove(batch)
            return bool(batch.jobs)

    def abort(self, task: Task) -> None:
        with self._lock:
            if job := self._unfinished.get(task):
                job.aborted, job.seconds = True, math.inf
                for batch in self._batches:
                    if job in batch.jobs:
                        self._recall(batch)
                        self._heed_abort(batch)

    def close(self) -> None:
        with self._lock:
            for task in self._unfinished:
                self.abort(task)
            self._closed = True
            self._changed.notify_all()

    def _leading_jobs(self) -> deque[Job]:
        jobs = deque([self._waiting.popleft()])
        lead, seconds = jobs[0].task, jobs[0].seconds
        while self._waiting and (seconds := seconds + self._waiting[0].seconds) <= BATCH_SECONDS:
            task = self._waiting[0].task
            if task.program is not lead.program or task.model is not lead.model:
                break
            jobs.append(self._waiting.popleft())
        return jobs

    def _holding(self) -> list[Batch]:
        return [batch for batch in self._batches if len(batch.jobs) > 1]

    def _heed_abort(self, batch: Batch) -> None:
        if batch.worker and batch.jobs[0].aborted:
            batch.worker.abort()

    def _recall(self, batch: Batch) -> None:
        followers = len(batch.jobs) - 1
        self._put_back(batch, batch.worker.claims.withdraw() if batch.worker else followers)

    def _put_back(self, batch: Batch, count: int) -> None:
        for _ in range(count):
            job = batch.jobs.pop()
            job.seconds = math.inf  # It may be as unexpectedly slow as the one before it.
            self._waiting.appendleft(job)
        self._changed.notify(count)
