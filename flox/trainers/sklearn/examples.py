"""An endpoint's rows in the form that an estimator takes, and its loss on each of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import sparse

from flox.core.errors import ArrayError
from flox.core.metrics.confusion import Confusion
from flox.core.weights import Array
from flox.datasets.arrays import as_rows
from flox.datasets.classes import one_label_per_row
from flox.datasets.listing import listed
from flox.trainers.features import FloatRows, as_pair, is_numeric
from flox.trainers.labels import class_numbers


def features_and_targets(data: Any) -> tuple[Any, Array]:
    """`as_pair`, where x may also be a sparse matrix."""
    if not (isinstance(data, tuple | list) and len(data) == 2 and sparse.issparse(data[0])):
        return as_pair(data)
    _, y = as_pair((np.empty(data[0].shape[0], bool), as_rows(data[1], "y")))
    return sparse.csr_matrix(data[0], dtype=np.float32), y


def width(array: Any) -> int:
    return int(math.prod(array.shape[1:]))


class Examples:
    """Features that fit `estimator`, which is fitted."""

    def __init__(self, estimator: Any, x: Any) -> None:
        self.count: int = x.shape[0]
        self._estimator = estimator
        features = estimator.n_features_in_
        self.x = x if sparse.issparse(x) else FloatRows(x, "x", features)
        if width(x) != features:
            raise ArrayError("x", f"it has {width(x)} features a row; the model has {features}")
        if sparse.issparse(x) and not np.isfinite(x.data).all():
            raise ArrayError("x", "it holds NaN or infinity")

    def check_all(self) -> None:
        if isinstance(self.x, FloatRows):
            self.x.check_all()


class Classification(Examples):
    def __init__(self, estimator: Any, x: Any, y: Array) -> None:
        super().__init__(estimator, x)
        self._labels = _positions(y, estimator.classes_)
        self._confusion = Confusion(len(estimator.classes_))

    def targets(self, rows: Array) -> Any:
        return self._estimator.classes_[self._labels[rows]]

    def score(self, x: Any, rows: Array) -> tuple[Array, dict[str, float]]:
        """Each row's loss, and further metrics as means. `x` holds the features of `rows`."""
        labels = self._labels[rows]
        own = labels[:, np.newaxis] == np.arange(len(self._estimator.classes_))
        if hasattr(self._estimator, "decision_function"):
            scores = self._estimator.decision_function(x).astype(np.float64)
            scores = np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores
            logistic = getattr(self._estimator, "loss", None) == "log_loss"
            losses = _log_loss(scores, own) if logistic else _hinge_loss(scores, own)
        else:
            scores = self._estimator.predict_proba(x)
            losses = -np.log(np.maximum(scores[own], np.finfo(np.float32).eps))
        predicted = scores.argmax(axis=1)
        self._confusion.add(predicted, labels)
        return losses, {"accuracy": float(np.mean(predicted == labels))}

    def counts(self) -> dict[str, float] | None:
        return self._confusion.counts()


class Regression(Examples):
    def __init__(self, estimator: Any, x: Any, y: Array) -> None:
        super().__init__(estimator, x)
        self._y = FloatRows(y, "y", getattr(estimator, "n_outputs_", 1))

    def check_all(self) -> None:
        super().check_all()
        self._y.check_all()

    def targets(self, rows: Array) -> Any:
        y = self._y[rows]
        return y[:, 0] if y.shape[1] == 1 else y

    def score(self, x: Any, rows: Array) -> tuple[Array, dict[str, float]]:
        errors = self._estimator.predict(x).reshape(len(rows), -1) - self._y[rows].astype(float)
        return np.square(errors).mean(axis=1), {"mae": float(np.abs(errors).mean())}

    def counts(self) -> dict[str, float] | None:
        return None


def _positions(y: Array, classes: Array) -> Array:
    """Where each row's label is in `classes`, which are sorted."""
    if y.size > len(y):
        return class_numbers(y, len(classes))
    labels = one_label_per_row(y.astype(str) if y.dtype.kind == "S" else y)
    comparable = is_numeric(labels) == is_numeric(classes)
    known = np.isin(labels, classes) if comparable else np.zeros(len(labels), bool)
    if not known.all():
        row = int(known.argmin())
        raise ArrayError(
            "y",
            f"a label is not among the classes, {listed(list(map(repr, classes.tolist())))}",
            f"row {row} is {labels[row].item()!r}",
        )
    return np.searchsorted(classes, labels)


def _log_loss(scores: Array, own: Array) -> Array:
    """Of `predict_proba`, each class's sigmoid over their sum, but in logs, which stay finite."""
    logs = -np.logaddexp(0, -scores)
    return np.asarray(np.logaddexp.reduce(logs, axis=1) - logs[own])


def _hinge_loss(scores: Array, own: Array) -> Array:
    """The mean over the classes, each of which is told from the rest."""
    return np.asarray(np.maximum(0, 1 - np.where(own, scores, -scores)).mean(axis=1))
