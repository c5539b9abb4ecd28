"""An evaluation, summed up batch by batch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from flox.core.metrics.confusion import Confusion
from flox.core.trainer import Evaluation
from flox.trainers.torch.scoring import Score, measured


class Totals:
    """Each mean is weighted by what it was taken over, so the batch size does not matter."""

    def __init__(
        self, metrics_fn: Callable[..., Any] | None, counts_fn: Callable[..., Any] | None
    ) -> None:
        self._metrics_fn = metrics_fn
        self._counts_fn = counts_fn
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._confusion: Confusion | None = None

    def add(self, score: Score, rows: int) -> None:
        self._counts.update(measured("counts_fn", self._counts_fn, score))
        means = {}
        if score.weight:
            means["loss"] = float(np.asarray(score.losses, np.float64).mean()), score.weight
        if score.labels is not None:
            means |= {name: (mean, len(score.labels)) for name, mean in score.accuracy().items()}
            if self._counts_fn is None:
                self._confusion = self._confusion or Confusion(score.class_count)
                score.tally(self._confusion)
        means |= {
            n: (mean, rows) for n, mean in measured("metrics_fn", self._metrics_fn, score).items()
        }
        for name, (mean, weight) in means.items():
            self._sums[name] += mean * weight
            self._weights[name] += weight

    def evaluation(self, rows: int) -> Evaluation:
        metrics = {name: total / self._weights[name] for name, total in self._sums.items()}
        counts = self._confusion.counts() if self._confusion else dict(self._counts)
        return Evaluation(rows, metrics, counts=counts or None)
