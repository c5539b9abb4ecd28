"""The points at which a site's policy can hold a task up."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flox.client.folders import POLICY_VARIABLE, cache_dir
from flox.client.operations import operation_in
from flox.client.operations.base import Operation, Output, TaskInputs
from flox.core.clock import utc_now
from flox.core.disclosure import is_withholding, withheld
from flox.core.files.atomic import Bytes
from flox.core.messages import MAX_ERROR_CHARACTERS, Reply, Request
from flox.transfer.code.package import Package

if TYPE_CHECKING:
    from flox.transfer.code.program import Program


class Guard:
    """The checks around one task where there is no policy. It allows everything."""

    def facts(self) -> dict[str, Any]:
        """What `Controller.check` shows of the policy."""
        return {}

    def admit_store(self, url: str) -> None: ...

    def admit(self, request: Request) -> Operation[Any]:
        """The operation to run. A refusal, here or later, is a `PolicyError`."""
        return operation_in(request)

    def build(self, code: Package | Program, state_dir: str | None) -> dict[str, Any]:
        return code.build(cache_dir(state_dir))

    def run(self, operation: Operation[Any], inputs: TaskInputs) -> Output:
        return operation.perform(inputs)

    def finish(
        self, reply: Reply, update: list[Bytes], error: BaseException | None = None
    ) -> tuple[str, list[Bytes]]:
        """What leaves the endpoint. `error` is what the task raised."""
        if reply.error and (kept := withheld()):
            line = {"time": utc_now(), "id": os.urandom(8).hex(), "error": reply.error}
            log_in_worker(line | {"withheld": kept})
            reply = pointing_to_log(reply, line["id"])
        return reply.encode(), update


def pointing_to_log(reply: Reply, line_id: str) -> Reply:
    pointer = f". The site keeps the details, as {line_id}"
    cause = reply.error[: MAX_ERROR_CHARACTERS - len(pointer)].rstrip(". ")
    return replace(reply, error=cause + pointer)


def log_in_worker(line: dict[str, Any]) -> None:
    """Print a line to the worker's log, for a site that has no audit log."""
    with suppress(OSError, ValueError):
        print(json.dumps(line), file=sys.stderr, flush=True)


def answers_to_another_party() -> bool:
    """Whether the site has a policy, or the task came through Globus."""
    return POLICY_VARIABLE in os.environ or is_withholding()
