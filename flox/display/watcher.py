"""What the controller tells a display."""

from __future__ import annotations

from typing import NamedTuple

from flox.runs.cells import Row


class Slot(NamedTuple):
    """An endpoint may have several tasks out at once, but only one of each kind and share."""

    endpoint: str
    kind: str = "train"
    share: int = 0


class Watcher:
    """Keeps nothing; a display overrides what it needs. Every call must return at once."""

    def round_started(self, number: int) -> None: ...

    def task_changed(self, slot: Slot, state: str, detail: str = "") -> None:
        """`state` is "waiting" or "running", or else the status with which the task ended."""

    def round_finished(self, row: Row) -> None:
        """It is saved. That may be told from another thread, when the next has started."""

    def round_scored(self, scores: Row) -> None:
        """The last round is scored after all, because the run has stopped there."""

    def close(self) -> None: ...
