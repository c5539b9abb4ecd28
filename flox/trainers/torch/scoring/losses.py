"""The losses of a task's batches, each weighted by what it is a mean over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from flox.trainers.torch.scoring.binary import refuse_other_labels
from flox.trainers.torch.scoring.denominators import SUM, Reading, Trials
from flox.trainers.torch.scoring.sample import Sample, length_of, on_all_rows
from flox.trainers.torch.scoring.scorer import Score

_AS_GUESSED = "as guessed"


class Replay(NamedTuple):
    """How to compute a batch's loss again on some of its rows: `score(*arguments, rows)`."""

    score: Callable[[Any, Any, int], Score]
    arguments: tuple[Any, Any]


class BatchLoss(NamedTuple):
    losses: npt.ArrayLike
    weight: float
    rows: int
    counts: Mapping[str, float] | None
    seems_summed: bool


class Losses:
    def __init__(self) -> None:
        self._batches: list[BatchLoss] = []
        self._sample = Sample()
        self._score: Callable[[Any, Any, int], Score] | None = None

    def add(self, score: Score, rows: int, replay: Replay | None) -> None:
        self._batches.append(
            BatchLoss(score.losses, score.weight, rows, score.counts, score.seems_summed)
        )
        if score.counts is not None and replay:
            self._score = replay.score
            self._sample.add(replay.arguments)

    def batches(self) -> list[BatchLoss]:
        """Each batch's loss as a mean, with its true weight."""
        return self._on(self._basis())

    def mean(self) -> tuple[float, float]:
        """The loss of all the rows, and its weight.

        A loss that is neither a mean nor a sum, such as a batch's Dice, is taken on all the rows
        at once. If they are too many for that, it is the mean over the batches.
        """
        basis = self._basis()
        batches = [batch for batch in self._on(basis) if batch.weight]
        if not (weight := sum(batch.weight for batch in batches)):
            return 0.0, 0
        if basis is None and len(self._batches) > 1 and (value := self._at_once()) is not None:
            return value, weight
        means = (float(np.asarray(b.losses, np.float64).mean()) * b.weight for b in batches)
        return sum(means) / weight, weight

    def _basis(self) -> str | None:
        if self._score is None:
            return _AS_GUESSED
        counts: Counter[str] = Counter()
        for batch in self._batches:
            counts.update(batch.counts)
        sample = self._sample.rows()[0]
        if sample is not None:
            refuse_other_labels(lambda *part: self._read(*part).values["loss"], *sample)
        trials = Trials(self._read, sample, max(b.rows for b in self._batches))
        return trials.basis("loss", {**counts, SUM: 1}, _AS_GUESSED)

    def _on(self, basis: str | None) -> list[BatchLoss]:
        def settled(batch: BatchLoss) -> BatchLoss:
            if batch.counts is None or basis is None:
                return batch
            if basis == SUM or (basis == _AS_GUESSED and batch.seems_summed):
                return batch._replace(losses=np.divide(batch.losses, batch.weight or 1))
            if basis == _AS_GUESSED:
                return batch
            return batch._replace(weight=batch.counts.get(basis, 0))

        return list(map(settled, self._batches))

    def _at_once(self) -> float | None:
        rows, are_all = self._sample.rows()
        if not are_all or any(batch.counts is None for batch in self._batches):
            return None
        try:
            return on_all_rows(lambda part: self._read(*part).values["loss"], rows)
        except Exception:  # Code that is right for real batches may not take these.
            return None

    def _read(self, first: Any, targets: Any) -> Reading:
        assert self._score is not None
        rows = length_of((first, targets))
        return self._score(first, targets, rows).reading(rows)
