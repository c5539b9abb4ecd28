"""The losses of `MLPTrainer`. Each holds one data set's labels, checked against the model."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from flox.core.errors import SettingsError
from flox.core.metrics.auc import LogitHistogram
from flox.core.metrics.confusion import Confusion
from flox.core.weights import Array
from flox.trainers.arrays import FloatRows, class_numbers

#: Each row's loss, further metrics as means over the rows, and the gradient of the summed loss.
LossResult: TypeAlias = tuple[Array, dict[str, float], Array]


class SoftmaxCrossEntropy:
    def __init__(self, y: Array, outputs: int, *, auc: bool) -> None:
        if auc and outputs != 2:
            raise SettingsError(f"auc needs two classes, but the model has {outputs}")
        self._labels = class_numbers(y, outputs)
        self._confusion = Confusion(outputs)
        self._histogram = LogitHistogram() if auc else None

    def check_all(self) -> None:
        """Do nothing: the labels were all checked as they were converted."""

    def score(self, outputs: Array, rows: Array) -> LossResult:
        each, labels = np.arange(len(rows)), self._labels[rows]
        predicted = outputs.argmax(axis=1)
        shifted = outputs - outputs[each, predicted][:, None]  # So that exp cannot overflow.
        gradient = np.exp(shifted)
        total = gradient.sum(axis=1)
        losses = np.log(total) - shifted[each, labels]
        gradient /= total[:, None]
        gradient[each, labels] -= 1
        correct = np.count_nonzero(predicted == labels)
        return losses, {"accuracy": int(correct) / len(rows)}, gradient

    def count_predictions(self, outputs: Array, rows: Array) -> None:
        self._confusion.add(outputs.argmax(axis=1), self._labels[rows])
        if self._histogram:
            self._histogram.add(outputs[:, 1] - outputs[:, 0], self._labels[rows])

    def counts(self) -> dict[str, float]:
        return self._confusion.counts() | (self._histogram.counts() if self._histogram else {})


class MeanSquaredError:
    """The squared error of each row, averaged over its outputs."""

    def __init__(self, y: Array, outputs: int, *, auc: bool) -> None:
        if auc:
            raise SettingsError("auc needs two classes, but the model's task is regression")
        self._targets = FloatRows(y, "y", outputs)

    def check_all(self) -> None:
        self._targets.check_all()

    def score(self, outputs: Array, rows: Array) -> LossResult:
        errors = outputs - self._targets[rows]
        width = errors.shape[1]
        losses = np.square(errors, dtype=np.float64).sum(axis=1) / width
        absolute = float(np.abs(errors).sum(dtype=np.float64)) / width
        return losses, {"mae": absolute / len(rows)}, errors * np.float32(2 / width)

    def count_predictions(self, outputs: Array, rows: Array) -> None:
        """Do nothing: there are no classes to count."""

    def counts(self) -> None:
        return None


Loss: TypeAlias = SoftmaxCrossEntropy | MeanSquaredError
LOSSES: dict[str, type[Loss]] = {
    "classification": SoftmaxCrossEntropy,
    "regression": MeanSquaredError,
}
