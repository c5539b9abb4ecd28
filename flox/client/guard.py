"""The points at which a site's policy can hold a task up."""

from __future__ import annotations

import json
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flox.client.data_files.watch import DATA_FINGERPRINT
from flox.client.folders import POLICY_VARIABLE, cache_dir
from flox.client.operations import operation_in
from flox.client.operations.base import Operation, Output, TaskInputs
from flox.client.operations.train import Train
from flox.client.secure.rule import SecureRule
from flox.core.disclosure import is_withholding, withheld
from flox.core.files.atomic import Bytes
from flox.core.messages import MAX_ERROR_CHARACTERS, Reply, Request
from flox.core.system.clock import utc_now
from flox.core.trainer import Trainer
from flox.transfer.code.package import Package

if TYPE_CHECKING:
    from flox.client.privacy.dpsgd_account import DPSGDAccount
    from flox.transfer.code.program import Program

#: Set for a group's member, to the `line_id` of the group's task. No request can claim to be one.
GROUP_LINE_VARIABLE = "FLOX_GROUP_LINE"
#: The `release` of a group's task that returns its members' updates as one.
GROUP_SUM = "sum of updates"


class Guard:
    """The checks around one task where there is no policy. Only a trainer's DPSGD limits it."""

    #: Whether the endpoint's paths may be named in what is sent.
    sends_paths = True
    secure_rule = SecureRule()
    #: The id of the task's line in the audit log.
    line_id = ""
    #: Whether the site's own rule is what keeps unlisted scores and the data's fingerprint here.
    _has_privacy_rule = False
    #: The scores that may leave. None allows all, unless they would get around noise.
    _listed_scores: Sequence[str] | None = None
    _account: DPSGDAccount | None = None

    @property
    def host_name(self) -> str | None:
        """What the controller is told that this machine is called."""
        return platform.node()

    def admit_message(self, request_text: str | None) -> None:
        """Raise if the site takes nothing at all, not even a piece of a model."""

    def admit_store(self, url: str) -> None: ...

    def note_request(self, request: Request) -> None:
        """Say which task `finish` will be about, where it is not given to `admit`."""

    def note(self, **fields: Any) -> None:
        """Add to the task's line in the audit log."""

    def admit(self, request: Request) -> Operation[Any]:
        """The operation to run. A refusal, here or later, is a `PolicyError`."""
        return operation_in(request)

    def build(self, code: Package | Program, state_dir: str | None) -> dict[str, Any]:
        return code.build(cache_dir(state_dir))

    @contextmanager
    def helping(self, request: Request, code: Package) -> Iterator[None]:
        """Run the user's code in a process that an admitted task has started, under its rules."""
        self.build(code, request.state_dir)
        yield

    @property
    def files_read(self) -> list[str]:
        """The files in the site's data folders that were opened, for its log."""
        return []

    def sends_fingerprint(self, trainer: Trainer) -> bool:
        if not (self._has_privacy_rule or trainer.record_privacy):
            return True
        from flox.client.privacy.scores import is_listed

        return is_listed(DATA_FINGERPRINT, self._listed_scores or ())

    def run(self, operation: Operation[Any], inputs: TaskInputs) -> Output:
        if dpsgd := inputs.record_privacy:
            from flox.client.privacy.dpsgd_account import DPSGDAccount

            self._account = DPSGDAccount(dpsgd, inputs.request, inputs.task)
        result, arrays = self._perform(operation, inputs)
        if self._account:
            self._account.check(must_have_trained=operation.release == Train.release)
        listed = self._listed_scores
        if operation.metrics_prefix and (
            listed is not None or self._has_privacy_rule or self._account
        ):
            from flox.client.privacy.scores import with_listed_scores

            result = with_listed_scores(result, listed or (), operation.metrics_prefix)
        return Output(result, arrays)

    def _perform(self, operation: Operation[Any], inputs: TaskInputs) -> Output:
        return operation.perform(inputs)

    def charge(self, request: Request) -> dict[str, Any]:
        """Pay for a result that is about to leave. Return what it says of that."""
        return self._account.charge(task_names(request)) if self._account else {}

    def finish(
        self, reply: Reply, update: list[Bytes], error: BaseException | None = None
    ) -> tuple[str, list[Bytes]]:
        """What leaves the endpoint. `error` is what the task raised."""
        if reply.error and (kept := withheld()):
            line = {"time": utc_now(), "id": os.urandom(8).hex(), "error": reply.error}
            log_in_worker(line | {"withheld": kept})
            reply = pointing_to_log(reply, line["id"])
        return reply.encode(), update


def task_names(request: Request) -> dict[str, Any]:
    """What the controller calls a task, cut to a size that suits a log or a ledger."""
    said: dict[str, Any] = {"task": request.task_id, "kind": request.kind, "run": request.run_id}
    config = request.config if isinstance(request.config, dict) else {}
    said |= {key: config.get(key) for key in ("endpoint", "round")}
    return {key: value if type(value) is int else str(value)[:200] for key, value in said.items()}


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
