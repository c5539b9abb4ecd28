"""The one costly thing that a process keeps between tasks. No result may depend on it."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from flox.client.machine.hardware import free_unused_memory
from flox.core.errors import SettingsError

IDLE_VARIABLE = "FLOX_CACHE_SECONDS"
#: Longer than most waits for a round's slowest site, after which a new build costs little more.
IDLE_SECONDS = 300

_owner: ContextVar[str] = ContextVar("flox_cache_owner", default="")


class WorkerCache:
    """Keeps one value for one controller, until another comes or the process has been idle.

    One, because a second model might not fit beside the first.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[str, object] = {}
        self._declined = ""
        self._users = 0
        self._timer: threading.Timer | None = None

    @contextmanager
    def used_by(self, controller_id: str) -> Iterator[None]:
        """Let the block keep a value, and find what earlier ones kept for the same controller."""
        with self._lock:
            self._users += 1
            if self._timer:
                self._timer.cancel()
                self._timer = None
        if controller_id:
            self._release_others(controller_id)
        token = _owner.set(controller_id)
        try:
            yield
        finally:
            _owner.reset(token)
            with self._lock:
                self._users -= 1
                if self._values and not self._users:
                    self._timer = threading.Timer(_idle_seconds(), self._release_others)
                    self._timer.daemon = True
                    self._timer.start()

    @property
    def is_open(self) -> bool:
        """Whether this thread works for a controller that has a use for the cache."""
        return _owner.get() not in ("", self._declined)

    def decline(self) -> None:
        """Close the cache for this controller, whose value costs more to keep than to make."""
        self._declined = _owner.get()

    def take(self) -> object:
        """Remove and return the kept value, or None. After an error it is therefore gone."""
        return self._values.pop(_owner.get(), None)

    def keep(self, value: object) -> None:
        if _idle_seconds():
            self._values = {_owner.get(): value}

    def release(self, controller_id: str) -> None:
        if self._declined == controller_id:
            self._declined = ""
        if self._values.pop(controller_id, None) is not None:
            free_unused_memory()

    def _release_others(self, controller_id: str = "") -> None:
        for other in self._values.keys() - {controller_id}:
            self.release(other)


def _idle_seconds() -> float:
    text = os.environ.get(IDLE_VARIABLE, str(IDLE_SECONDS))
    if not text.replace(".", "", 1).isdecimal():
        raise SettingsError(f"{IDLE_VARIABLE} must be a number of seconds, not {text!r:.40}")
    return min(float(text), threading.TIMEOUT_MAX)


worker_cache = WorkerCache()
