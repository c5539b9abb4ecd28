"""What a run is asked to do, and what its callbacks are told."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias, runtime_checkable

from flox.core.weights import Weights, read_only
from flox.runs.cells import Row


class RoundEvent:
    """`row` is the round's row of rounds.csv, `tasks` are those of tasks.csv, and `path` the run.

    `weights` is the new global model. It is read-only and never changes, so it can be kept.
    """

    def __init__(
        self, row: Row, weights: Weights, path: Path, *, is_scored: bool, tasks: Sequence[Row]
    ) -> None:
        self.row = dict(row)
        self.tasks = tasks
        self.weights = read_only(weights)
        self.path = path
        # False in a round that `rounds_per_eval` leaves out.
        self.is_scored = is_scored
        self.stopped = False

    def stop(self) -> None:
        """End the run after this round."""
        self.stopped = True


Callback: TypeAlias = Callable[[RoundEvent], object]


@runtime_checkable
class ResumableCallback(Protocol):
    """A callback that must know the rounds before a resume."""

    def recall(self, rounds: Sequence[Row], path: Path) -> bool:
        """Take in the rows so far, in place of any before. True if they end the run."""


@dataclass(frozen=True)
class Plan:
    """What one call of `Controller.run` asks for."""

    rounds: int
    resume: bool
    rounds_per_eval: int
    callbacks: Sequence[Callback]

    def remind_callbacks(self, rounds: Sequence[Row], path: Path) -> bool:
        callbacks: Sequence[object] = self.callbacks
        verdicts = [
            one.recall(rounds, path) for one in callbacks if isinstance(one, ResumableCallback)
        ]
        return any(verdicts)
