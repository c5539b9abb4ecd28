"""Normalized averaging (Wang et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flox.aggregation.change_fold import ChangeFold
from flox.aggregation.round_fold import FoldInputs
from flox.aggregation.unrounded import Unrounded
from flox.core.errors import WeightsError
from flox.core.trainer import Update
from flox.core.weights import Weights
from flox.strategies.fedavg import FedAvg

NO_STEPS = (
    "FedNova and balance need the number of steps that were taken: have the trainer return "
    'flox.Update(..., steps=...), or a Flower client a metric "steps", with a positive whole number'
)


class NormalizedFold(ChangeFold):
    """The model, plus the aggregate of the changes per step, times the mean number of steps.

    Which count of steps is false shows only once all are in. So where the result would overflow,
    the fewest steps take the mean's place, which stretches no change.
    """

    needs_steps = True
    stretches = True

    def __init__(self, inputs: FoldInputs) -> None:
        super().__init__(inputs)
        #: The steps, the endpoint and the sample count of each update.
        self._reports: list[tuple[int, str, int]] = []

    def add(self, endpoint: str, update: Update, start: Weights, staleness: int) -> None:
        if update.steps is None:
            raise WeightsError(NO_STEPS)
        self._add_divided(update, start, staleness, by=update.steps)
        self._reports.append((update.steps, endpoint, update.samples_count))

    def unrounded(self) -> Unrounded:
        aggregate = self._aggregation.times(self._usual_steps())
        fewest, most = min(self._reports)[0], max(self._reports)[0]
        if fewest < most and not self._inputs.has_room(aggregate.changes_from(self._trained)):
            self.warning = self.overflow_warning()
            return self._aggregation.times(fewest)
        return aggregate

    def mean_steps(self, power: int) -> float:
        """The mean, by sample count, of the steps raised to `power`."""
        steps, _, samples = zip(*self._reports, strict=True)
        return float(np.average(np.array(steps, float) ** power, weights=np.array(samples, float)))

    def overflow_warning(self) -> str:
        (fewest, slowest, _), (most, fastest, _) = min(self._reports), max(self._reports)
        return (
            f"endpoint {fastest!r} reported {most:,} steps and endpoint {slowest!r} {fewest:,}. "
            "Making up for that would overflow the model, so no change was stretched in this "
            "round. Check the `steps` that these two report"
        )

    def _usual_steps(self) -> float:
        return self.mean_steps(1)


@dataclass(frozen=True)
class FedNova(FedAvg):
    """Averages the change per step, so that an endpoint gains no say by taking more steps.

    The trainer must report `Update.steps`.

    Args:
        aggregator: Combines a round's updates into one.
    """

    fold_type = NormalizedFold
