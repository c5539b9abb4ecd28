"""Seeing each task from the queue to a worker, and on to its outcome.

Parsl cannot take a task back, so tasks wait here and are handed over only as workers come free.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from parsl.executors.high_throughput.errors import ManagerLost, WorkerLost

from flox.backends.base import RUNNING, Outcome, Progress, Report, Task
from flox.backends.parsl.courier import Courier, Shipment
from flox.backends.parsl.fleet import Ending, Fleet
from flox.backends.parsl.interchange import Interchange
from flox.backends.parsl.notices import Notices
from flox.client.entry import failure
from flox.client.parsl.task import Answer
from flox.core.messages import Reply

#: After this many jobs had too little time left for a task, it starts in the next regardless.
_MOST_DECLINES = 3
#: Seconds for a worker's start-up and imports, where the start of a task cannot be seen.
_STARTUP_ALLOWANCE = 60.0


@dataclass(eq=False)
class _Ticket:
    task: Task
    report: Report
    progress: Progress | None = None
    aborted: bool = False
    declines: int = 0

    def tell(self, progress: Progress) -> None:
        if progress != self.progress:
            self.progress = progress
            self.report(progress)


@dataclass(eq=False)
class _Trip:
    """A ticket's stay with Parsl. A task that a worker declines makes another."""

    ticket: _Ticket
    number: str
    shipment: Shipment
    left: float
    #: Known once the task has been seen to start.
    job: str | None = None
    clock_renewal: float = 0.0


