"""Running a group's members, each as a task of its own in a process that can be killed."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from flox.client.context import AbortFile, TaskContext
from flox.client.failures import failure
from flox.client.groups.requests import GroupTerms
from flox.client.groups.workers import TASK_VARIABLES, MemberWorkers
from flox.client.guard import GROUP_LINE_VARIABLE
from flox.client.policy.loading import new_guard
from flox.core.errors import BackendError
from flox.core.files.atomic import Bytes
from flox.core.messages import Reply, Request
from flox.transfer.broadcast import Broadcast
from flox.transfer.code.package import Package
from flox.transfer.encoded import EncodedWeights
from flox.workers.channel import PIPE_LIMIT
from flox.workers.environment import working_directory
from flox.workers.process import WorkerProcess
from flox.workers.startup import limit_before_start


@dataclass
class MemberOutcome:
    """The reply of each of a member's attempts, and the last one's arrays."""

    replies: list[Reply] = field(default_factory=list)
    update: EncodedWeights | None = None


@dataclass(kw_only=True, eq=False)
class MemberRunner:
    """Sees each member to its end, with its own deadline and retries."""

    requests: Sequence[Request]
    terms: GroupTerms
    package: Package
    model: Broadcast | None
    #: About how many bytes of arrays a member returns.
    update_size: int
    workers: MemberWorkers
    #: Whether each member gets a new process, whatever its config says.
    isolate: bool
    #: The id of the group's line in the site's audit log, which each member's line names.
    line_id: str
    #: Called whenever a member's own code begins.
    on_start: Callable[[], None]
    #: Given each member's number and outcome, in the members' order, by one thread at a time.
    on_end: Callable[[int, MemberOutcome], None]

    def __post_init__(self) -> None:
        hung = set(self.terms.hung)
        self._waiting = deque(sorted(range(len(self.requests)), key=hung.__contains__))
        self._variables = {name: os.environ[name] for name in TASK_VARIABLES if name in os.environ}
        self._variables[GROUP_LINE_VARIABLE] = self.line_id
        self._deadlines: dict[WorkerProcess, TaskContext] = {}
        self._watching, self._ending = threading.Lock(), threading.Lock()
        self._early: dict[int, MemberOutcome] = {}
        self._turn = 0
        self._is_stopped = False

    def run(self, at_once: int, must_stop: Callable[[], bool]) -> None:
        """Run so many members at once. After `must_stop`, the rest are aborted or not begun."""
        self._is_stopped = must_stop()
        with ThreadPoolExecutor(at_once, "flox-member") as threads:
            left = {threads.submit(self._work) for _ in range(at_once)}
            try:
                while left:
                    done, left = wait(left, AbortFile.CHECK_INTERVAL, FIRST_EXCEPTION)
                    for thread in done:
                        thread.result()
                    self._abort_overdue(everyone=must_stop())
            finally:
                self._abort_overdue(everyone=True)

    def _abort_overdue(self, *, everyone: bool) -> None:
        with self._watching:
            self._is_stopped |= everyone
            for worker, deadline in self._deadlines.items():
                if self._is_stopped or deadline.overdue:
                    worker.abort()

    def _work(self) -> None:
        while True:
            try:
                number = self._waiting.popleft()
            except IndexError:
                return
            outcome = self._outcome_of(self.requests[number])
            # While this thread is folding, others wait here, so updates cannot pile up.
            with self._ending:
                self._early[number] = outcome
                while self._turn in self._early:
                    self.on_end(self._turn, self._early.pop(self._turn))
                    self._turn += 1

    def _outcome_of(self, request: Request) -> MemberOutcome:
        outcome, first = MemberOutcome(), self.terms.first_attempt
        for number in range(first, first + self.terms.retries + 1):
            if self._is_stopped or (outcome.replies and not outcome.replies[-1].may_be_retried):
                break
            own = (
                replace(request, task_id=f"{request.task_id}-try{number}")
                if number > 1
                else request
            )
            try:
                reply, outcome.update = self._attempt(own)
            except (BackendError, OSError) as error:  # There is no room for a file or a process.
                reply = self._as_the_site_allows(own, failure(error), error)
            outcome.replies.append(reply)
        return outcome

    def _attempt(self, request: Request) -> tuple[Reply, EncodedWeights | None]:
        scratch, isolate = self.workers.scratch, self.isolate or bool(request.config.get("isolate"))
        model, is_large = self.model, self.update_size > PIPE_LIMIT
        source: Path | list[Bytes] = scratch.file_of(model) if model else []
        update_file, update = scratch.reserve(self.update_size) if is_large else (None, None)
        worker = self.workers.borrow(request, fresh=isolate, has_code=True)
        on_start, was_answered = partial(self._started, worker, request), False
        self._set_deadline(worker, limit_before_start(request.timeout))
        try:
            worker.send(
                [request.encode()],
                self.package,
                source,
                update_file=update_file,
                on_start=on_start,
                spare_model=lambda: model.chunks if model else [],
                fresh_process=isolate,
                working_folder=working_directory.anchored(""),
                variables=self._variables,
            )
            text, piped = worker.receive(on_start)
            was_answered = True
        finally:
            with self._watching:
                is_overdue = self._deadlines.pop(worker).overdue
            worker.end_task()
            self.workers.give_back(worker, retire=isolate or not was_answered)

        reply = Reply.decode(text)
        if update and (piped or reply.status != "ok"):
            update.discard()
            update = None
        has_died = reply.status == "lost"
        if reply.status in ("lost", "aborted") and (is_overdue or self._is_stopped):
            reply = Reply.given_up(request, overdue=is_overdue)
        if has_died:
            reply = self._as_the_site_allows(request, reply)
        return reply, scratch.keep(piped) if piped else update

    def _started(self, worker: WorkerProcess, request: Request) -> None:
        self._set_deadline(worker, request.timeout)
        self.on_start()

    def _set_deadline(self, worker: WorkerProcess, seconds: float | None) -> None:
        with self._watching:
            self._deadlines[worker] = TaskContext(timeout=seconds)
            if self._is_stopped:
                worker.abort()

    def _as_the_site_allows(
        self, request: Request, reply: Reply, error: Exception | None = None
    ) -> Reply:
        """The reply for a member whose own process could not answer, nor write its audit line."""
        guard = new_guard()
        guard.note_request(request)
        guard.note(sent_with=self.line_id)
        return Reply.decode(guard.finish(reply, [], error)[0])
