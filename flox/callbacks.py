"""Ready-made callbacks for `Controller.run`. Each carries on correctly in a resumed run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from flox.controller.event import RoundEvent
from flox.controller.profiler import Profiler
from flox.core.arguments import real_number, whole_number
from flox.core.errors import SettingsError, suggest, warn
from flox.display.curves import lower_is_better
from flox.runs.best import BestModels
from flox.runs.cells import Row
from flox.runs.directory import ROUNDS
from flox.runs.table import numbered_rows

__all__ = ["EarlyStopping", "KeepBest", "Profiler"]


class EarlyStopping:
    """Stops the run when `patience` scored rounds have not bettered `metric` by `min_delta`."""

    def __init__(
        self,
        metric: str = "test_loss",
        *,
        patience: int = 5,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        self.patience = whole_number("patience", patience)
        self._best = _Best(metric, mode, real_number("min_delta", min_delta, minimum=0))

    def __call__(self, event: RoundEvent) -> None:
        self._best.follow(event)
        if self._best.scored_since >= self.patience:
            event.stop()

    def recall(self, rounds: Sequence[Row], path: Path) -> bool:
        self._best.restart(rounds)
        return self._best.scored_since >= self.patience


class KeepBest:
    """Keeps the model of the round with the best `metric`, as `best.safetensors` in the run."""

    def __init__(self, metric: str = "test_loss", *, mode: str | None = None) -> None:
        self._best = _Best(metric, mode)
        self._round: int | None = None

    @property
    def round(self) -> int | None:
        """The best round so far, whose model the file holds."""
        return self._round

    def __call__(self, event: RoundEvent) -> None:
        self._best.follow(event)
        if self._best.round == event.row["round"]:
            BestModels(event.path).keep(event.row, event.weights)
            self._round = self._best.round

    def recall(self, rounds: Sequence[Row], path: Path) -> bool:
        models, self._round = BestModels(path), None
        # The table still has the rounds after the checkpoint, of which the file may hold one.
        if written := self._best_of(numbered_rows(path / ROUNDS)):
            models.migrate(written)
        kept = models.rewind(rounds)
        best = chosen = self._best_of(rounds)
        while chosen and not (chosen["round"] in kept and models.restore(chosen)):
            kept.discard(chosen["round"])
            chosen = self._best_of([row for row in rounds if row["round"] in kept])
        if best and best is not chosen:
            gone = best["round"]
            warn(f"round {gone} was the best, but its model is gone; KeepBest leaves it out")
        self._round = self._best.round
        return False

    def _best_of(self, rounds: Sequence[Row]) -> Row | None:
        self._best.restart(rounds)
        return next((row for row in rounds if row["round"] == self._best.round), None)


class _Best:
    """The best value of a column of rounds.csv."""

    def __init__(self, metric: str, mode: str | None, min_delta: float = 0.0) -> None:
        if mode not in (None, "min", "max"):
            raise SettingsError(f"mode must be 'min' or 'max', not {mode!r}")
        self._metric = str(metric)
        minimizes = mode == "min" if mode else lower_is_better(self._metric)
        self._sign = -1 if minimizes else 1
        self._min_delta = min_delta
        self.restart([])

    def restart(self, rounds: Sequence[Row]) -> None:
        self.round: int | None = None
        self.scored_since = 0
        self._value = -math.inf
        for row in rounds:
            self._see(row)

    def follow(self, event: RoundEvent) -> None:
        self._see(event.row)
        if self.round is None and self._metric not in event.row and event.is_scored:
            raise SettingsError(
                f"a callback watches {self._metric!r}, which rounds.csv does not have. "
                f"{suggest(self._metric, event.row)}"
            )

    def _see(self, row: Row) -> None:
        value = row.get(self._metric)
        if not isinstance(value, int | float):
            return
        if self._sign * value > self._value + self._min_delta:
            self._value, self.round, self.scored_since = self._sign * value, row["round"], 0
        else:
            self.scored_since += 1
