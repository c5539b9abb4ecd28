"""Submitting, watching and cancelling jobs through a Parsl provider."""

from __future__ import annotations

import logging
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from parsl.jobs.states import JobState

from flox.backends.parsl.jobs.script import JobScript
from flox.core.errors import BackendError, FloxWarning
from flox.workers.cleanup import CleanupProcess

_log = logging.getLogger(__name__)
_NAMES = {"slurm": "Slurm", "pbspro": "PBS", "torque": "Torque", "LSF": "LSF"}
_OUTPUT_TAIL = 1200
_STOP_GRACE = 3.0
_HINTS = {
    "No module named 'flox": "Install flox in the Python environment that worker_init activates",
    "No viable ZMQ url": "Set `address` to one at which the nodes can reach the controller",
}


@dataclass(frozen=True)
class JobStatus:
    """What the scheduler says of a job."""

    #: A `stuck` job is in the queue, but will never leave it. An `interrupted` one has ended
    #: through no fault of its own.
    state: Literal["queued", "stuck", "running", "ended", "interrupted"]
    reason: str = ""


class Scheduler:
    """A batch scheduler, with jobs named by Parsl's block id. It blocks, and is not thread-safe."""

    def __init__(
        self, provider: Any, script: JobScript, label: str, cleanup: CleanupProcess
    ) -> None:
        self.name = _NAMES.get(provider.label, str(provider.label))
        self._provider = provider
        self._script = script
        self._label = label
        self._open: dict[str, Any] = {}
        self._cleanup = cleanup

    def submit(self, job: str, end_file: Path) -> str:
        """Submit a job, and return the scheduler's id for it."""
        if hasattr(self._provider, "worker_init"):
            self._provider.worker_init = self._script.setup(end_file)
        try:
            job_id = self._provider.submit(self._script.command(job), 1, f"{self._label}.{job}")
        except Exception as error:
            reason = str(getattr(error, "stderr", None) or error).strip()
            raise BackendError(f"{self.name} refused the job: {reason}") from error
        if not job_id:
            raise BackendError(f"{self.name} refused the job; the 'parsl' logger has its reason")
        _log.info("submitted %s job %s", self.name, job_id)
        self._open[job] = job_id
        self._list_for_cleanup()
        return str(job_id)

    def poll(self) -> dict[str, JobStatus]:
        """The status of every open job, or of none if the scheduler does not answer."""
        try:
            statuses = dict(zip(self._open, self._query([*self._open.values()]), strict=True))
        except Exception as error:
            _log.debug("%s does not answer (%s)", self.name, type(error).__name__)
            return {}
        for job, status in statuses.items():
            if status.state in ("ended", "interrupted"):
                del self._open[job]
                self._list_for_cleanup()
        return statuses

    def cancel(self, *jobs: str) -> None:
        """Cancel jobs. One that cannot be cancelled now stays open, for `close` to try again."""
        if still_open := [job for job in jobs if job in self._open]:
            with suppress(Exception):
                results = self._provider.cancel([self._open[job] for job in still_open])
                for job, cancelled in zip(still_open, results, strict=True):
                    if cancelled:
                        del self._open[job]
            self._list_for_cleanup()

    def close(self) -> None:
        self.cancel(*self._open)
        if self._open:  # Some schedulers refuse all if one of the jobs has ended already.
            self.poll()
            self.cancel(*self._open)
        self._cleanup.watch_jobs(self._provider, [])
        if self._open:
            ids = ", ".join(map(str, self._open.values()))
            warnings.warn(f"{self.name} did not cancel job {ids}", FloxWarning, stacklevel=1)

    def error_output(self, job: str) -> str:
        """The end of the job's standard error, with advice where flox has some. Any thread."""
        text = ""
        for path in self._error_files(job):
            with suppress(OSError), path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _OUTPUT_TAIL))
                text = file.read().decode(errors="replace").strip()
        return "\n".join([text, *(hint for sign, hint in _HINTS.items() if sign in text)])

    def end_reason(self, job: str) -> str:
        """Why the scheduler ended a running job, if it wrote that down. Any thread."""
        return ""

    def _error_files(self, job: str) -> list[Path]:
        return list(Path(self._provider.script_dir).glob(f"{self._label}.{job}.*err"))

    def _query(self, job_ids: list[Any]) -> list[JobStatus]:
        return [_status_of(status) for status in self._provider.status(job_ids)]

    def _list_for_cleanup(self) -> None:
        self._cleanup.watch_jobs(self._provider, list(self._open.values()))


class LocalScheduler(Scheduler):
    """The scheduler of a `LocalProvider`, whose jobs are processes, or steps on other nodes."""

    def close(self) -> None:
        # A cancelled srun kills its tasks outright, and they would leave their temporary files.
        with suppress(OSError):
            self._script.stop_file.touch()
        patience = time.monotonic() + _STOP_GRACE
        while self.poll() and time.monotonic() < patience:
            time.sleep(0.05)
        super().close()


def _status_of(status: Any) -> JobStatus:
    reason = status.message or status.status_name
    if status.terminal:
        return JobStatus("interrupted" if status.state == JobState.CANCELLED else "ended", reason)
    if status.state == JobState.RUNNING:
        return JobStatus("running")
    return JobStatus("queued", "" if status.state == JobState.PENDING else reason)
