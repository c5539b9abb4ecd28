"""Log lines about one task, which name it and its endpoint in the same way on every backend."""

from __future__ import annotations

import logging

from flox.backends.base import Task


def log_task(
    log: logging.Logger, task: Task, message: str, *values: object, level: int = logging.INFO
) -> None:
    if log.isEnabledFor(level):
        names = task.request.config.get("endpoint"), task.request.kind, task.request.task_id
        log.log(level, f"endpoint %r, %s task %s: {message}", *names, *values, stacklevel=2)
