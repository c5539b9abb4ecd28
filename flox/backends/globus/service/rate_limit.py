"""When the next request may go, so that the service never has to refuse one."""

from __future__ import annotations

import functools
import heapq
import math
import threading
import time
from collections.abc import Callable

from flox.backends.globus import limits
from flox.backends.globus.service.errors import RequestError


class RequestQuota:
    """A quota of `count` requests in any `seconds`. The limiter's lock guards it."""

    def __init__(self, count: int, seconds: float) -> None:
        self._seconds = seconds
        self._free_at = [-math.inf] * count

    @property
    def ready_at(self) -> float:
        return self._free_at[0] if self._free_at else math.inf

    def begin(self) -> None:
        heapq.heappop(self._free_at)

    def end(self) -> None:
        """Count a request from its reply: the service may count it at any time until then."""
        heapq.heappush(self._free_at, time.monotonic() + self._seconds)

    def charge(self) -> None:
        """Count a request that was made elsewhere just now."""
        if self._free_at:
            self.begin()
            self.end()

    def pause(self, until: float) -> None:
        self._free_at = sorted(max(free_at, until) for free_at in self._free_at)


class RateLimiter:
    """The service's rate limit, in two parts.

    `common` may be spent in a burst, and submits come first. `polls` is spread evenly, so that
    results still come in while a long queue of submits waits.
    """

    def __init__(self, window: float) -> None:
        self.window = window
        #: Guards the limiter, and the queues and calls of every connection that draws on it.
        self.lock = threading.Condition()
        #: Each says whether one connection has a submit waiting.
        self.senders: set[Callable[[], bool]] = set()
        self.common = RequestQuota(limits.REQUESTS - limits.RESERVED_FOR_POLLS, self.window)
        self.polls = RequestQuota(1, self.window / limits.RESERVED_FOR_POLLS)

    @property
    def spare_at(self) -> float:
        """When a request other than a submit may draw on `common`."""
        return math.inf if any(waits() for waits in self.senders) else self.common.ready_at

    def back_off(self, error: RequestError, failures: int) -> float:
        """Return when a request may be made again that has failed so many times in a row."""
        now, seconds = time.monotonic(), self.window * min(1.0, 0.025 * 2.0 ** min(failures, 10))
        if error.pause is not None:  # A 429: another program uses this identity, so all must wait.
            for quota in (self.common, self.polls):
                quota.pause(now + max(error.pause, seconds))
        return now + seconds


@functools.cache
def limiter_of(service_url: str, window: float) -> RateLimiter:
    """The process's one limiter: the service counts across runs, and across a user's clients."""
    return RateLimiter(window)
