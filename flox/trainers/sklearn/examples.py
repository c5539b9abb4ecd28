"""An endpoint's rows in the form that an estimator takes, and its loss on each of them."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
from scipy import sparse

from flox.core.errors import ArrayError
from flox.core.metrics.auc import LogitHistogram
from flox.core.metrics.confusion import Confusion
from flox.core.weights import Array
from flox.trainers.features import FloatRows
from flox.trainers.sklearn.classes import positions


def width(array: Any) -> int:
    return int(math.prod(array.shape[1:]))


class Examples:
    """Features that fit `estimator`, which is fitted."""

    def __init__(self, estimator: Any, x: Any) -> None:
        self.count: int = x.shape[0]
        self._estimator = estimator
        features = estimator.n_features_in_
        if sparse.issparse(x) and width(x) != features:
            raise ArrayError("x", f"it has {width(x)} features a row; the model has {features}")
        self.x = _sparse_rows(x) if sparse.issparse(x) else FloatRows(x, "x", features)

    def check_all(self) -> None:
        if isinstance(self.x, FloatRows):
            self.x.check_all()


class Classification(Examples):
    def __init__(self, estimator: Any, x: Any, y: Array, *, auc: bool = False) -> None:
        super().__init__(estimator, x)
        self._labels = positions(y, estimator.classes_)
        self._histogram = LogitHistogram() if auc else None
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
        if self._histogram is not None:
            self._histogram.add(_logits(self._estimator, x), labels)
        return losses, {"accuracy": float(np.mean(predicted == labels))}

    def counts(self) -> dict[str, float] | None:
        return self._confusion.counts() | (self._histogram.counts() if self._histogram else {})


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


def _sparse_rows(x: Any) -> Any:
    if x.dtype.kind not in "biuf":
        raise ArrayError("x", f"the features must be real numbers, but they are of dtype {x.dtype}")
    with np.errstate(over="ignore"):
        rows = sparse.csr_matrix(x, dtype=np.float32)
    if not np.isfinite(rows.data).all():
        raise ArrayError("x", "it holds NaN, infinity or a number too large for float32")
    return rows


def _logits(estimator: Any, x: Any) -> Any:
    """For the second of two classes. Probabilities would round to 0 and 1, and tie."""
    if hasattr(estimator, "decision_function"):
        return estimator.decision_function(x)
    without_sigmoid = copy.copy(estimator)
    without_sigmoid.out_activation_ = "identity"
    return without_sigmoid.predict_proba(x)[:, 1]


def _log_loss(scores: Array, own: Array) -> Array:
    """Of `predict_proba`, each class's sigmoid over their sum, but in logs, which stay finite."""
    logs = -np.logaddexp(0, -scores)
    return np.asarray(np.logaddexp.reduce(logs, axis=1) - logs[own])


def _hinge_loss(scores: Array, own: Array) -> Array:
    """The mean over the classes, each of which is told from the rest."""
    return np.asarray(np.maximum(0, 1 - np.where(own, scores, -scores)).mean(axis=1))