class Foreman:
    """Belongs to one thread. `defer` brings a call from any other into that one."""

    def __init__(
        self,
        fleet: Fleet,
        interchange: Interchange,
        courier: Courier,
        notices: Notices,
        defer: Callable[[Callable[[], None]], object],
    ) -> None:
        self._fleet = fleet
        self._interchange = interchange
        self._courier = courier
        self._notices = notices
        self._defer = defer
        self._waiting: OrderedDict[Task, _Ticket] = OrderedDict()
        self._out: dict[Task, _Trip] = {}
        self._numbers = map(str, itertools.count())
        self._announced = ""

    @property
    def tasks(self) -> int:
        return len(self._waiting) + len(self._out)

    def accept(self, task: Task, report: Report) -> None:
        self._waiting[task] = ticket = _Ticket(task, report)
        if self._announced:
            ticket.tell(Progress("waiting", self._announced))

    def abort(self, task: Task) -> None:
        if ticket := self._waiting.pop(task, None):
            ticket.report(Outcome(Reply.given_up(task.request, overdue=False)))
        elif trip := self._out.get(task):
            trip.ticket.aborted = True
            self._notices.abort(trip.number)

    def review(self) -> None:
        """Look for what sends no message: tasks that have started and jobs that have ended."""
        news = self._notices.read()
        for trip in self._out.values():
            if trip.job is None and (job := news.started.get(trip.number)):
                trip.job = job
                trip.ticket.tell(replace(RUNNING, backend_task_id=self._fleet.job_id(job)))
            elif trip.job is None and not self._courier.shares_folder:
                self._run_clock_blind(trip)
        for ending in self._fleet.review(news.ended_jobs):
            self._mourn(ending)
        self._fleet.grow(self.tasks)
        if (reason := self._fleet.reason_to_wait) != self._announced:
            self._announced = reason
            for ticket in self._waiting.values():
                ticket.tell(Progress("waiting", reason))

    def hand_over(self) -> None:
        while self._waiting and len(self._out) < self._fleet.capacity:
            task, ticket = self._waiting.popitem(last=False)
            number, may_decline = next(self._numbers), ticket.declines < _MOST_DECLINES
            try:
                order, shipment = self._courier.pack(task, number, may_decline=may_decline)
                future = self._interchange.submit(order)
            except Exception as error:
                ticket.report(Outcome(failure(error)))
                continue
            self._out[task] = trip = _Trip(ticket, number, shipment, time.monotonic())
            ticket.tell(Progress("waiting", "its worker is getting ready"))
            future.add_done_callback(partial(self._arrived, trip))

    def fail_all(self, reply: Reply) -> None:
        tickets = [*self._waiting.values(), *(trip.ticket for trip in self._out.values())]
        self._waiting.clear()
        self._out.clear()
        for ticket in tickets:
            ticket.report(Outcome(reply))

    def _run_clock_blind(self, trip: _Trip) -> None:
        """The worker times the task from its true start. The controller's clock is a backstop."""
        now, timeout = time.monotonic(), trip.ticket.task.request.timeout
        if trip.clock_renewal <= now < trip.left + _STARTUP_ALLOWANCE:
            trip.clock_renewal = now + timeout / 4 if timeout else math.inf
            trip.ticket.report(RUNNING)

    def _arrived(self, trip: _Trip, future: Future[Answer]) -> None:
        self._defer(partial(self._settle, trip, future))

    def _settle(self, trip: _Trip, future: Future[Answer]) -> None:
        ticket, error = trip.ticket, future.exception()
        job = self._job_of_lost(trip) if error else future.result().job
        self._notices.forget(trip.number, job)
        if self._out.get(ticket.task) is not trip:  # It was reported lost with its job.
            trip.shipment.discard()
            return
        if not error and future.result().refusal:
            self._take_back(trip, future.result())
            return
        del self._out[ticket.task]
        if job is not None and trip.job is None:  # Too quick to be seen running.
            ticket.tell(Progress("running", backend_task_id=self._fleet.job_id(job)))
        try:
            answer = future.result()
            self._courier.shares_folder &= answer.sees_folder
            outcome = self._courier.unpack(ticket.task, trip.shipment, answer)
        except Exception as cause:
            trip.shipment.discard()
            outcome = replace(_outcome_of(cause), bytes_sent=trip.shipment.bytes_sent)
        ticket.report(outcome)

    def _job_of_lost(self, trip: _Trip) -> str | None:
        """A task can start and die between two reviews."""
        return trip.job or self._notices.read().started.get(trip.number)

    def _take_back(self, trip: _Trip, answer: Answer) -> None:
        ticket = trip.ticket
        trip.shipment.discard()
        del self._out[ticket.task]
        self._waiting[ticket.task] = ticket
        self._waiting.move_to_end(ticket.task, last=False)
        if ticket.aborted:  # Its model may be gone with its round, which says nothing of the disk.
            self.abort(ticket.task)
        elif answer.refusal == "folder":
            self._courier.shares_folder = False
        else:
            ticket.declines += 1
            ticket.tell(Progress("waiting", f"{self._fleet.title(answer.job)} ends too soon"))
            self._fleet.retire(answer.job)

    def _mourn(self, ending: Ending) -> None:
        reply = Reply("lost" if ending.preempted else "error", ending.cause)
        outcome = Outcome(reply, preempted=ending.preempted)
        # While other jobs live, a task that was not seen to start is left to Parsl's heartbeats.
        alone = not self._fleet.has_workers
        for task, trip in list(self._out.items()):
            if trip.job == ending.job or alone:
                del self._out[task]
                self._notices.abort(trip.number)  # In case Parsl had not yet sent it anywhere.
                trip.ticket.report(replace(outcome, bytes_sent=trip.shipment.bytes_sent))
        if alone and not ending.had_workers and not self._fleet.is_hopeful:
            while self._waiting:
                self._waiting.popitem(last=False)[1].report(outcome)


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, ManagerLost):
        cause = f"the job on {error.hostname} ended under the task, or stopped answering"
        return Outcome(Reply("lost", cause), preempted=True)
    if isinstance(error, WorkerLost):
        cause = f"a Parsl worker on {error.hostname} died, perhaps for lack of memory"
        return Outcome(Reply("lost", cause))
    return Outcome(failure(error))
