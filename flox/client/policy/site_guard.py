"""A site's policy, applied to one task from its arrival to its line in the audit log."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flox.client.context import current_task
from flox.client.data_files import DATA_FINGERPRINT
from flox.client.guard import Guard, log_in_worker, pointing_to_log
from flox.client.jobs import Done, Job
from flox.client.policy import histograms, release
from flox.client.policy.code import allowed, build_allowed, refuse_shipped_code
from flox.client.policy.files import FileWatch
from flox.client.policy.modules import StudyModules
from flox.client.policy.rules import Policy
from flox.core.atomic import Bytes
from flox.core.clock import utc_now
from flox.core.config import VARIATES_KEY, checked_built_in_keys
from flox.core.disclosure import withheld
from flox.core.encoding import checksum, length_of
from flox.core.errors import PolicyError, ProtocolError
from flox.core.messages import Kind, Reply, Request
from flox.core.profiles import PROFILE_KEY
from flox.core.references import resolving_with
from flox.core.weights import copy_of
from flox.transfer.code.package import Package
from flox.transfer.store import public_url

if TYPE_CHECKING:
    from flox.transfer.code.program import Program


class SiteGuard(Guard):
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._files = FileWatch(policy.data_roots)
        self._line: dict[str, Any] = {"time": utc_now(), "id": os.urandom(8).hex()}
        self._modules: StudyModules | None = None
        self._until_finished = ExitStack()

    def facts(self) -> dict[str, Any]:
        return {"policy": self._policy.summary()}

    def admit_store(self, url: str) -> None:
        if url.rstrip("/") not in self._policy.stores:
            raise PolicyError("stores", f"the store {public_url(url)[:200]} is not listed")

    def admit(self, request: Request) -> None:
        policy, config = self._policy, request.config
        said: dict[str, Any] = {
            "task": request.task_id,
            "kind": request.kind,
            "run": request.run_id,
        }
        said |= {key: config.get(key) for key in ("endpoint", "round")}
        self._line |= {key: v if type(v) is int else str(v)[:200] for key, v in said.items()}
        self._write_line("")  # No work is done that could not be logged.
        if request.kind == "echo":
            return
        checked_built_in_keys(config, "the task's config")
        if config.get("data_source") == "framework":
            raise PolicyError("data_roots", "built-in data sets are not loaded under a policy")
        self._files.admit(config)
        self._files.distrust(config)
        if request.kind in ("train", "probe"):
            release.check_request(policy.min_samples, config)
        if not policy.allow_auc:
            histograms.check_request(request.kind, config)
        if policy.privacy and config.get(VARIATES_KEY):
            raise PolicyError("privacy", "Scaffold's extras would leave without noise")
        if policy.privacy and request.kind == "local":
            raise PolicyError("privacy", "the local model would leave without noise")
        if policy.privacy and (request.kind == "initial" or config.get("flox_structure") == {}):
            raise PolicyError(
                "privacy",
                "a first model made here would leave without noise. Give the controller "
                "initial_weights, or list an endpoint without this rule first",
            )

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
        self._modules = StudyModules(package, allowed_code)
        self._until_finished.enter_context(self._modules.importable())
        with self._resolving(), self._files.watching():
            return build_allowed(package, allowed_code, StudyModules.generation)

    def run(self, kind: Kind, job: Job) -> Done:
        policy, config = self._policy, job.config
        task = current_task()
        if policy.min_samples:
            shares = (kind in ("train", "probe") and config.get("tasks_per_endpoint")) or 1
            task.check_loaded = partial(release.check_loaded, policy.min_samples, shares)
            release.hold_steps(policy.min_samples, config)
        # Training may change the model in place.
        start = copy_of(config["weights"]) if policy.privacy and kind == "train" else None
        with self._resolving(), self._files.watching():
            result, weights = super().run(kind, job)
        if not policy.allow_auc:
            result = histograms.released(kind, result)
        # A probe, and the first model of a trainer that brings its own data, may know no rows.
        if policy.min_samples and (kind in ("train", "evaluate") or result.get("samples_count")):
            release.check_result(policy.min_samples, result)
        if policy.privacy and start is not None and weights is not None:
            buffers, seed = job.trainer.buffer_names(), config.get("seed")
            weights = release.privatized(weights, start, buffers, policy.privacy, seed)
            result = release.private_result(result, policy.privacy)
        return result, weights

    def finish(
        self, reply: Reply, update: list[Bytes], error: BaseException | None = None
    ) -> tuple[str, list[Bytes]]:
        self._until_finished.close()
        if self._modules is not None:
            self._line["code"]["modules"] = self._modules.digests
            if refusal := self._modules.refusal:  # The study's own `except` may have caught it.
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
