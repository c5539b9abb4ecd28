"""Empty files on the shared disk, which carry the news that Parsl has no message for.

Nothing depends on them: where the folder is out of sight, the same news only comes later.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flox.core.errors import BackendError
from flox.workers.scratch import Scratch


@dataclass(frozen=True)
class News:
    #: For each task that has started, by its number, the job that runs it.
    started: dict[str, str]
    ended_jobs: set[str]


class Notices:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._folder = folder = scratch.folder() / "notices"
        #: Asks every pool to end.
        self.stop_file = folder / "stop"
        folder.mkdir()

    def start_file(self, task: str) -> Path:
        return self._folder / f"start-{task}"

    def abort_file(self, task: str) -> Path:
        return self._folder / f"abort-{task}"

    def end_file(self, job: str) -> Path:
        return self._folder / f"end-{job}"

    def read(self) -> News:
        """One listing serves all tasks and jobs."""
        subjects = defaultdict(list)
        with suppress(OSError, BackendError):
            if not self._folder.is_dir():  # Someone has removed it. New jobs need its parent too.
                self._scratch.folder()
                self._folder.mkdir()
            for file in self._folder.iterdir():
                kind, _, subject = file.name.partition("-")
                subjects[kind].append(subject)
        started = (subject.partition(".") for subject in subjects["start"])
        return News({task: job for task, _, job in started}, set(subjects["end"]))

    def abort(self, task: str) -> None:
        with suppress(OSError):
            self.abort_file(task).touch()

    def forget(self, task: str, job: str | None) -> None:
        with suppress(OSError):
            self.abort_file(task).unlink(missing_ok=True)
            if job is not None:
                self.start_file(task).with_suffix(f".{job}").unlink(missing_ok=True)
