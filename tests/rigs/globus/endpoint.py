"""An endpoint as the service sees it, and all that can go wrong on the way to it."""

import threading
import uuid

from globus_compute_common.messagepack.message_types import Result, ResultErrorDetails
from globus_compute_common.tasks import TaskState
from globus_compute_sdk.serialize import ComputeSerializer, JSONData

from tests.rigs.globus.server import ApiError


def on_json(edit):
    """Turn a function of a JSON value into a `rewrite_arguments` or `rewrite_result` hook."""
    strategy = JSONData()
    return lambda serialized: strategy.serialize(edit(strategy.deserialize(serialized)))


class Endpoint:
    """Passes tasks to `runner.run(task, on_result)`, and their results to the task table.

    The two hooks take and return serialized text, header included: `rewrite_arguments` that of a
    task's positional arguments, and `rewrite_result` that of a value that a task returned.
    """

    def __init__(self, runner, tasks, owner, *, allowed_functions=None):
        self.id = str(uuid.uuid4())
        self.runner = runner
        self.owner = owner
        self.multi_user = False
        self.authentication_policy = None
        self.allowed_functions = allowed_functions
        self.user_endpoint_config = None  # of the latest task
        self.online = True
        self.tasks_to_lose = 0
        self.tasks_to_repeat = 0
        self.failures = []
        self.rewrite_arguments = None
        self.rewrite_result = None
        self._tasks = tasks
        self._refusing = False
        self._holding_as = None
        self._held = []
        self._lock = threading.RLock()

    def go_offline(self, *, refuse=False):
        with self._lock:
            self.online, self._refusing = False, refuse
            self._holding_as = TaskState.WAITING_FOR_EP

    def wait_for_nodes(self):
        with self._lock:
            self._holding_as = TaskState.WAITING_FOR_NODES

    def resume(self):
        """Come back online, or get the nodes, and run what has queued."""
        with self._lock:
            self.online, self._refusing, self._holding_as = True, False, None
            while self._held:
                self._dispatch(self._held.pop(0))

    def access_forbidden(self):
        reason = f"Unauthorized access to endpoint {self.id}"
        return ApiError(403, "ENDPOINT_ACCESS_FORBIDDEN", reason)

    def check_admits(self, account):
        """To the service, a multi-user endpoint is open to all: its own mapping then decides."""
        if not self.multi_user and self.owner not in account:
            raise self.access_forbidden()

    def start_user_endpoint(self, identity_set, options):
        """The id of the user endpoint that takes a submit's tasks, if the runner has such."""
        start = getattr(self.runner, "start_user_endpoint", None)
        return start and start(identity_set, options)

    def check_accepts(self, function_id):
        if self._refusing:
            raise ApiError(409, "ENDPOINT_NOT_ONLINE", f"Endpoint {self.id} is not online")
        if self.allowed_functions is not None and function_id not in self.allowed_functions:
            reason = f"Function {function_id} not permitted on endpoint {self.id}"
            raise ApiError(403, "FUNCTION_NOT_PERMITTED", reason)

    def accept(self, task):
        with self._lock:
            self.user_endpoint_config = task.user_endpoint_config
            self._tasks.add(task)
            if self._holding_as:
                task.state = self._holding_as
                self._held.append(task)
            else:
                self._dispatch(task)

    def _dispatch(self, task):
        if self.rewrite_arguments:
            args, kwargs = ComputeSerializer.unpack_buffers(task.arguments)
            task.arguments = ComputeSerializer.pack_buffers([self.rewrite_arguments(args), kwargs])
        if self.failures:
            details = ResultErrorDetails(code="RemoteExecutionError", user_message="")
            result = Result(task_id=task.id, data=self.failures.pop(0), error_details=details)
            self._tasks.finish(task, result)
        elif self.tasks_to_lose:
            self.tasks_to_lose -= 1
            task.state, task.arguments = TaskState.RUNNING, ""
        elif self.tasks_to_repeat:
            self.tasks_to_repeat -= 1
            self.runner.run(task, lambda _first_result: self._run(task))
        else:
            self._run(task)

    def _run(self, task):
        self.runner.run(task, lambda result: self._finish(task, result))

    def _finish(self, task, result):
        if self.rewrite_result and not result.is_error:
            result.data = self.rewrite_result(result.data)
        self._tasks.finish(task, result)
