"""A group's task, from its request to its reply.

This process runs none of the user's code, and reads no data. Each member goes through `execute` in
a worker, under a guard of its own, so only what a site's policy has released is summed here.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING

from flox.client.compression import compressing
from flox.client.context import Flag, TaskContext
from flox.client.delivery import delivered, release_model
from flox.client.groups.members import MemberOutcome, MemberRunner
from flox.client.groups.requests import GroupTerms, SumTerms, unpack_requests
from flox.client.groups.results import GroupResult, GroupSum
from flox.client.groups.workers import kept_workers
from flox.client.guard import GROUP_LINE_VARIABLE, GROUP_SUM, Guard, answers_to_another_party
from flox.client.machine.hardware import machine_facts
from flox.client.operations import operation_in
from flox.client.policy.loading import new_guard
from flox.client.state.endpoint_state import EndpointState
from flox.core.encoding import encode
from flox.core.files.atomic import Bytes
from flox.core.messages import Reply, Request
from flox.core.weights import Weights, copy_of, split_extras, widened, with_extras
from flox.transfer.broadcast import Broadcast
from flox.transfer.code.package import Package
from flox.transfer.encoded import EncodedWeights
from flox.workers.environment import variables_kept

if TYPE_CHECKING:
    from flox.transfer.code.program import Program

#: Seconds for which idle workers are kept: between rounds, and after a run's last. A Globus worker
#: outlives the run, and is not told of its end.
_KEEP_SECONDS, _KEEP_AT_THE_END = 600.0, 10.0


def execute_group(
    request: Request,
    guard: Guard,
    code: Package | Program,
    load_model: Callable[[], Weights],
    abort: Flag | None,
    on_start: Callable[[], None],
    *,
    isolate: bool,
    run_here: Callable[..., tuple[str, list[Bytes]]] | None = None,
) -> tuple[str, list[Bytes]]:
    """Run the members, and return as `execute` does. For debugging, `run_here` runs each."""
    task = _GroupTask(request, guard, load_model, on_start)
    if run_here:
        task.run_in_turn(run_here)
    else:
        task.run_in_workers(code if isinstance(code, Package) else code.package(), abort, isolate)
    if abort and abort.is_set():
        return guard.finish(Reply.given_up(request, overdue=False), [])
    # The members that ended first were released long ago, and the site may have closed since.
    new_guard().admit_message(None)
    return task.answer()


class _GroupTask:
    def __init__(
        self,
        request: Request,
        guard: Guard,
        load_model: Callable[[], Weights],
        on_start: Callable[[], None],
    ) -> None:
        self._request = request
        self._guard = guard
        self._on_start = on_start
        self._began: float | None = None
        self._terms = GroupTerms(**request.group_terms or {})
        self._members = unpack_requests(request.arguments["members"], self._terms)
        operations = list(map(operation_in, self._members))
        self._sent = delivered(request, load_model)() if operations[0].takes_model else {}
        self._model, extras = split_extras(self._sent)
        self._state = EndpointState(request)
        self._compressed = compressing(request, self._state, lambda: widened(self._model))
        self._update_size, self._result = 0, GroupResult()
        if summing := request.arguments["sum"]:
            self._update_size = operations[0].reply_size(self._model, extras).expected
            self._result = GroupSum(operations, self._model, SumTerms(**summing))

    def run_in_workers(self, package: Package, abort: Flag | None, isolate: bool) -> None:
        config = self._members[0].config
        is_last = config.get("round", 0) >= config.get("total_rounds", 0)
        keep_seconds = _KEEP_AT_THE_END if is_last else _KEEP_SECONDS
        round_left = TaskContext(timeout=_seconds_left(self._terms), abort=abort)
        with (
            kept_workers.lease(keep_seconds=keep_seconds, until=abort) as workers,
            closing(Broadcast(self._sent)) if self._sent else nullcontext() as model,
        ):
            runner = MemberRunner(
                requests=self._members,
                terms=self._terms,
                package=package,
                model=model,
                update_size=self._update_size,
                workers=workers,
                isolate=isolate,
                line_id=self._guard.line_id,
                on_start=self._start,
                on_end=self._result.add,
            )
            at_once = _members_at_once(self._members, self._terms, workers.tasks_on_gpus(config))
            runner.run(at_once, must_stop=lambda: round_left.aborted)

    def run_in_turn(self, run: Callable[..., tuple[str, list[Bytes]]]) -> None:
        self._start()
        for number, member in enumerate(self._members):
            with variables_kept(GROUP_LINE_VARIABLE):
                os.environ[GROUP_LINE_VARIABLE] = self._guard.line_id
                text, chunks = run(member.encode(), load_model=lambda: copy_of(self._sent))
            update = EncodedWeights(bytearray().join(chunks)) if chunks else None
            self._result.add(number, MemberOutcome([Reply.decode(text)], update))

    def answer(self) -> tuple[str, list[Bytes]]:
        output, version = self._result.output(), None
        if output.result.get("samples_count"):
            output, version = self._compressed(output), self._state.save()
            self._guard.note(release=GROUP_SUM)
        self._guard.note(
            members=[self._members[n].config["endpoint"] for n in self._result.succeeded()]
        )
        runtime = time.perf_counter() - self._began if self._began else 0.0
        result = output.result | {"task_runtime": runtime, "clock": time.time()}
        reply = Reply("ok", result=result, state_version=version)
        release_model(self._request)
        arrays = with_extras(output.arrays or {}, self._result.extras_beside())
        return self._guard.finish(reply, encode(arrays))

    def _start(self) -> None:
        """The task starts with its first member's own code."""
        if self._began is None:
            self._began = time.perf_counter()
            self._on_start()


def _seconds_left(terms: GroupTerms) -> float | None:
    """What is left of the round. Only the two wall clocks can tell how long the task has waited."""
    if terms.cutoff is None:
        return None
    began, seconds = terms.cutoff
    waited = time.time() - began
    # Beyond these bounds, either nobody waits for the reply any more, or the clocks disagree.
    return max(seconds - waited, 0.0) if 0 <= waited <= seconds + terms.overtime else seconds


def _members_at_once(requests: Sequence[Request], terms: GroupTerms, on_gpus: int) -> int:
    """How many members fit this task's share of the machine."""
    cores = machine_facts()["endpoint_available_cores"]
    if terms.workers:  # The user has chosen how many tasks run at once, unless a site decides.
        most = min(terms.workers, cores) if answers_to_another_party() else terms.workers
        count = most // terms.tasks
    elif on_gpus:  # A GPU may have room for only one model.
        count = on_gpus
    else:
        # Parsl's pool, which Globus uses too, says how many tasks can share the node.
        beside = min(terms.tasks, float(os.environ.get("PARSL_WORKER_COUNT") or math.inf))
        threads = max(request.config.get("threads") or cores for request in requests)
        count = int(cores // (beside * threads))
    return max(1, min(count, len(requests)))
