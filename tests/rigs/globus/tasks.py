"""Tasks as the service remembers them."""

import json
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from globus_compute_common import messagepack
from globus_compute_common.messagepack.message_types import Task as TaskMessage
from globus_compute_common.tasks import TaskState


@dataclass(kw_only=True)
class Task:
    function_id: str
    code: str
    arguments: str
    result_serializers: list[str]
    user_endpoint_config: dict
    user_endpoint: str | None
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    state: TaskState = TaskState.WAITING_FOR_EP

    def pack(self):
        """The message that an endpoint gets."""
        buffer = self.code + self.arguments
        return messagepack.pack(TaskMessage(task_id=uuid.UUID(self.id), task_buffer=buffer))


class TaskTable:
    """Open tasks, and the reports of finished ones, which wait on disk until they expire."""

    def __init__(self, limits):
        self._limits = limits
        self._folder = tempfile.TemporaryDirectory(prefix="globus-results-")
        self._lock = threading.Lock()
        self._open = {}
        self._expiry = {}

    def add(self, task):
        with self._lock:
            self._open[task.id] = task

    def finish(self, task, result):
        failed = result.is_error
        report = {
            "task_id": task.id,
            "status": TaskState.FAILED if failed else TaskState.SUCCESS,
            "exception" if failed else "result": result.data,
            "completion_t": str(time.time()),
            "details": result.details or {},
        }
        with self._lock:
            if self._open.pop(task.id, None):
                self._path(task.id).write_text(json.dumps(report, default=str))
                self._expiry[task.id] = time.monotonic() + self._limits.result_lifetime

    def report(self, task_id):
        """What a poll says of a task, or None if it is unknown or has expired."""
        with self._lock:
            self._drop_expired(time.monotonic())
            if task_id in self._open:
                return {"task_id": task_id, "status": self._open[task_id].state}
            if task_id not in self._expiry:
                return None
            soon = time.monotonic() + self._limits.fetched_result_lifetime
            self._expiry[task_id] = min(self._expiry[task_id], soon)
            return json.loads(self._path(task_id).read_text())

    def expire_results(self):
        """Drop every result now, as if its lifetime had passed."""
        with self._lock:
            self._drop_expired(float("inf"))

    def forget(self, task_id):
        """Drop a task that has not finished, as if it had never been submitted."""
        with self._lock:
            self._open.pop(task_id, None)

    def states(self):
        """The state of every task that has not finished, by id. It costs no request."""
        with self._lock:
            return {task.id: task.state.value for task in self._open.values()}

    def close(self):
        with self._lock:
            self._open.clear()
            self._expiry.clear()
            self._folder.cleanup()

    def _drop_expired(self, now):
        for task_id in [task_id for task_id, end in self._expiry.items() if end <= now]:
            del self._expiry[task_id]
            self._path(task_id).unlink()

    def _path(self, task_id):
        return Path(self._folder.name, task_id)
