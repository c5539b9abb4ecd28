"""Deciding who gets a task that a worker holds but has not begun: the worker, or its sender."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

#: Elsewhere than on Linux, a worker gets one task at a time.
SUPPORTED = hasattr(os, "eventfd")


class TaskClaims:
    """A semaphore that counts such tasks. Both sides take from it, and neither ever waits."""

    def __init__(self) -> None:
        flags = os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC if SUPPORTED else 0
        self.descriptor = os.eventfd(0, flags) if SUPPORTED else -1
        self._lock = threading.Lock()

    def issue(self, count: int) -> None:
        os.eventfd_write(self.descriptor, count)

    def withdraw(self) -> int:
        """Take all that are left, and return how many. The worker skips that many last tasks."""
        count = 0
        with self._lock:
            while self.descriptor >= 0 and take(self.descriptor):
                count += 1
        return count

    def close(self) -> None:
        with self._lock:
            descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def take(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        return bool(os.eventfd_read(descriptor))
    return False
