"""Keeping the workers from making large updates faster than the controller can fold them."""

from __future__ import annotations

import logging
import math
import threading
import time
from weakref import WeakSet

from flox.backends.base import Task
from flox.backends.task_log import log_task
from flox.core.weights import Weights
from flox.transfer.encoded import EncodedWeights

_log = logging.getLogger(__name__)
#: The updates that may wait: one that is being folded and the next, or as many as make 64 MiB.
_FEWEST, _BYTES = 2, 2**26
#: A controller that has updates to fold goes from one to the next within these seconds.
_GAP = 0.02


class Backpressure:
    """Makes workers wait while large updates pile up, which take memory and the folding's cores.

    Nobody waits while the controller does not fold, as when a slow endpoint has the next turn.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Entered directly, as in `BatchQueue`.
        self._changed = threading.Condition(self._lock)
        # Weak, so that an update which an interrupt made someone drop holds nobody up.
        self._unused: WeakSet[EncodedWeights] = WeakSet()
        self._in_use: WeakSet[EncodedWeights] = WeakSet()
        self._last_use = -math.inf
        self._closed = False

    def tracked(self, update: EncodedWeights) -> EncodedWeights:
        """`update`, wrapped so that it reports when the controller opens and discards it."""
        with self._lock:
            self._unused.add(tracked := _TrackedUpdate(update, self))
            return tracked

    def await_room(self, task: Task) -> None:
        most = max(_FEWEST, _BYTES // task.update_size)
        with self._lock:
            if len(self._unused) >= most and self._is_folding():
                log_task(_log, task, "waiting until earlier updates have been aggregated")
            while len(self._unused) >= most and self._is_folding():
                self._changed.wait(_GAP)

    def opened(self, update: EncodedWeights) -> None:
        with self._lock:
            self._in_use.add(update)

    def discarded(self, update: EncodedWeights) -> None:
        with self._lock:
            self._in_use.discard(update)
            self._unused.discard(update)
            self._last_use = time.monotonic()
            self._changed.notify_all()

    def close(self) -> None:
        self._closed = True

    def _is_folding(self) -> bool:
        return not self._closed and (bool(self._in_use) or time.monotonic() - self._last_use < _GAP)


class _TrackedUpdate(EncodedWeights):
    def __init__(self, update: EncodedWeights, backpressure: Backpressure) -> None:
        super().__init__(update.content)
        self._update = update
        self._backpressure = backpressure

    def open(self) -> Weights:
        self._backpressure.opened(self)
        return self._update.open()

    def discard(self) -> None:
        self._update.discard()
        self._backpressure.discarded(self)
