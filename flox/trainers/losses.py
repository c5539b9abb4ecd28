"""What `MLPTrainer` minimizes: one class for each task."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from flox.core.errors import SettingsError
from flox.core.metrics.auc import LogitHistogram
from flox.core.metrics.confusion import Confusion
from flox.core.weights import Array
from flox.trainers.features import FloatRows
from flox.trainers.labels import class_numbers


class Score(NamedTuple):
    """Each row's loss, further metrics summed over the rows, and the summed loss's gradient."""

    losses: Array
    sums: dict[str, float]
    gradient: Array


class Loss(Protocol):
    """A loss that holds one data set's labels, checked against the model's outputs."""

    def __init__(self, y: Array, outputs: int, *, auc: bool) -> None: ...

    def check_all(self) -> None:
        """Raise if any label is unusable."""

    def score(self, outputs: Array, rows: Array) -> Score:
        """How `outputs` compare with the labels of `rows`."""

    def tally(self, outputs: Array, rows: Array) -> None:
        """Add to `counts`."""

    def counts(self) -> dict[str, float] | None:
        """The evaluation's counts, if this task has any."""


class SoftmaxCrossEntropy:
    def __init__(self, y: Array, outputs: int, *, auc: bool) -> None:
        if auc and outputs != 2:
            raise SettingsError(f"auc needs two classes, but the model has {outputs}")
        self._labels = class_numbers(y, outputs)
        self._confusion = Confusion(outputs)
        self._histogram = LogitHistogram() if auc else None

    def check_all(self) -> None:
        """The labels were all checked as they were converted."""

    def score(self, outputs: Array, rows: Array) -> Score:
        each, labels = np.arange(len(rows)), self._labels[rows]
        predicted = outputs.argmax(axis=1)
        shifted = outputs - outputs[each, predicted][:, None]  # So that exp cannot overflow.
        gradient = np.exp(shifted)
        total = gradient.sum(axis=1)
        losses = np.log(total) - shifted[each, labels]
        gradient /= total[:, None]
        gradient[each, labels] -= 1
        correct = np.count_nonzero(predicted == labels)
        return Score(losses, {"accuracy": int(correct)}, gradient)

    def tally(self, outputs: Array, rows: Array) -> None:
        self._confusion.add(outputs.argmax(axis=1), self._labels[rows])
        if self._histogram:
            self._histogram.add(outputs[:, 1] - outputs[:, 0], self._labels[rows])

    def counts(self) -> dict[str, float] | None:
        return self._confusion.counts() | (self._histogram.counts() if self._histogram else {})


class MeanSquaredError:
    """A row's loss is the mean over its outputs."""

    def __init__(self, y: Array, outputs: int, *, auc: bool) -> None:
        if auc:
            raise SettingsError("auc needs two classes, but the model's task is regression")
        self._targets = FloatRows(y, "y", outputs)

    def check_all(self) -> None:
        self._targets.check_all()

    def score(self, outputs: Array, rows: Array) -> Score:
        errors = outputs - self._targets[rows]
        width = errors.shape[1]
        losses = np.square(errors, dtype=np.float64).sum(axis=1) / width
        absolute = float(np.abs(errors).sum(dtype=np.float64)) / width
        return Score(losses, {"mae": absolute}, errors * np.float32(2 / width))

    def tally(self, outputs: Array, rows: Array) -> None:
        """There are no classes to count."""

    def counts(self) -> dict[str, float] | None:
        return None


LOSSES: dict[str, type[Loss]] = {
    "classification": SoftmaxCrossEntropy,
    "regression": MeanSquaredError,
}
