"""Reading a run directory without holding it."""

from __future__ import annotations

import io
import os
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flox.core.arguments import check_kind, whole_number
from flox.core.encoding import read_weights
from flox.core.errors import RunDirectoryError
from flox.core.sources import MODEL
from flox.core.weights import Weights
from flox.runs.cells import Row
from flox.runs.checkpoints import CheckpointManager
from flox.runs.directory import CHECKPOINTS, CROSS_EVALUATION, RECORD, ROUNDS, TASKS, read_record
from flox.runs.fork import fork_run
from flox.runs.lines import parse, read_lines

if TYPE_CHECKING:
    from typing_extensions import Self

# What a summary reads of tasks.csv: about 15,000 rows, which take half a second to parse.
_RECENT_BYTES = 6_000_000
_RECENT_FAILURES = 5_000
# A row starts with its round, its endpoint and its status.
_FAILURE = re.compile(rb'\n(\d+,(?:"(?:[^"\n]|"")*"|[^",\n]*),(?!ok,|aborted,)[^\n]*)(?=\n)')


class Snapshot:
    """The part of `Run` that reads the directory, and needs no display."""

    def __init__(self, path: Path, weights: Weights | None = None) -> None:
        if not (path / RECORD).exists():
            cause = f"it holds no {RECORD}" if path.is_dir() else "there is no such folder"
            raise RunDirectoryError(f"{path} is not a run directory: {cause}")
        self.path = path
        self.record: dict[str, Any] = read_record(path)
        self._last_saved = max(CheckpointManager(path / CHECKPOINTS).rounds(), default=0)
        # Parsed on first use: a large federation's tasks take seconds.
        self._tables = {name: _content(path / name) for name in (ROUNDS, TASKS)}
        self.weights = self._latest_model() if weights is None else weights

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Open a run directory, even one in which a controller is running.

        Args:
            path: The run's `output_dir`.
        """
        return cls(Path(path).expanduser().absolute())

    @cached_property
    def rounds(self) -> list[Row]:
        """The rows of rounds.csv. An empty cell is None."""
        return list(parse(io.BytesIO(self._tables[ROUNDS]), self.path / ROUNDS))

    @cached_property
    def tasks(self) -> list[Row]:
        """The rows of tasks.csv. An empty cell is None."""
        return list(parse(io.BytesIO(self._tables[TASKS]), self.path / TASKS))

    @property
    def last_round(self) -> int:
        """The number of the last round that is finished, or 0."""
        return int(self.rounds[-1]["round"]) if self.rounds else 0

    def weights_at(self, round: int) -> Weights:
        """Load the global model as it was after a round.

        Args:
            round: A round whose checkpoint is kept. 0 is the initial model.
        """
        return CheckpointManager(self.path / CHECKPOINTS).load_weights(round)

    def fork(self, path: str | os.PathLike[str], *, round: int | None = None) -> Self:
        """Make a new run directory that goes on from a checkpoint of this run, and return its run.

        To train the fork, give `path` to a controller as its `output_dir`. The original may go on
        too, even now. Under `PrivateMean` the fork gets the whole privacy ledger, and what the two
        runs spend from then on adds up.

        Args:
            path: The fork's folder. It must not exist, and must lie outside this run.
            round: A round whose checkpoint is kept. By default, the last that was saved when this
                run was opened.
        """
        check_kind("path", path, str | os.PathLike, "a path", optional=False)
        number = self._last_saved if round is None else whole_number("round", round, minimum=0)
        fork_run(self.path, Path(path).expanduser().absolute(), number)
        return self.open(path)

    def task_columns(self, columns: Collection[str]) -> Iterator[Row]:
        """Some columns of all tasks, which is quicker than `tasks` and takes no memory.

        Args:
            columns: Their names. A row lacks those that tasks.csv lacks.
        """
        return parse(io.BytesIO(self._tables[TASKS]), self.path / TASKS, only=columns)

    def recent_tasks(self) -> tuple[list[Row], bool]:
        """As many of the last tasks as can be read quickly, and whether that is all of them."""
        content = self._tables[TASKS]
        if len(content) <= _RECENT_BYTES:
            return self.tasks, True
        _torn, *lines = io.BytesIO(content[-_RECENT_BYTES:])
        return self._as_tasks(lines), False

    def recent_failures(self) -> tuple[list[Row], int]:
        """The last tasks that failed, and how many did in all."""
        found = deque(enumerate(_FAILURE.finditer(self._tables[TASKS]), 1), _RECENT_FAILURES)
        return self._as_tasks([row[1] + b"\n" for _, row in found]), found[-1][0] if found else 0

    def cross_site_rows(self) -> list[Row]:
        """The rows of cross_evaluation.csv as it is now, for that is written after the run."""
        path = self.path / CROSS_EVALUATION
        return list(parse(read_lines(path), path))

    def _as_tasks(self, lines: list[bytes]) -> list[Row]:
        return list(parse([io.BytesIO(self._tables[TASKS]).readline(), *lines], self.path / TASKS))

    def _latest_model(self) -> Weights:
        # A user may have written over model.safetensors, so the checkpoint comes first.
        last_line = self._tables[ROUNDS][:-1].rpartition(b"\n")[2]
        with suppress(ValueError, RunDirectoryError):
            return self.weights_at(int(last_line.partition(b",")[0]))
        return read_weights(self.path / MODEL)


def _content(path: Path) -> bytes:
    content = io.BytesIO()
    content.writelines(read_lines(path))
    return content.getvalue()
