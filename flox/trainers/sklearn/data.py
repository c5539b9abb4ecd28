"""An endpoint's rows in the form that an estimator takes, and its loss on each of them."""

from __future__ import annotations

import copy
import math
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from flox.core.errors import ArrayError
from flox.core.metrics.auc import LogitHistogram
from flox.core.metrics.confusion import Confusion
from flox.core.weights import Array
from flox.trainers.arrays import FloatRows
from flox.trainers.sklearn.classes import class_indices


def row_width(array: Any) -> int:
    return int(math.prod(array.shape[1:]))


class ClassificationData:
    """Features and class labels, checked against a fitted classifier."""

    def __init__(self, estimator: Any, x: Any, y: Array, *, auc: bool = False) -> None:
        self._estimator, self.x, self.count = estimator, _features(estimator, x), len(y)
        self._labels = class_indices(y, estimator.classes_)
        self._histogram = LogitHistogram() if auc else None
        self._confusion = Confusion(len(estimator.classes_))

    def targets(self, rows: Array) -> Any:
        return self._estimator.classes_[self._labels[rows]]

    def score(self, x: Any, rows: Array) -> tuple[Array, dict[str, float]]:
        """Each row's loss, and further metrics as means. `x` holds the features of `rows`."""
        labels = self._labels[rows]
        is_label = labels[:, np.newaxis] == np.arange(len(self._estimator.classes_))
        if hasattr(self._estimator, "decision_function"):
            scores = self._estimator.decision_function(x).astype(np.float64)
            scores = np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores
            logistic = getattr(self._estimator, "loss", None) == "log_loss"
            losses = _log_loss(scores, is_label) if logistic else _hinge_loss(scores, is_label)
        else:
            scores = self._estimator.predict_proba(x)
            losses = -np.log(np.maximum(scores[is_label], np.finfo(np.float32).eps))
        predicted = scores.argmax(axis=1)
        self._confusion.add(predicted, labels)
        if self._histogram is not None:
            self._histogram.add(_logits(self._estimator, x), labels)
        return losses, {"accuracy": float(np.mean(predicted == labels))}

    def counts(self) -> dict[str, float] | None:
        return self._confusion.counts() | (self._histogram.counts() if self._histogram else {})


class RegressionData:
    """Features and numeric targets, checked against a fitted regressor."""

    def __init__(self, estimator: Any, x: Any, y: Array) -> None:
        self._estimator, self.x, self.count = estimator, _features(estimator, x), len(y)
        self.y = FloatRows(y, "y", getattr(estimator, "n_outputs_", 1))

    def targets(self, rows: Array) -> Any:
        y = self.y[rows]
        return y[:, 0] if y.shape[1] == 1 else y

    def score(self, x: Any, rows: Array) -> tuple[Array, dict[str, float]]:
        errors = self._estimator.predict(x).reshape(len(rows), -1) - self.y[rows].astype(float)
        return np.square(errors).mean(axis=1), {"mae": float(np.abs(errors).mean())}

    def counts(self) -> dict[str, float] | None:
        return None


EstimatorData: TypeAlias = ClassificationData | RegressionData


def _features(estimator: Any, x: Any) -> Any:
    """`x` as rows of float32 that can be taken by number. A sparse matrix stays sparse."""
    features = estimator.n_features_in_
    if not sparse.issparse(x):
        return FloatRows(x, "x", features)
    if row_width(x) != features:
        raise ArrayError("x", f"it has {row_width(x)} features a row; the model has {features}")
    if x.dtype.kind not in "biuf":
        raise ArrayError("x", f"the features must be real numbers, but they are of dtype {x.dtype}")
    with np.errstate(over="ignore"):
        rows = sparse.csr_matrix(x, dtype=np.float32)
    if not np.isfinite(rows.data).all():
        raise ArrayError("x", "it holds NaN, infinity or a number too large for float32")
    return rows


def _logits(estimator: Any, x: Any) -> Any:
    """The logit of the second of two classes. Probabilities would round to 0 and 1, and tie."""
    if hasattr(estimator, "decision_function"):
        return estimator.decision_function(x)
    without_sigmoid = copy.copy(estimator)
    without_sigmoid.out_activation_ = "identity"
    return without_sigmoid.predict_proba(x)[:, 1]


def _log_loss(scores: Array, is_label: Array) -> Array:
    """The log loss of `predict_proba` (each sigmoid over their sum), in logs to stay finite."""
    logs = -np.logaddexp(0, -scores)
    return np.asarray(np.logaddexp.reduce(logs, axis=1) - logs[is_label])


def _hinge_loss(scores: Array, is_label: Array) -> Array:
    """The one-versus-rest hinge loss, averaged over the classes."""
    return np.asarray(np.maximum(0, 1 - np.where(is_label, scores, -scores)).mean(axis=1))
