"""The thread that submits calls: as many in one request as fit, and no faster than allowed."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flox.backends.globus import limits
from flox.backends.globus.calls import Address, Call, CallError
from flox.backends.globus.service.errors import RequestError, RetryCount, as_request_error
from flox.backends.globus.service.rate_limit import RateLimiter

if TYPE_CHECKING:
    from flox.backends.globus.service.api import ServiceAPI

_log = logging.getLogger(__name__)
#: Seconds for which a call waits for others to the same address: a round's tasks come together.
_BATCHING_DELAY = 0.02


@dataclass
class _SubmitQueue:
    ready_at: float
    calls: dict[Call, None] = field(default_factory=dict)
    failures: RetryCount = field(default_factory=RetryCount)


class Sender:
    """Submits the queued calls, oldest address first. An address that fails backs off.

    All methods but `run` are called with the limiter's lock held.
    """

    def __init__(
        self, service: ServiceAPI, limiter: RateLimiter, on_accepted: Callable[[Call], None]
    ) -> None:
        self._service = service
        self._limiter = limiter
        self._lock = limiter.lock
        self._on_accepted = on_accepted
        self._queues: dict[Address, _SubmitQueue] = {}
        self._stopped = False
        with self._lock:
            limiter.senders.add(self._has_submit_waiting)

    def stop(self) -> None:
        self._stopped = True
        self._limiter.senders.discard(self._has_submit_waiting)

    def add(self, call: Call) -> None:
        new_queue = _SubmitQueue(ready_at=time.monotonic() + _BATCHING_DELAY)
        self._queues.setdefault(call.address, new_queue).calls[call] = None

    def withdraw(self, call: Call) -> None:
        queue = self._queues[call.address]
        del queue.calls[call]
        if not queue.calls:
            del self._queues[call.address]

    def run(self) -> None:
        while batch := self._next_batch():
            ids, failure = None, None
            try:
                ids = self._request(batch)
            except Exception as error:
                failure = as_request_error(error)
            with self._lock:
                self._limiter.common.end()
                self._record_response(batch, ids, failure)
                self._lock.notify_all()

    def _has_submit_waiting(self) -> bool:
        return any(not queue.failures for queue in self._queues.values())

    def _next_batch(self) -> list[Call]:
        logged = False
        with self._lock:
            while not self._stopped:
                now = time.monotonic()
                first = min((queue.ready_at for queue in self._queues.values()), default=math.inf)
                due = max(first, self._limiter.common.ready_at)
                if due <= now:
                    self._limiter.common.begin()
                    ready = (queue for queue in self._queues.values() if queue.ready_at <= now)
                    return _take(min(ready, key=lambda queue: next(iter(queue.calls)).made_at))
                if first <= now and due < math.inf and not logged:
                    _log.info("the Globus rate limit holds the next submit for %.1f s", due - now)
                    logged = True
                self._lock.wait(None if due == math.inf else due - now)
        return []

    def _request(self, batch: list[Call]) -> list[str] | None:
        """The new tasks' ids, or None if this turn went on registering the function."""
        address = batch[0].address
        if function_id := address.function_id or self._service.account.function_id:
            return self._service.submit(address, function_id, (call.argument() for call in batch))
        self._service.register()
        return None

    def _record_response(
        self, batch: list[Call], ids: list[str] | None, error: RequestError | None
    ) -> None:
        queue = self._queues[batch[0].address]
        for call in batch:
            call.sending = False
        if error:
            self._back_off(queue, error)
            return
        queue.failures = RetryCount()
        for call, task_id in zip(batch, ids or (), strict=False):
            self.withdraw(call)
            call.accepted(task_id, time.time())
            self._on_accepted(call)
            if call.message["op"] == "put":  # No task waits for a piece, so none would log it.
                _log.info("sent a piece of the model to endpoint %s", call.address.endpoint_id)

    def _back_off(self, queue: _SubmitQueue, error: RequestError) -> None:
        gives_up = queue.failures.add(error)
        queue.ready_at = self._limiter.back_off(error, len(queue.failures))
        if not gives_up:
            _log.info("a submit failed; backing off for %.1f s", queue.ready_at - time.monotonic())
        for call in list(queue.calls):
            if not gives_up:
                call.note(obstacle=f"trying again: {error}")
            else:  # Those behind the batch would fail in the same way.
                self.withdraw(call)
                call.end(CallError("error", str(error)))


def _take(queue: _SubmitQueue) -> list[Call]:
    batch: list[Call] = []
    size = 0
    for call in queue.calls:
        size += call.size
        if batch and size > limits.SUBMIT_BYTES:
            break
        call.sending = True
        batch.append(call)
    return batch
