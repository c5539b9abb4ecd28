"""Redrawing a live view from a thread that takes next to none of the run's time."""

from __future__ import annotations

import time
from collections.abc import Callable
from threading import Event, Thread

#: The pause is at least this many times as long as the drawing before it.
_PAUSE_FACTOR = 100
_LONGEST_PAUSE = 5.0


class RefreshThread:
    """A thread that calls `draw` every `interval` seconds, or less often if that is costly."""

    def __init__(self, draw: Callable[[], None], interval: float) -> None:
        self._draw = draw
        self._interval = interval
        self._stopped = Event()
        self._thread = Thread(target=self._run, name="flox-progress", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        pause = self._interval
        while not self._stopped.wait(pause):
            start = time.thread_time()
            self._draw()
            cost = time.thread_time() - start
            pause = max(self._interval, min(_PAUSE_FACTOR * cost, _LONGEST_PAUSE))
