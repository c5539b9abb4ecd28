"""Ready-made callbacks for `Controller.run`. Each carries on correctly in a resumed run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from flox.controller.event import ProfilingCallback, ResumableCallback, RoundEvent
from flox.controller.records.best_round import BestRound, ScoresByEndpoint
from flox.core.arguments import real_number, whole_number
from flox.core.errors import SettingsError, suggest, warn
from flox.display.curves import source_of
from flox.display.withheld import ADVICE, who_withholds, withholding
from flox.runs.best import BestModels
from flox.runs.cells import Row
from flox.runs.directory import ROUNDS, TASKS, read_record
from flox.runs.lines import parse, read_lines
from flox.runs.table import CsvTable, numbered_rows

__all__ = ["EarlyStopping", "KeepBest", "Profiler"]


class EarlyStopping(ResumableCallback):
    """Stops the run once a metric no longer improves.

    Args:
        metric: A column of rounds.csv.
        patience: The number of scored rounds without improvement after which it stops.
        min_delta: An improvement must be greater than this.
        mode: "min" or "max". By default it follows from the metric's name.
    """

    def __init__(
        self,
        metric: str = "test_loss",
        *,
        patience: int = 5,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        self.patience = whole_number("patience", patience)
        self._best = BestRound(metric, mode, real_number("min_delta", min_delta, minimum=0))

    def __call__(self, event: RoundEvent) -> None:
        _follow(self._best, event)
        if self._best.compared_since >= self.patience:
            event.stop()

    def recall(self, rounds: Sequence[Row], path: Path) -> bool:
        self._best.restart(rounds, _recorded_scores(self._best, path))
        return self._best.compared_since >= self.patience


class KeepBest(ResumableCallback):
    """Keeps the model of the round with the best `metric`, as `best.safetensors` in the run.

    Args:
        metric: A column of rounds.csv.
        mode: "min" or "max". By default it follows from the metric's name.
    """

    def __init__(self, metric: str = "test_loss", *, mode: str | None = None) -> None:
        self._best = BestRound(metric, mode)
        self._round: int | None = None

    @property
    def round(self) -> int | None:
        """The best round so far, whose model the file holds."""
        return self._round

    def __call__(self, event: RoundEvent) -> None:
        _follow(self._best, event)
        row, reserve = self._best.row, self._best.reserve
        if row is None or row["round"] == self._round:
            return
        models = BestModels(event.path)
        if row is event.row:
            models.keep(row, event.weights, also=reserve["round"] if reserve else None)
        elif not models.restore(row):
            return
        self._round = row["round"]

    def recall(self, rounds: Sequence[Row], path: Path) -> bool:
        models, self._round = BestModels(path), None
        scores = _recorded_scores(self._best, path)

        def best_of(rows: Sequence[Row]) -> Row | None:
            self._best.restart(rows, scores)
            return self._best.row

        # The table still has the rounds after the checkpoint, of which the file may hold one.
        if written := best_of(numbered_rows(path / ROUNDS)):
            models.migrate(written)
        kept = models.rewind(rounds)
        best = chosen = best_of(rounds)
        while chosen and not (chosen["round"] in kept and models.restore(chosen)):
            kept.discard(chosen["round"])
            chosen = best_of([row for row in rounds if row["round"] in kept])
        if best and best is not chosen:
            gone = best["round"]
            warn(f"round {gone} was the best, but its model is gone; KeepBest leaves it out")
        self._round = chosen["round"] if chosen else None
        return False


class Profiler(ProfilingCallback):
    """Writes text profiles of the controller and of each endpoint to the run's `profiles/` folder.

    Args:
        every: Each round whose number is a multiple of this is profiled.
    """

    def __init__(self, every: int = 10) -> None:
        self.every = whole_number("every", every)

    def __call__(self, event: RoundEvent) -> None:
        pass

    def profiles(self, round: int) -> bool:
        return round % self.every == 0


def _follow(best: BestRound, event: RoundEvent) -> None:
    best.see(event.row, best.endpoint_scores(event.tasks))
    if best.row is not None or best.metric in event.row or not event.is_scored:
        return
    source, hint = source_of(best.metric), suggest(best.metric, event.row)
    if f"{source}_withheld" in event.row:
        if source == "train" and _others_may_report(event.path):
            return
        cause = who_withholds(withholding(event.tasks))
        hint = f"Unless it is misspelt, that is because {cause}. {ADVICE}"
    raise SettingsError(
        f"a callback watches {best.metric!r}, which rounds.csv does not have. {hint}"
    )


def _others_may_report(run: Path) -> bool:
    """Whether some endpoint has yet to be asked to train, as under a selector."""
    tasks = parse(read_lines(run / TASKS), run / TASKS, only=("endpoint", "kind"))
    asked = {task["endpoint"] for task in tasks if task["kind"] == "train"}
    return not asked.issuperset(read_record(run)["settings"]["endpoints"])


def _recorded_scores(best: BestRound, run: Path) -> dict[int, ScoresByEndpoint]:
    return best.endpoint_scores(CsvTable(run / TASKS, []).rows())
