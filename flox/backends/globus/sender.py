"""The thread that submits calls: as many in one request as fit, and no faster than allowed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flox.backends.globus import limits
from flox.backends.globus.budget import Budget
from flox.backends.globus.calls import Address, Call, Fault
from flox.backends.globus.refusals import Failures, Refusal, as_refusal

if TYPE_CHECKING:
    from flox.backends.globus.service import Service

#: Seconds for which a call waits for others to the same address: a round's tasks come together.
_GATHERING = 0.02


@dataclass
class Registration:
    """The id of the function that this process registered, once it has."""

    function_id: str | None = None


@dataclass
class _Queue:
    ready_at: float
    calls: dict[Call, None] = field(default_factory=dict)
    failures: Failures = field(default_factory=Failures)


class Sender:
    """The address with the oldest call is served first. One that fails steps aside.

    All methods but `run` are called with the budget's lock held.
    """

    def __init__(
        self,
        service: Service,
        budget: Budget,
        registration: Registration,
        on_accepted: Callable[[Call], None],
    ) -> None:
        self._service = service
        self._budget = budget
        self._lock = budget.lock
        self._registration = registration
        self._on_accepted = on_accepted
        self._queues: dict[Address, _Queue] = {}
        self._stopped = False
        with self._lock:
            budget.claims.add(self._needs_budget)

    def stop(self) -> None:
        self._stopped = True
        self._budget.claims.discard(self._needs_budget)

    def add(self, call: Call) -> None:
        queue = self._queues.setdefault(call.address, _Queue(time.monotonic() + _GATHERING))
        queue.calls[call] = None

    def withdraw(self, call: Call) -> None:
        queue = self._queues[call.address]
        del queue.calls[call]
        if not queue.calls:
            del self._queues[call.address]

    def run(self) -> None:
        while batch := self._next_batch():
            ids, refusal = None, None
            try:
                ids = self._request(batch)
            except Exception as error:
                refusal = as_refusal(error)
            with self._lock:
                self._budget.common.end()
                self._settle(batch, ids, refusal)
                self._lock.notify_all()

    def _needs_budget(self) -> bool:
        return any(not queue.failures for queue in self._queues.values())

    def _next_batch(self) -> list[Call]:
        with self._lock:
            while not self._stopped:
                now = time.monotonic()
                first = min((queue.ready_at for queue in self._queues.values()), default=math.inf)
                due = max(first, self._budget.common.ready_at)
                if due <= now:
                    self._budget.common.begin()
                    ready = (queue for queue in self._queues.values() if queue.ready_at <= now)
                    return _take(min(ready, key=lambda queue: next(iter(queue.calls)).made_at))
                self._lock.wait(None if due == math.inf else due - now)
        return []

    def _request(self, batch: list[Call]) -> list[str] | None:
        """The new tasks' ids, or None if this turn went on registering the function."""
        address = batch[0].address
        if function_id := address.function_id or self._registration.function_id:
            return self._service.submit(address, function_id, (call.argument() for call in batch))
        self._registration.function_id = self._service.register()
        return None

    def _settle(self, batch: list[Call], ids: list[str] | None, refusal: Refusal | None) -> None:
        queue = self._queues[batch[0].address]
        for call in batch:
            call.leaving = False
        if refusal:
            self._step_aside(queue, refusal)
            return
        queue.failures = Failures()
        for call, task_id in zip(batch, ids or (), strict=False):
            self.withdraw(call)
            call.accepted(task_id)
            self._on_accepted(call)

    def _step_aside(self, queue: _Queue, refusal: Refusal) -> None:
        is_hopeless = queue.failures.add(refusal)
        backoff = self._budget.backoff(len(queue.failures))
        queue.ready_at = time.monotonic() + backoff
        if refusal.pause is not None:
            self._budget.pause(max(refusal.pause, backoff))
        for call in list(queue.calls):
            if not is_hopeless:
                call.note(trouble=f"trying again: {refusal}")
            else:  # Those behind the batch would meet the same end.
                self.withdraw(call)
                call.end(Fault("error", str(refusal)))


def _take(queue: _Queue) -> list[Call]:
    batch: list[Call] = []
    size = 0
    for call in queue.calls:
        size += call.size
        if batch and size > limits.SUBMIT_BYTES:
            break
        call.leaving = True
        batch.append(call)
    return batch
