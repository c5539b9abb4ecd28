"""A site's policy, applied to one task from its arrival to its line in the audit log."""

from __future__ import annotations

import json
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flox.client.guard import Guard, log_in_worker, pointing_to_log
from flox.client.operations import OPERATIONS
from flox.client.operations.base import Operation, Output, TaskInputs
from flox.client.policy.audit import AuditLine, bounded
from flox.client.policy.code import allowed, arguments_of, build_allowed, refuse_shipped_code
from flox.client.policy.files import FileWatch
from flox.client.policy.modules import SiteModules
from flox.client.policy.releases import release_for
from flox.client.policy.rules import Policy
from flox.client.policy.spending import SiteSpending
from flox.client.secure.rule import SecureRule
from flox.core.config import checked_built_in_keys
from flox.core.disclosure import withheld
from flox.core.encoding import checksum
from flox.core.errors import MissingExtraError, PolicyError, ProtocolError, TableError
from flox.core.files.atomic import Bytes
from flox.core.messages import Reply, Request
from flox.core.references import resolving_with
from flox.core.system.profiles import PROFILE_KEY
from flox.transfer.code.package import Package
from flox.transfer.store import public_url

if TYPE_CHECKING:
    from flox.transfer.code.program import Program

#: These tell only of the policy, of what the controller sent, of columns' names, and of packages.
_SAFE_TO_SEND = (PolicyError, ProtocolError, TableError, MissingExtraError)


