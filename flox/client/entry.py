"""Where every backend's task ends up: a request and a model in, a reply and an update out."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from flox.client.cache.worker_cache import worker_cache
from flox.client.compression import compressing
from flox.client.context import AbortFile, Flag, TaskContext, running
from flox.client.data_files.watch import loads_with_own_code, watching_data
from flox.client.delivery import CacheMissError, delivered, release_model
from flox.client.failures import failure as failure
from flox.client.failures import note_task
from flox.client.guard import Guard, answers_to_another_party
from flox.client.machine.hardware import gpu_is_lost, machine_facts
from flox.client.operations.base import Operation, Output, TaskInputs
from flox.client.policy.loading import new_guard
from flox.client.state.endpoint_state import EndpointState
from flox.core.config import TaskConfig
from flox.core.disclosure import withholding
from flox.core.encoding import decode, encode
from flox.core.errors import PolicyError, WeightsError
from flox.core.files.atomic import Bytes
from flox.core.messages import GROUP_KIND, Reply, Request
from flox.core.weights import Weights, copy_of, split_extras
from flox.transfer.code.modules.importing import using_modules
from flox.transfer.code.package import Package
from flox.workers.environment import process_kept, variables_kept, working_directory
from flox.workers.threads import thread_limit

if TYPE_CHECKING:
    from flox.transfer.code.program import Program


def execute(
    request_text: str,
    code: Package | Program,
    load_model: Callable[[], Weights],
    *,
    abort: Flag | None = None,
    on_start: Callable[[], None] = lambda: None,
    fresh_process: bool = False,
    debug: bool = False,
) -> tuple[str, list[Bytes]]:
    """Run one task. Return the encoded reply, and the chunks of the update if there is one.

    Whatever goes wrong is in the reply. `load_model` gives writable arrays of this task's own,
    if one comes with the request. `on_start` is called once the user's code has been imported.
    With `debug`, all of the task runs in this thread, and any error but a refusal is raised.
    """
    with (
        working_directory.kept("" if isinstance(code, Package) else code.working_folder),
        withholding() if answers_to_another_party() else nullcontext(),
    ):
        guard, request = Guard(), None
        try:
            guard = new_guard()
            guard.admit_message(request_text)
            request = Request.decode(request_text)
            if request.kind == GROUP_KIND:
                from flox.client.groups.task import execute_group

                guard.note_request(replace(request, arguments={}))
                here = partial(execute, code=code, debug=True) if debug else None
                return execute_group(
                    request,
                    guard,
                    code,
                    load_model,
                    abort,
                    on_start,
                    isolate=fresh_process,
                    run_here=here,
                )
            operation = guard.admit(request)
            if not operation.runs_user_code:
                on_start()
                result, arrays = guard.run(
                    operation, TaskInputs(request, secure_rule=guard.secure_rule)
                )
                result = result | guard.charge(request)
                return guard.finish(Reply("ok", result=result), _encoded(arrays))
            model = load_model if operation.takes_model else None
            # A Globus or executor worker whose GPU is lost cannot be replaced.
            is_isolated = not fresh_process and (request.config.get("isolate") or gpu_is_lost())
            with using_modules(code.modules) if isinstance(code, Package) else nullcontext():
                if is_isolated and not debug:
                    from flox.client.isolation import execute_isolated

                    package = code if isinstance(code, Package) else code.package()
                    return execute_isolated(request, guard, package, model, abort, on_start)
                model = model and delivered(request, model)
                return _run(operation, request, guard, code, model, abort, on_start)
        except CacheMissError:
            return guard.finish(Reply("missed"), [])
        except BaseException as error:  # Even sys.exit() in a trainer must not end the worker.
            answer = guard.finish(failure(error), [], error)
            if debug and not isinstance(error, PolicyError):
                note_task(error, request)
                raise
            return answer


def execute_bytes(
    request_text: str,
    code: Package | Program,
    model: bytes,
    abort_file: str,
    on_start: Callable[[], None] | None = None,
) -> tuple[str, bytes]:
    """`execute`, with arguments and a result that any executor can carry."""
    reply, update = execute(
        request_text,
        code,
        lambda: decode(bytearray(model)),
        abort=AbortFile(abort_file),
        on_start=on_start or (lambda: None),
    )
    return reply, b"".join(update)


def _run(
    operation: Operation[Any],
    request: Request,
    guard: Guard,
    code: Package | Program,
    load_model: Callable[[], Weights] | None,
    abort: Flag | None,
    on_start: Callable[[], None],
) -> tuple[str, list[Bytes]]:
    # A `Program` runs in the controller's process, whose variables are the user's to change.
    in_worker = isinstance(code, Package)
    # What a module sets up as it is imported must last, but it has no say in flox's variables.
    with variables_kept("FLOX_") if in_worker else nullcontext():
        objects = guard.build(code, request.state_dir)
    threads = request.config.get("threads") or machine_facts()["endpoint_available_cores"]
    config = TaskConfig(request.config, threads=threads)
    if isinstance(folder := config.get("path_dir"), str):
        config["path_dir"] = _anchored(folder)
    state, extras = EndpointState(request), Weights()
    if load_model:
        config["weights"], extras = split_extras(load_model())

    with process_kept() if in_worker else nullcontext(), thread_limit.of(threads):
        on_start()
        task = TaskContext(
            config=config,
            timeout=request.timeout,
            abort=abort,
            state=state,
            extras=extras,
            share=request.share,
            data_seed=request.data_seed,
        )
        task.origin = lambda: (request, code if isinstance(code, Package) else code.package())
        # A site's `min_samples` covers only work on the model, so no other gives a fingerprint.
        is_watched = operation.takes_model and guard.sends_fingerprint(objects["trainer"])
        watched = request if is_watched else replace(request, is_recorded=False)
        own_code = is_watched and loads_with_own_code(objects["client"], objects["trainer"])
        inputs, rejection = TaskInputs(request, task, objects, guard.secure_rule), None
        with running(task), worker_cache.used_by(request.controller_id):
            operation.prepare(inputs)
            compressed = compressing(request, state, lambda: copy_of(config["weights"]))
            masked = _masking(operation, inputs)
            try:
                with watching_data(watched, own_code=own_code, in_worker=in_worker) as data_facts:
                    result, arrays = guard.run(operation, inputs)
                    working_directory.restore()  # The task's umask must not apply to flox's files.
            except WeightsError as error:
                rejection = error

    # A trainer that was told to stop returns half-trained weights, which must not count.
    if task.aborted:
        return guard.finish(Reply.given_up(request, overdue=task.overdue), [])
    if rejection is not None:
        return guard.finish(Reply("rejected", failure(rejection).error), [], rejection)
    result, arrays = masked(compressed(Output(result, arrays)))
    update, version = _encoded(arrays), state.save()
    result = result | data_facts | guard.charge(request)
    release_model(request)
    return guard.finish(Reply("ok", result=result, state_version=version), update)


def _masking(operation: Operation[Any], inputs: TaskInputs) -> Callable[[Output], Output]:
    if inputs.request.masking is None:
        return lambda output: output
    from flox.client.secure.masking import Masker

    return Masker(operation, inputs).masked


def _encoded(arrays: Weights | None) -> list[Bytes]:
    return [] if arrays is None else encode(arrays)


def _anchored(path_dir: str) -> str:
    """A folder's absolute path. Any other text is left to the client, which may know its use."""
    anchored = working_directory.anchored(path_dir)
    return anchored if anchored == path_dir or os.access(anchored, os.F_OK) else path_dir
