"""Empty files on the shared disk, which signal what Parsl has no message for.

Nothing depends on them: where the workers cannot see the folder, the same news only comes later.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from flox.core.errors import BackendError
from flox.workers.scratch import Scratch


class SignalFiles:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._folder = folder = scratch.folder() / "signals"
        #: Asks every pool to end.
        self.stop_file = folder / "stop"
        folder.mkdir()

    def start_file(self, task: str) -> Path:
        return self._folder / f"start-{task}"

    def abort_file(self, task: str) -> Path:
        return self._folder / f"abort-{task}"

    def end_file(self, job: str) -> Path:
        return self._folder / f"end-{job}"

    def read(self) -> tuple[dict[str, str], set[str]]:
        """The job of each task that has started, by the task's number, and the jobs that ended."""
        subjects = defaultdict(list)
        with suppress(OSError, BackendError):
            if not self._folder.is_dir():  # Someone has removed it. New jobs need its parent too.
                self._scratch.folder()
                self._folder.mkdir()
            for file in self._folder.iterdir():
                kind, _, subject = file.name.partition("-")
                subjects[kind].append(subject)
        started = (subject.partition(".") for subject in subjects["start"])
        return {task: job for task, _, job in started}, set(subjects["end"])

    def abort(self, task: str) -> None:
        with suppress(OSError):
            self.abort_file(task).touch()

    def forget(self, task: str, job: str | None) -> None:
        with suppress(OSError):
            self.abort_file(task).unlink(missing_ok=True)
            if job is not None:
                self.start_file(task).with_suffix(f".{job}").unlink(missing_ok=True)
