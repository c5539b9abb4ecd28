"""All that a started backend holds, and the thread that runs it."""

from __future__ import annotations

import copy
import queue
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from parsl.providers import LocalProvider, SlurmProvider
from parsl.providers.base import ExecutionProvider

from flox.backends.base import Report, Task
from flox.backends.parsl.interchange import Interchange
from flox.backends.parsl.jobs.manager import JobManager
from flox.backends.parsl.jobs.scheduler import LocalScheduler, Scheduler
from flox.backends.parsl.jobs.script import JobScript, launch_template
from flox.backends.parsl.jobs.slurm import SlurmScheduler
from flox.backends.parsl.options import stays_on_this_machine
from flox.backends.parsl.signal_files import SignalFiles
from flox.backends.parsl.tasks.packer import TaskPacker
from flox.backends.parsl.tasks.queue import TaskQueue
from flox.client.entry import failure
from flox.core.errors import BackendError
from flox.core.messages import Reply
from flox.workers.scratch import Scratch

# Seconds between looks at the shared disk and the interchange, with and without tasks.
_BUSY_REFRESH, _IDLE_REFRESH = 0.1, 1.0


class ParslRuntime:
    """A started backend. Any thread may call it: the work is queued for its own thread."""

    def __init__(
        self, provider: ExecutionProvider, options: dict[str, Any], shared_dir: Path | None
    ) -> None:
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._accepting = True
        self._lock = threading.Lock()
        if shared_dir is None and not stays_on_this_machine(provider):
            shared_dir = Path.cwd()
        with ExitStack() as cleanup:
            scratch = Scratch(shared_dir)
            cleanup.callback(scratch.close)
            folder = _plain(scratch.folder())
            signals = SignalFiles(scratch)

            log_root = options.get("worker_logdir_root")
            provider = _own_copy(provider, _script_folder(folder, log_root))
            command = launch_template(provider, keep_logs=bool(log_root))
            interchange = Interchange(provider, {"launch_cmd": command} | options, folder)
            cleanup.callback(interchange.close)
            interchange.start()

            script = JobScript(interchange.executor, signals.stop_file)
            scheduler = _scheduler_class(provider)(
                provider, script, options["label"], scratch.cleanup
            )
            jobs = JobManager(scheduler, interchange, signals)
            cleanup.callback(jobs.close)

            self._packer = TaskPacker(scratch, signals)
            self._tasks = TaskQueue(jobs, interchange, self._packer, signals, self._inbox.put)
            thread = threading.Thread(target=self._serve, name="flox-parsl", daemon=True)
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(self._inbox.put, None)
            self._cleanup = cleanup.pop_all()

    @property
    def shares_folder(self) -> bool:
        return self._packer.shares_folder

    def submit(self, task: Task, report: Report) -> bool:
        """Queue a task. Return False if the runtime has broken down."""
        with self._lock:
            if self._accepting:
                self._inbox.put(partial(self._tasks.accept, task, report))
            return self._accepting

    def abort(self, task: Task) -> None:
        self._inbox.put(partial(self._tasks.abort, task))

    def close(self) -> None:
        self._cleanup.close()

    def _serve(self) -> None:
        try:
            self._work_until_closed()
            reply = Reply("aborted", "the backend was closed")
        except Exception as error:
            cause = failure(error)
            reply = Reply("lost", cause.error, cause.traceback)
        with self._lock:
            self._accepting = False
        while not self._inbox.empty():  # A task that is still in there needs its outcome too.
            if call := self._inbox.get():
                with suppress(Exception):
                    call()
        self._tasks.fail_all(reply)

    def _work_until_closed(self) -> None:
        tasks, refreshed = self._tasks, 0.0

        def until_refresh() -> float:
            interval = _BUSY_REFRESH if tasks.count else _IDLE_REFRESH
            return max(0.0, refreshed + interval - time.monotonic())

        while True:
            with suppress(queue.Empty):
                if (call := self._inbox.get(timeout=until_refresh())) is None:
                    return
                call()
                del call  # Or an idle runtime would keep the last round's model alive.
            if not until_refresh():
                tasks.refresh()
                refreshed = time.monotonic()
            tasks.send_ready()


def _scheduler_class(provider: ExecutionProvider) -> type[Scheduler]:
    if isinstance(provider, SlurmProvider):
        return SlurmScheduler
    return LocalScheduler if isinstance(provider, LocalProvider) else Scheduler


def _own_copy(provider: ExecutionProvider, script_folder: Path) -> ExecutionProvider:
    """A copy of the provider, so that the user's can serve several backends, or Parsl itself."""
    own = copy.copy(provider)
    own.resources, own.script_dir = {}, str(script_folder)
    return own


def _script_folder(folder: Path, log_root: str | None) -> Path:
    """The folder for the jobs' scripts and output, which is kept if the workers' logs are."""
    if log_root:
        with suppress(OSError):  # The path may exist only on the nodes.
            kept = _plain(Path(log_root).absolute() / folder.name)
            kept.mkdir(mode=0o700, parents=True)
            return kept
    return folder


def _plain(folder: Path) -> Path:
    if re.search(r"[^\w@+=:,./~-]", str(folder)):
        raise BackendError(
            f"Parsl cannot use {folder.parent}, because it puts paths into shell commands "
            "unquoted. Give ParslBackend a shared_dir without spaces or punctuation"
        )
    return folder
