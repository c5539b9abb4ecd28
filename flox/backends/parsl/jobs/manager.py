"""Keeping as many jobs as the tasks need: submitting them, following them and replacing them."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from flox.backends.parsl.interchange import Interchange, WorkerNode
from flox.backends.parsl.jobs.scheduler import JobStatus, Scheduler
from flox.backends.parsl.signal_files import SignalFiles
from flox.core.errors import BackendError

_log = logging.getLogger(__name__)
# Seconds between questions to the scheduler. They double while nothing happens.
_FIRST_POLL, _SLOWEST_POLL = 1.0, 30.0
# Seconds from a job that failed to the next: with no worker at all, and with other jobs at work.
_LONGEST_PAUSE, _PAUSE_WHILE_WORKING = 10.0, 120.0
#: Seconds that a running job has to get through `worker_init` and connect.
_STARTUP_LIMIT = 900.0


@dataclass(frozen=True)
class JobEnd:
    """A job that has ended or could not be submitted, and why."""

    job: str
    cause: str
    #: Whether its workers had connected, so that tasks may have gone with it.
    had_workers: bool = False
    preempted: bool = False


@dataclass
class _BatchJob:
    name: str
    submission: Future[str]
    status: JobStatus = field(default_factory=lambda: JobStatus("queued"))
    running_since: float = math.inf
    nodes: list[WorkerNode] = field(default_factory=list)
    had_workers: bool = False
    script_ended: bool = False
    retiring: bool = False


class JobManager:
    """The backend's jobs. It belongs to one thread, and a second waits for the scheduler."""

    def __init__(
        self, scheduler: Scheduler, interchange: Interchange, signals: SignalFiles
    ) -> None:
        provider = interchange.executor.provider
        assert provider is not None
        self._provider = provider
        self._scheduler = scheduler
        self._interchange = interchange
        self._signals = signals
        self._scheduler_thread = ThreadPoolExecutor(1, thread_name_prefix="flox-scheduler")
        self._jobs: dict[str, _BatchJob] = {}
        self._names = map(str, itertools.count())
        self._initial_jobs = provider.init_blocks
        self._slots_per_node = int(interchange.executor.workers_per_node) or 1
        self._failures = 0
        self._last_failure = -math.inf
        self._poll: Future[dict[str, JobStatus]] | None = None
        self._poll_soon()

    @property
    def has_workers(self) -> bool:
        return any(job.nodes for job in self._jobs.values())

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    @property
    def capacity(self) -> int:
        """How many tasks can be out at once, with those that retiring jobs still finish."""
        nodes = (node for job in self._jobs.values() for node in job.nodes)
        return sum(node.slots if node.takes_tasks else node.tasks for node in nodes)

    @property
    def reason_to_wait(self) -> str:
        if self.has_workers:
            return "waiting for a free worker"
        for job in self._jobs.values():
            if job.status.state == "running":
                return f"{self.title(job.name)} is starting its workers"
        reason = next((job.status.reason for job in self._jobs.values()), "")
        return f"in the {self._scheduler.name} queue: {reason}".removesuffix(": ")

    def title(self, name: str) -> str:
        job_id = self.job_id(name)
        return f"{self._scheduler.name} job {job_id}" if job_id else "its job"

    def job_id(self, name: str) -> str | None:
        job = self._jobs.get(name)
        submitted = job and job.submission.done() and not job.submission.exception()
        return job.submission.result() if job and submitted else None

    def refresh(self, ended_scripts: set[str]) -> Iterator[JobEnd]:
        """Catch up with the interchange and the scheduler. Yield the jobs that have ended."""
        self._read_poll()
        self._count_nodes()
        for job in list(self._jobs.values()):
            if job.name in ended_scripts and not job.script_ended:
                job.script_ended = True
                self._poll_soon()
            if end := self._end_of(job):
                self._drop(job)
                yield end
            elif job.retiring and not any(node.tasks for node in job.nodes):
                self._drop(job)

    def grow(self, tasks: int) -> None:
        """Submit the jobs that `tasks` call for. None is given back for being idle."""
        provider = self._provider
        slots_per_job = self._slots_per_node * provider.nodes_per_block
        wanted = max(math.ceil(tasks * provider.parallelism / slots_per_job), min(tasks, 1))
        if self._failures:  # One at a time, until one works.
            wanted = min(wanted, 1 + sum(bool(job.nodes) for job in self._jobs.values()))
        else:
            wanted = max(wanted, provider.min_blocks, self._initial_jobs)
        self._initial_jobs = 0
        if time.monotonic() < self._last_failure + self._pause():
            return
        useful = sum(not job.retiring for job in self._jobs.values())
        for _ in range(min(wanted - useful, provider.max_blocks - len(self._jobs))):
            name = next(self._names)
            end_file = self._signals.end_file(name)
            submission = self._scheduler_thread.submit(self._scheduler.submit, name, end_file)
            self._jobs[name] = _BatchJob(name, submission)
            self._poll_soon()

    def retire(self, name: str) -> None:
        """Give a job no more tasks, and cancel it once it has finished those it has."""
        if (job := self._jobs.get(name)) and not job.retiring:
            _log.info("%s has too little walltime left, and gets no more tasks", self.title(name))
            job.retiring = True
            self._count_nodes()

    def close(self) -> None:
        self._scheduler_thread.shutdown(cancel_futures=True)
        self._scheduler.close()

    def _pause(self) -> float:
        if self._failures and self.has_workers:
            return _PAUSE_WHILE_WORKING
        return min(self._failures / 2, _LONGEST_PAUSE)

    def _count_nodes(self) -> None:
        for job in self._jobs.values():
            job.nodes = []
        for node in self._interchange.nodes():
            owner = self._jobs.get(node.job)
            # The interchange goes on sending tasks to a dead node until its heartbeat is overdue.
            if node.takes_tasks and (owner is None or owner.retiring):
                self._interchange.hold(node)
                node = replace(node, takes_tasks=False)
            if owner:
                if not owner.had_workers:
                    _log.info("%s has connected %d worker(s)", self.title(node.job), node.slots)
                    owner.had_workers, self._failures = True, 0
                owner.nodes.append(node)
                self._slots_per_node = node.slots or 1

    def _poll_soon(self) -> None:
        self._poll_interval = _FIRST_POLL
        self._next_poll = time.monotonic() + _FIRST_POLL

    def _read_poll(self) -> None:
        now = time.monotonic()
        if self._poll and self._poll.done():
            statuses, self._poll = self._poll.result(), None
            for name in statuses.keys() & self._jobs.keys():
                job = self._jobs[name]
                if job.status != statuses[name]:
                    job.status = statuses[name]
                    described = f"{job.status.state} ({job.status.reason})".removesuffix(" ()")
                    _log.info("%s: %s", self.title(name), described)
                running = job.status.state == "running"
                job.running_since = min(job.running_since, now) if running else math.inf
        elif self._poll is None and self._jobs and now >= self._next_poll:
            self._poll = self._scheduler_thread.submit(self._scheduler.poll)
            slowest = min(_SLOWEST_POLL, self._provider.status_polling_interval)
            self._poll_interval = max(_FIRST_POLL, min(2 * self._poll_interval, slowest))
            self._next_poll = now + self._poll_interval

    def _end_of(self, job: _BatchJob) -> JobEnd | None:
        if not job.submission.done():
            return None
        if error := job.submission.exception():
            known = isinstance(error, BackendError)
            return JobEnd(job.name, str(error) if known else f"cannot submit a job: {error!r}")
        title, state, reason = self.title(job.name), job.status.state, job.status.reason
        over = state in ("ended", "interrupted")
        if job.had_workers:
            if over or job.script_ended:
                why = self._scheduler.end_reason(job.name) or (reason if over else "")
                cause = f"{title} ended under the task: {why}".removesuffix(": ")
            elif not job.nodes:
                cause = f"the workers of {title} stopped answering"
            else:
                return None
            return JobEnd(job.name, cause, had_workers=True, preempted=True)
        if state == "stuck":
            return JobEnd(job.name, f"{title} can never start: {reason}")
        if over:
            cause = f"{title} ended ({reason}) before its workers connected"
        elif time.monotonic() - job.running_since > _STARTUP_LIMIT:
            cause = f"{title} has run for {_STARTUP_LIMIT:g} s, but no worker has connected"
        else:
            return None
        cause = f"{cause}: {self._scheduler.error_output(job.name)}".removesuffix(": ")
        return JobEnd(job.name, cause, preempted=state == "interrupted")

    def _drop(self, job: _BatchJob) -> None:
        # Not the cause of its end, which may quote what `worker_init` printed.
        _log.info("dropping %s", self.title(job.name) if self.job_id(job.name) else "a refused job")
        del self._jobs[job.name]
        self._scheduler_thread.submit(self._scheduler.cancel, job.name)
        for node in job.nodes:
            self._interchange.hold(node)
        if not job.had_workers:
            self._failures += 1
            self._last_failure = time.monotonic()
            _log.info("no worker came of that job, so the next waits %.1f s", self._pause())
