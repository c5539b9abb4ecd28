"""Running a task in a process that ends with it, so that all its memory is returned."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from flox.client.context import AbortFile, Flag, TaskContext
from flox.client.guard import Guard
from flox.core.encoding import encode
from flox.core.files.atomic import Bytes
from flox.core.messages import Reply, Request
from flox.core.weights import Weights
from flox.transfer.code.package import Package
from flox.workers.process import WorkerProcess
from flox.workers.scratch import Scratch
from flox.workers.startup import limit_before_start


def execute_isolated(
    request: Request,
    guard: Guard,
    package: Package,
    load_model: Callable[[], Weights] | None,
    abort: Flag | None,
    on_start: Callable[[], None],
) -> tuple[str, list[Bytes]]:
    """Run a task as `execute` does, in a process that can be killed."""
    model = encode(load_model()) if load_model else []
    started = threading.Event()
    with ExitStack() as cleanup:
        scratch = Scratch()
        cleanup.callback(scratch.close)
        worker = WorkerProcess(scratch)
        cleanup.callback(worker.stop)
        cleanup.callback(worker.end_task)
        running = cleanup.enter_context(ThreadPoolExecutor(1)).submit(
            worker.run, request.encode(), package, model, on_start=started.set, fresh_process=True
        )
        cleanup.callback(worker.abort)

        task, timed = TaskContext(timeout=limit_before_start(request.timeout), abort=abort), False
        while wait([running], AbortFile.CHECK_INTERVAL).not_done:
            if started.is_set() and not timed:
                on_start()
                task, timed = TaskContext(timeout=request.timeout, abort=abort), True
            if task.aborted:
                text, update = Reply.given_up(request, overdue=task.overdue).encode(), bytearray()
                break
        else:
            text, update = running.result()
    if (reply := Reply.decode(text)).status in ("lost", "timeout", "aborted"):
        return guard.finish(reply, [])
    return text, [update] if update else []  # A process that answered had a guard of its own.
