"""Tasks that were written off but may still be running."""

from __future__ import annotations

import time
from collections import defaultdict


class Backlog:
    """Keeps a silent endpoint from being given a pile of tasks, without giving it up.

    After one unanswered task it is asked again at once. From the second on, each doubles the
    pause before the next, because a task can also vanish and never be answered.
    """

    def __init__(self) -> None:
        self._unanswered: dict[str, set[str]] = defaultdict(set)
        self._pause_end: dict[str, float] = {}

    def written_off(self, endpoint: str, task_id: str, waited: float) -> None:
        tasks = self._unanswered[endpoint]
        tasks.add(task_id)
        self._pause_end[endpoint] = time.monotonic() + waited * 2 ** (len(tasks) - 1)

    def answered_late(self, endpoint: str, task_id: str) -> None:
        self._unanswered[endpoint].discard(task_id)

    def answered(self, endpoint: str) -> None:
        self._unanswered.pop(endpoint, None)

    def reason_to_skip(self, endpoint: str) -> str | None:
        count = len(self._unanswered.get(endpoint, ()))
        if count < 2 or (pause := self._pause_end[endpoint] - time.monotonic()) <= 0:
            return None
        return (
            f"still busy with {count} earlier tasks; asked again in {pause:.0f} s or when one ends"
        )
