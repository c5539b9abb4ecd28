"""What the controller knows of the workers at one address, and what it has left in their cache."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias

from flox.backends.globus.calls import Address, Call, CallResult

#: A set of pieces in an endpoint's cache: the `state_dir` that holds it, and its name.
CacheKey: TypeAlias = tuple[str | None, str]


class Site:
    """The workers at one address. Every backend with that address shares it. `lock` guards it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.lock = threading.RLock()
        self.python: tuple[int, int] | None = None
        #: The call that is asking for `python`.
        self.version_call: Call | None = None
        #: What the cache no longer needs. The next task takes the list along.
        self.stale: set[CacheKey] = set()
        #: For each model in the cache that no task uses just now, the function that evicts it.
        self.idle_models: set[Callable[[], None]] = set()
        self._cleanups: list[tuple[Callable[[], None], Path | None]] = []

    @property
    def has_cleanups(self) -> bool:
        return bool(self._cleanups)

    def update_from(self, answer: CallResult, dropped: Iterable[CacheKey] = ()) -> None:
        with self.lock:
            self.stale.difference_update(dropped)
            match answer.fields.get("python"):
                case [3, int(minor)] if 10 <= minor < 100:
                    self.python = 3, minor

    def add_cleanup(self, cleanup: Callable[[], None], *, once_gone: Path | None) -> None:
        """Leave a clean-up for `run_cleanups`, which skips it while the file `once_gone` exists."""
        with self.lock:
            self._cleanups.append((cleanup, once_gone))

    def run_cleanups(self) -> None:
        with self.lock:
            cleanups, self._cleanups = self._cleanups, []
        for cleanup, file in cleanups:
            if file and file.exists():
                self.add_cleanup(cleanup, once_gone=file)
            else:
                cleanup()
