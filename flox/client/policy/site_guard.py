"""A site's policy, applied to one task from its arrival to its line in the audit log."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flox.client.data_files.watch import DATA_FINGERPRINT
from flox.client.guard import Guard, log_in_worker, pointing_to_log
from flox.client.operations import OPERATIONS
from flox.client.operations.base import Operation, Output, TaskInputs
from flox.client.policy.code import allowed, build_allowed, refuse_shipped_code
from flox.client.policy.files import FileWatch
from flox.client.policy.modules import SiteModules
from flox.client.policy.releases import release_for
from flox.client.policy.rules import Policy
from flox.core.clock import utc_now
from flox.core.config import checked_built_in_keys
from flox.core.disclosure import withheld
from flox.core.encoding import checksum, length_of
from flox.core.errors import PolicyError, ProtocolError
from flox.core.files.atomic import Bytes
from flox.core.messages import Reply, Request
from flox.core.profiles import PROFILE_KEY
from flox.core.references import resolving_with
from flox.transfer.code.package import Package
from flox.transfer.store import public_url

if TYPE_CHECKING:
    from flox.transfer.code.program import Program


class SiteGuard(Guard):
    """The checks around one task at a site that has a policy."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._files = FileWatch(policy.data_roots)
        self._line: dict[str, Any] = {"time": utc_now(), "id": os.urandom(8).hex()}
        self._modules: SiteModules | None = None
        self._until_finished = ExitStack()

    def facts(self) -> dict[str, Any]:
        return {"policy": self._policy.summary()}

    def admit_store(self, url: str) -> None:
        if url.rstrip("/") not in self._policy.stores:
            raise PolicyError("stores", f"the store {public_url(url)[:200]} is not listed")

    def admit(self, request: Request) -> Operation[Any]:
        policy, config = self._policy, request.config
        said: dict[str, Any] = {
            "task": request.task_id,
            "kind": request.kind,
            "run": request.run_id,
        }
        said |= {key: config.get(key) for key in ("endpoint", "round")}
        self._line |= {key: v if type(v) is int else str(v)[:200] for key, v in said.items()}
        self._write_line("")  # No work is done that could not be logged.
        if request.kind not in OPERATIONS:
            raise PolicyError("release", f"this site knows no operation {request.kind!r:.80}")
        operation = super().admit(request)
        self._release = release_for(operation, policy)
        self._line["release"] = operation.release
        if operation.runs_user_code:
            checked_built_in_keys(config, "the task's config")
            if config.get("data_source") == "framework":
                raise PolicyError("data_roots", "built-in data sets are not loaded under a policy")
            self._files.admit(config)
            self._files.distrust(config)
        self._release.admit(config)
        for previewed in operation.previews(config):
            release_for(previewed, policy).admit(config)
        return operation

    def build(self, code: Package | Program, state_dir: str | None) -> dict[str, Any]:
        package = code if isinstance(code, Package) else code.package()
        names = sorted(str(name)[:200] for name in package.names)[:100]
        route = package.route if self._policy.allow_shipped_code else "installed"
        # The digests of the controller's modules say what ran only where they are compared.
        ran = package._replace(inventory=None) if self._policy.allow_shipped_code else package
        digest = checksum([json.dumps(ran.to_json(), sort_keys=True).encode()])
        self._line["code"] = {"route": route, "digest": digest, "names": names}
        self._files.distrust(package.objects)
        if self._policy.allow_shipped_code:
            return super().build(code, state_dir)
        allowed_code = self._policy.allowed_code
        refuse_shipped_code(package, allowed_code)
        self._modules = SiteModules(package, allowed_code)
        self._until_finished.enter_context(self._modules.importable())
        with self._resolving(), self._files.watching():
            return build_allowed(package, allowed_code, SiteModules.generation)

    def run(self, operation: Operation[Any], inputs: TaskInputs) -> Output:
        self._release.prepare(inputs)
        with (
            self._resolving(),
            self._files.watching() if operation.runs_user_code else nullcontext(),
        ):
            output = super().run(operation, inputs)
        if output.arrays is not None and not self._release.has_arrays:
            raise PolicyError("release", f"a release of {operation.release!r} may hold no arrays")
        return self._release.released(output, inputs)

    def finish(
        self, reply: Reply, update: list[Bytes], error: BaseException | None = None
    ) -> tuple[str, list[Bytes]]:
        self._until_finished.close()
        if self._modules is not None:
            self._line["code"]["modules"] = self._modules.digests
            if refusal := self._modules.refusal:  # The user's own `except` may have caught it.
                reply, update, error = Reply("rejected", str(refusal), foreseen=True), [], refusal
        if self._policy.privacy:
            reply.result.pop(DATA_FINGERPRINT, None)
        details: dict[str, Any] = {}
        if reply.error:
            details = {"error": reply.error, "traceback": reply.traceback, "withheld": withheld()}
        keeps_details = bool(details.get("withheld"))
        if not self._policy.send_tracebacks:
            reply.result.pop(PROFILE_KEY, None)
            reply = replace(reply, traceback="")
            # These two tell only of the policy and of what the controller sent.
            if error is not None and not isinstance(error, PolicyError | ProtocolError):
                reply = replace(reply, error=type(error).__name__, foreseen=True)
                keeps_details = True
        if keeps_details:
            reply = pointing_to_log(reply, self._line["id"])
        text = reply.encode()
        line = self._line | {"status": reply.status, "files": list(self._files.read)}
        line |= {"bytes_out": len(text) + length_of(update), **details}
        try:
            self._write_line(json.dumps(line) + "\n")
        except PolicyError as refusal:
            return Reply("rejected", str(refusal), foreseen=True).encode(), []
        if keeps_details and not self._policy.audit_log:
            log_in_worker(line)
        return text, update

    def _resolving(self) -> Any:
        policy = self._policy
        is_open = policy.allow_shipped_code
        return resolving_with(
            None if is_open else partial(allowed, allowed_code=policy.allowed_code)
        )

    def _write_line(self, line: str) -> None:
        if (path := self._policy.audit_log) is None:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # In one write, so that the lines of two workers do not mix.
            with open(path, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as log:
                if line and log.write(line.encode()) != len(line):
                    raise OSError(0, "the disk is full")
                os.fsync(log.fileno())
        except OSError as error:
            raise PolicyError("audit_log", f"it cannot be written: {error.strerror}") from None
