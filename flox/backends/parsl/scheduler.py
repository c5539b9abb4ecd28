"""Submitting, watching and cancelling jobs through a Parsl provider."""

from __future__ import annotations

import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from parsl.jobs.states import JobState

from flox.backends.parsl.job_script import JobScript
from flox.core.errors import BackendError, FloxWarning
from flox.workers.cleanup import CleanupProcess

_NAMES = {"slurm": "Slurm", "pbspro": "PBS", "torque": "Torque", "LSF": "LSF"}
_OUTPUT_TAIL = 1200
_STOP_GRACE = 3.0
_HINTS = {
    "No module named 'flox": "Install flox in the Python environment that worker_init activates",
    "No viable ZMQ url": "Set `address` to one at which the nodes can reach the controller",
}


@dataclass(frozen=True)
class Sighting:
    """What the scheduler says of a job."""

    #: A `stuck` job is in the queue, but will never leave it. An `interrupted` one has ended
    #: through no fault of its own.
    state: Literal["queued", "stuck", "running", "ended", "interrupted"]
    words: str = ""


class Scheduler:
    """Knows jobs by Parsl's block id. Its methods block, and belong to one thread at a time."""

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
        """The scheduler's id for the new job."""
        if hasattr(self._provider, "worker_init"):
            self._provider.worker_init = self._script.setup(end_file)
        try:
            job_id = self._provider.submit(self._script.command(job), 1, f"{self._label}.{job}")
        except Exception as error:
            words = str(getattr(error, "stderr", None) or error).strip()
            raise BackendError(f"{self.name} refused the job: {words}") from error
        if not job_id:
            raise BackendError(f"{self.name} refused the job; the 'parsl' logger has its reason")
        self._open[job] = job_id
        self._list_for_cleanup()
        return str(job_id)

    def look(self) -> dict[str, Sighting]:
        """Every open job, or none if the scheduler does not answer, as busy ones may not."""
        try:
            sightings = dict(zip(self._open, self._sight([*self._open.values()]), strict=True))
        except Exception:
            return {}
        for job, sighting in sightings.items():
            if sighting.state in ("ended", "interrupted"):
                del self._open[job]
                self._list_for_cleanup()
        return sightings

    def cancel(self, *jobs: str) -> None:
        """A job that cannot be cancelled now stays open, for `close` to try again."""
        if doomed := [job for job in jobs if job in self._open]:
            with suppress(Exception):
                results = self._provider.cancel([self._open[job] for job in doomed])
                for job, cancelled in zip(doomed, results, strict=True):
                    if cancelled:
                        del self._open[job]
            self._list_for_cleanup()

    def close(self) -> None:
        self.cancel(*self._open)
        if self._open:  # Some schedulers refuse all if one of the jobs has ended already.
            self.look()
            self.cancel(*self._open)
        self._cleanup.watch_jobs(self._provider, [])
        if self._open:
            ids = ", ".join(map(str, self._open.values()))
            warnings.warn(f"{self.name} did not cancel job {ids}", FloxWarning, stacklevel=1)

    def last_words(self, job: str) -> str:
        """The end of the job's standard error, with advice where flox has some. Any thread."""
        text = ""
        for path in self._error_files(job):
            with suppress(OSError), path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _OUTPUT_TAIL))
                text = file.read().decode(errors="replace").strip()
        return "\n".join([text, *(hint for sign, hint in _HINTS.items() if sign in text)])

    def epitaph(self, job: str) -> str:
        """Why the scheduler ended a running job, if it wrote that down. Any thread."""
        return ""

    def _error_files(self, job: str) -> list[Path]:
        return list(Path(self._provider.script_dir).glob(f"{self._label}.{job}.*err"))

    def _sight(self, job_ids: list[Any]) -> list[Sighting]:
        return [_sighting_of(status) for status in self._provider.status(job_ids)]

    def _list_for_cleanup(self) -> None:
        self._cleanup.watch_jobs(self._provider, list(self._open.values()))


class LocalScheduler(Scheduler):
    """For `LocalProvider`, whose jobs are processes, and perhaps steps on other nodes."""

    def close(self) -> None:
        # A cancelled srun kills its tasks outright, and they would leave their temporary files.
        with suppress(OSError):
            self._script.stop_file.touch()
        patience = time.monotonic() + _STOP_GRACE
        while self.look() and time.monotonic() < patience:
            time.sleep(0.05)
        super().close()


def _sighting_of(status: Any) -> Sighting:
    words = status.message or status.status_name
    if status.terminal:
        return Sighting("interrupted" if status.state == JobState.CANCELLED else "ended", words)
    if status.state == JobState.RUNNING:
        return Sighting("running")
    return Sighting("queued", "" if status.state == JobState.PENDING else words)