class SiteGuard(Guard):
    """The checks around one task at a site that has a policy."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.sends_paths = policy.send_tracebacks
        self.secure_rule = policy.secure_aggregation or SecureRule(key_file=policy.key_file)
        self._has_privacy_rule = policy.privacy is not None
        self._listed_scores = policy.metrics
        self._files = FileWatch(policy.data_roots, policy.own_files)
        self._line = AuditLine(policy.audit_log)
        self.line_id = self._line.id
        self._line.fields["policy"] = str(policy.path)
        self._spending = SiteSpending(policy, self._line.id)
        self._modules: SiteModules | None = None
        self._until_finished = ExitStack()

    @property
    def host_name(self) -> str | None:
        # A policy that cannot be read may have an alias.
        return None if self._policy.mistake else self._policy.alias or super().host_name

    def admit_message(self, request_text: str | None) -> None:
        if closure := self._policy.closure():
            with suppress(ProtocolError, TypeError, ValueError):
                self._line.note_request(Request.decode(request_text or ""))
            raise closure

    def admit_store(self, url: str) -> None:
        if url.rstrip("/") not in self._policy.stores:
            raise PolicyError("stores", f"the store {public_url(url)[:200]} is not listed")

    def note_request(self, request: Request) -> None:
        self._line.note_request(request)

    def note(self, **fields: Any) -> None:
        self._line.fields |= {key: bounded(value) for key, value in fields.items()}

    def admit(self, request: Request) -> Operation[Any]:
        policy, config = self._policy, request.config
        self._line.note_request(request)
        self._line.check_writable()  # No work is done that could not be logged.
        if request.kind not in OPERATIONS:
            raise PolicyError("release", f"this site knows no operation {request.kind!r:.80}")
        operation = super().admit(request)
        self._release = release_for(operation, policy)
        self._line.fields["release"] = operation.release
        if operation.runs_user_code:
            checked_built_in_keys(config, "the task's config")
            if config.get("data_source") == "framework":
                raise PolicyError("data_roots", "built-in data sets are not loaded under a policy")
            if request.share is not None and request.share not in range(
                config.get("tasks_per_endpoint") or 1
            ):
                raise ProtocolError(f"the task's config has no share {request.share!r:.20}")
            self._files.admit(config)
            self._files.distrust(config)
        previews = (release_for(previewed, policy) for previewed in operation.previews(config))
        self._releases = [self._release, *previews]
        for release in self._releases:
            if policy.secure_aggregation:
                release.admit_masked(is_masked=request.masking is not None)
            release.admit(config)
            self._spending.admit(release.noise)
        return operation

    def build(self, code: Package | Program, state_dir: str | None) -> dict[str, Any]:
        package = code if isinstance(code, Package) else code.package()
        names = sorted(str(name)[:200] for name in package.names)[:100]
        route = package.route if self._policy.allow_shipped_code else "installed"
        # The digests of the controller's modules say what ran only where they are compared.
        ran = package._replace(inventory=None) if self._policy.allow_shipped_code else package
        digest = checksum([json.dumps(ran.to_json(), sort_keys=True).encode()])
        self._line.fields["code"] = {"route": route, "digest": digest, "names": names}
        self._files.distrust(package.objects)
        if self._policy.allow_shipped_code:
            return super().build(code, state_dir)
        allowed_code = self._policy.allowed_code
        refuse_shipped_code(package, allowed_code)
        self._modules = SiteModules(package, allowed_code)
        self._until_finished.enter_context(self._modules.importable())
        with self._resolving(), self._files.watching():
            objects = build_allowed(package, allowed_code, SiteModules.generation)
        self._line.fields["code"]["arguments"] = {
            name: bounded(arguments_of(made))
            for name, made in objects.items()
            if name != "function"
        }
        return objects

    @contextmanager
    def helping(self, request: Request, code: Package) -> Iterator[None]:
        self.admit_message(None)
        self._files.admit(request.config)
        self._files.distrust(request.config)
        with super().helping(request, code), self._resolving(), self._files.watching():
            yield
        if refusal := self._modules and self._modules.refusal:  # The user's code has caught it.
            raise refusal

    @property
    def files_read(self) -> list[str]:
        return list(self._files.read)

    def _perform(self, operation: Operation[Any], inputs: TaskInputs) -> Output:
        for release in self._releases if "trainer" in inputs.objects else ():
            release.admit_trainer(inputs.trainer)
        inputs.task.admit_file, inputs.task.table_limits = (
            self._files.admit_file,
            self._policy.limits,
        )
        inputs.task.note_files_read = lambda files: self._files.read.update(dict.fromkeys(files))
        self._release.prepare(inputs)
        self._spending.prepare(inputs, self._release.noise)
        with (
            self._resolving(),
            self._files.watching() if operation.runs_user_code else nullcontext(),
        ):
            output = self._release.instead(inputs) or super()._perform(operation, inputs)
        if output.arrays is not None and not self._release.has_arrays:
            raise PolicyError("release", f"a release of {operation.release!r} may hold no arrays")
        return self._release.released(output, inputs)

    def charge(self, request: Request) -> dict[str, Any]:
        if refusal := self._policy.closure() or (self._modules and self._modules.refusal):
            raise refusal
        # The site's own budget comes last, so that another's refusal does not use it up.
        told = super().charge(request) | {"site_policy": True}
        return told | ({"site_alias": True} if self._policy.alias else {}) | self._spending.charge()

    def finish(
        self, reply: Reply, update: list[Bytes], error: BaseException | None = None
    ) -> tuple[str, list[Bytes]]:
        self._until_finished.close()
        line = self._line
        if self._modules is not None:
            line.fields["code"]["modules"] = self._modules.digests
            if refusal := self._modules.refusal:  # The user's own `except` may have caught it.
                reply, update, error = Reply("rejected", str(refusal), foreseen=True), [], refusal
        if reply.error:
            line.fields |= {"error": reply.error, "traceback": reply.traceback}
        if reply.error or withheld():
            line.fields["withheld"] = withheld()
        reply, keeps_details = self._as_sent(reply, error)
        text = (pointing_to_log(reply, line.id) if keeps_details else reply).encode()
        line.note_reply(text, update)
        line.fields["files"] = self.files_read
        try:
            line.write()
        except PolicyError as refusal:
            log_in_worker(line.fields | {"status": "rejected", "error_sent": str(refusal)})
            closure = self._policy.closure()
            return Reply("rejected", str(closure or refusal), foreseen=True).encode(), []
        if keeps_details and not self._policy.audit_log:
            log_in_worker(line.fields)
        return text, update

    def _as_sent(self, reply: Reply, error: BaseException | None) -> tuple[Reply, bool]:
        """The reply that the controller gets, and whether the site keeps more of its error."""
        result, keeps_details = reply.result, bool(reply.error and withheld())
        if alias := self._policy.alias:
            host = platform.node()
            result = {k: alias if type(v) is str and v == host else v for k, v in result.items()}
        if self._policy.send_tracebacks:
            return replace(reply, result=result), keeps_details
        result = {key: value for key, value in result.items() if key != PROFILE_KEY}
        reply = replace(reply, result=result, traceback="")
        if error is None or isinstance(error, _SAFE_TO_SEND):
            return reply, keeps_details
        return replace(reply, error=type(error).__name__, foreseen=True), True

    def _resolving(self) -> Any:
        policy = self._policy
        is_open = policy.allow_shipped_code
        return resolving_with(
            None if is_open else partial(allowed, allowed_code=policy.allowed_code)
        )
