"""The metrics that every built-in trainer reports, summed up batch by batch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Numbers: TypeAlias = Mapping[str, float]

#: The share of the moving loss that each step keeps.
_LOSS_DECAY = 0.9


class MetricMeans:
    """Metrics averaged over all batches, so that they do not depend on the batch size."""

    def __init__(self) -> None:
        self.rows = 0
        self._sums: dict[str, float] = defaultdict(float)
        self._denominators: dict[str, float] = defaultdict(int)

    def add(self, means: Numbers, rows: int, denominators: Numbers | None = None) -> None:
        """Add a batch's `means`, each over its `rows` or over as many as `denominators` says."""
        for name, mean in means.items():
            if denominator := denominators.get(name, rows) if denominators else rows:
                self._sums[name] += float(mean) * denominator
                self._denominators[name] += denominator
        self.rows += rows

    def result(self) -> dict[str, float]:
        return {name: total / self._denominators[name] for name, total in self._sums.items()}

    def denominators(self) -> dict[str, float]:
        """The total weight of each metric that is not a mean over the rows."""
        return {name: n for name, n in self._denominators.items() if n != self.rows}


class TrainingMeter:
    """Counts the steps of one `fit`, and averages their losses and metrics."""

    def __init__(self) -> None:
        self.steps = 0
        self._means = MetricMeans()
        self._step = MetricMeans()
        self._moving_sum = self._moving_weight = 0.0

    def add_step(
        self,
        loss: npt.ArrayLike,
        rows: int,
        metrics: Numbers | None = None,
        denominators: Numbers | None = None,
        *,
        is_complete: bool = True,
    ) -> None:
        """Add a batch's mean `loss` or, for an exact utility, the loss of each of its rows.

        A batch may be added in pieces, of which only the last `is_complete`.
        """
        # As Python floats, which overflow quietly and are quicker than NumPy for a small batch.
        losses = np.asarray(loss, np.float64).ravel().tolist()
        mean, norm = sum(losses) / len(losses), math.hypot(*losses)
        if denominators and "loss" in denominators:
            denominators = {**denominators, "squared_loss": denominators["loss"]}
        means = {"loss": mean, **(metrics or {}), "squared_loss": norm * norm / len(losses)}
        self._means.add(means, rows, denominators)
        self._step.add({"loss": mean}, rows, denominators)
        if not is_complete:
            return
        if (step_loss := self._step.result().get("loss")) is not None:
            self._moving_sum = _LOSS_DECAY * self._moving_sum + (1 - _LOSS_DECAY) * step_loss
            self._moving_weight = _LOSS_DECAY * self._moving_weight + (1 - _LOSS_DECAY)
        self._step = MetricMeans()
        self.steps += 1

    def metrics(self, samples_count: int) -> dict[str, float]:
        """The means, the moving loss, and Oort's statistical utility (Lai et al., 2021)."""
        if "loss" not in (means := self._means.result()):
            return means
        utility = samples_count * math.sqrt(means.pop("squared_loss"))
        # Divided as in Adam, or a short fit would be pulled toward the sum's start at zero.
        moving_loss = self._moving_sum / self._moving_weight
        return {**means, "moving_loss": moving_loss, "statistical_utility": utility}

    def denominators(self, samples_count: int) -> dict[str, float]:
        """`Update.denominators`, scaled from the rows that the steps saw to the endpoint's rows."""
        return {
            name: denominator * samples_count / self._means.rows
            for name, denominator in self._means.denominators().items()
            if name != "squared_loss"
        }
