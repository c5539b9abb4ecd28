"""Keeping the workers from making large updates faster than the controller can fold them."""

from __future__ import annotations

import math
import threading
import time
from weakref import WeakSet

from flox.core.weights import Weights
from flox.transfer.encoded import EncodedWeights

#: The updates that may wait: one that is being folded and the next, or as many as make 64 MiB.
_FEWEST, _BYTES = 2, 2**26
#: A controller that has updates to fold goes from one to the next within these seconds.
_GAP = 0.02


class Flow:
    """Updates that pile up need new pages, or the disk, and take the cores that would fold them.

    Nobody waits while the controller does not fold, as when a slow endpoint has the next turn.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Entered directly, as in `Line`.
        self._changed = threading.Condition(self._lock)
        # Weak, so that a parcel which an interrupt made someone drop holds nobody up.
        self._unused: WeakSet[EncodedWeights] = WeakSet()
        self._in_use: WeakSet[EncodedWeights] = WeakSet()
        self._last_use = -math.inf
        self._closed = False

    def watched(self, parcel: EncodedWeights) -> EncodedWeights:
        """`parcel`, as it is to be given to the controller."""
        with self._lock:
            self._unused.add(watched := _Watched(parcel, self))
            return watched

    def await_room(self, size: int) -> None:
        with self._lock:
            while len(self._unused) >= max(_FEWEST, _BYTES // size) and self._is_folding():
                self._changed.wait(_GAP)

    def opened(self, parcel: EncodedWeights) -> None:
        with self._lock:
            self._in_use.add(parcel)

    def discarded(self, parcel: EncodedWeights) -> None:
        with self._lock:
            self._in_use.discard(parcel)
            self._unused.discard(parcel)
            self._last_use = time.monotonic()
            self._changed.notify_all()

    def close(self) -> None:
        self._closed = True

    def _is_folding(self) -> bool:
        return not self._closed and (bool(self._in_use) or time.monotonic() - self._last_use < _GAP)


class _Watched(EncodedWeights):
    def __init__(self, parcel: EncodedWeights, flow: Flow) -> None:
        super().__init__(parcel.content)
        self._parcel = parcel
        self._flow = flow

    def open(self) -> Weights:
        self._flow.opened(self)
        return self._parcel.open()

    def discard(self) -> None:
        self._parcel.discard()
        self._flow.discarded(self)
