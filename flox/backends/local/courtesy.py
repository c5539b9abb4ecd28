"""Keeping a thread that wakes often from interrupting the worker that wakes it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def waiting_its_turn() -> Iterator[None]:
    """On Linux, the calling thread then takes no core from others when it wakes.

    Its share of the CPU stays the same. A process that it starts meanwhile would inherit this.
    """
    with ExitStack() as undo:
        if sys.platform == "linux":
            with suppress(OSError):  # A sandbox may forbid it.
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
