"""Aggregating what endpoints changed, when they took unequal steps or began from older models."""

from __future__ import annotations

import math
from collections.abc import Callable, Set
from dataclasses import replace

import numpy as np

from flox.aggregation.base import Aggregator
from flox.aggregation.unrounded import PreciseFold, Unrounded, unrounded_result
from flox.core.errors import WeightsError
from flox.core.trainer import Update
from flox.core.weights import (
    Weights,
    change_from,
    check_finite,
    in_blocks,
    is_integral,
    moved,
    new_tensors,
    widened,
    working_dtype,
)

NO_STEPS = (
    "FedNova and balance need the number of steps that were taken: have the trainer return "
    'flox.Update(..., steps=...), or a Flower client a metric "steps", with a positive whole number'
)


class ChangeFold(PreciseFold):
    """The model, plus the aggregate of the changes to its `trained` tensors.

    A change counts 1 / sqrt(1 + staleness), as in FedBuff (Nguyen et al., 2022). With `per_step`
    it is divided by its steps and the aggregate is multiplied by the mean steps, as in FedNova.
    The `harmonic` mean keeps the result among the endpoints' own models.

    Which count of steps is false shows only once all are in. So where `has_room` refuses the
    result, the fewest steps take the mean's place, which stretches no change, and `is_cut` is set.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        model: Weights,
        trained: Set[str],
        has_room: Callable[[Weights], bool],
        *,
        per_step: bool,
        harmonic: bool = False,
    ) -> None:
        super().__init__(model)
        self._trained = [name for name in model if name in trained]
        self.is_cut = False
        self._has_room = has_room
        self._per_step = per_step
        self._harmonic = harmonic
        self._changes = new_tensors({n: model[n] for n in self._trained}, working_dtype)
        unchanged = {name: np.zeros(a.shape, a.dtype) for name, a in self._changes.items()}
        self._buffers = widened({name: a for name, a in model.items() if name not in trained})
        self._fold = aggregator.begin(model | self._buffers | unchanged)
        self._samples: list[int] = []
        self._steps: list[int] = []

    def add(self, update: Update, start: Weights, staleness: int) -> None:
        """Raises `WeightsError` for an update that cannot be used, and is then unchanged."""
        steps = update.steps if self._per_step else 1
        if steps is None:
            raise WeightsError(NO_STEPS)
        with np.errstate(all="ignore"):
            changes = self._scaled_changes(start, update.weights, steps * math.sqrt(1 + staleness))
            buffers = self._damped_buffers(update.weights, staleness)
        if staleness:
            check_finite(buffers)
        self._fold.add(replace(update, weights=update.weights | buffers | changes))
        self._samples.append(update.samples_count)
        self._steps.append(steps)

    @property
    def stretch(self) -> float:
        """The mean of the factors by which FedNova scales the changes: 1 if the steps are equal."""
        return self._mean_steps(1) * self._mean_steps(-1)

    def unrounded(self) -> Unrounded:
        factor = 1 / self._mean_steps(-1) if self._harmonic else self._mean_steps(1)
        aggregate = unrounded_result(self._fold, self._model)
        trained = {name: self._model[name] for name in self._trained}
        changes = {name: aggregate.rounded(name, working_dtype(x)) for name, x in trained.items()}
        steps = self._changes
        for name, change in changes.items():
            np.multiply(change, factor, out=steps[name])
        if min(self._steps) < max(self._steps) and not self._has_room(steps):
            self.is_cut = True
            for name, change in changes.items():
                np.multiply(change, min(self._steps), out=steps[name])
        return aggregate | Unrounded(trained, steps)

    def _scaled_changes(self, start: Weights, end: Weights, divisor: float) -> Weights:
        changes = self._changes
        if not isinstance(self._fold, PreciseFold):  # A user's fold may keep what it is given.
            changes = new_tensors(changes)
        for name, tensor in changes.items():
            for change, old, new in in_blocks(tensor, start[name], end[name]):
                np.subtract(new, old, out=change, dtype=change.dtype)
                if divisor != 1:
                    change /= divisor
        return changes

    def _damped_buffers(self, update: Weights, staleness: int) -> Weights:
        """Between the model's and the update's, so that old statistics do not replace new ones."""
        if not staleness:
            return widened({name: update[name] for name in self._buffers})
        share = 1 / math.sqrt(1 + staleness)
        return {
            name: now
            if is_integral(now)
            else np.asarray(moved(now, share * change_from(now, update[name])), now.dtype)
            for name, now in self._buffers.items()
        }

    def _mean_steps(self, power: int) -> float:
        steps, samples = np.array(self._steps, float), np.array(self._samples, float)
        return float(np.average(steps**power, weights=samples))
