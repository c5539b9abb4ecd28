"""Stopping a run from another thread, which no signal can reach."""

from __future__ import annotations

import threading
from contextvars import ContextVar

#: Set in the thread of a background run.
stop_request: ContextVar[threading.Event | None] = ContextVar("stop_request", default=None)


class Stopped(BaseException):
    """The exception that unwinds a background run, as Ctrl-C would."""


def raise_if_stopped() -> None:
    request = stop_request.get()
    if request is not None and request.is_set():
        raise Stopped
