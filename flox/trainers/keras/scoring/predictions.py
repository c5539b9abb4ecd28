"""The scores that flox takes from a model's outputs itself: accuracy, F1, AUC and perplexity."""

from __future__ import annotations

import keras
import numpy as np

from flox.core.errors import SettingsError
from flox.core.metrics.auc import LogitHistogram
from flox.core.metrics.confusion import Confusion
from flox.core.metrics.perplexity import token_counts
from flox.core.weights import Array
from flox.trainers.arrays import class_numbers
from flox.trainers.keras.compile_info import CompileInfo
from flox.trainers.keras.data.batcher import NumpyBatch
from flox.trainers.keras.data.targets import Target
from flox.trainers.keras.scoring.losses import unmasked
from flox.trainers.keras.steps import StepResult, as_array
from flox.trainers.meters import MetricMeans


class ClassMetrics:
    """Gathers accuracy, F1, AUC and perplexity for a classifier with one output."""

    def __init__(self, compiled: CompileInfo, *, with_auc: bool) -> None:
        self.accuracy = MetricMeans()
        self._compiled = compiled
        self._confusion: Confusion | None = None
        self._histogram = LogitHistogram() if with_auc else None
        self._token_loss, self._tokens = 0.0, 0

    def add(self, batch: NumpyBatch, step: StepResult) -> None:
        if self._histogram:
            check_two_classes(batch)
        if (pair := batch.only_target) is None or step.outputs is None:
            return
        target, y = pair
        if not (classes := target.classes) and not self._histogram:
            return

        has_logits = step.logits[0] is not None
        scores = as_array(step.logits[0] if has_logits else keras.tree.flatten(step.outputs)[0])
        scores = scores.reshape(-1, target.shape[-1] or 1)
        labels = classes.numbers(y).ravel() if classes else _two_labels(y, len(scores))
        if len(labels) != len(scores):  # The model's own step has cut or shifted one of them.
            return
        weights = self._weights(target, y, batch, step, len(labels))
        if not (counted := weights != 0).all():
            scores, labels, weights = scores[counted], labels[counted], weights[counted]
        are_probabilities = classes and not has_logits and not classes.gives_logits

        if self._histogram:
            self._histogram.add(_second_class_logits(scores, bool(are_probabilities)), labels)
        if not classes:
            return
        threshold = 0.5 if are_probabilities else 0
        predicted = scores.argmax(axis=1) if classes.width > 1 else scores[:, 0] > threshold
        self._confusion = self._confusion or Confusion(classes.count)
        self._confusion.add(predicted.astype(np.intp), labels)
        total = float(weights.sum())
        accuracy = float(weights @ (predicted == labels)) / (total or 1)
        self.accuracy.add({"accuracy": accuracy}, batch.rows, {"accuracy": total})
        if self._predicts_tokens(target, batch):
            self._token_loss += _cross_entropy(scores, labels, bool(are_probabilities))
            self._tokens += len(labels)

    def counts(self) -> dict[str, float]:
        counts = self._confusion.counts() if self._confusion else {}
        if self._histogram:
            counts |= self._histogram.counts()
        return counts | (token_counts(self._token_loss, self._tokens) if self._tokens else {})

    def _weights(
        self, target: Target, y: Array, batch: NumpyBatch, step: StepResult, count: int
    ) -> Array:
        """Each position's weight: 0 for padding, and sample weights as a compiled accuracy has."""
        weights = np.ones(count)
        counted, given = unmasked(target, y, step), target.output.select(batch.weights)
        if counted is not None and counted.size == count:
            weights *= counted.ravel()
        if given is not None and given.size == count and not self._compiled.has_plain_accuracy:
            weights *= given.ravel() if self._compiled.has_weighted_accuracy else given.ravel() != 0
        return weights

    def _predicts_tokens(self, target: Target, batch: NumpyBatch) -> bool:
        """Whether the model's classes are the vocabulary that it reads, embedded or one-hot."""
        width, (x, *others) = target.shape[-1] or 0, keras.tree.flatten(batch.x)
        if others and len(target.shape) == 2:  # A table, whose categories may be embedded.
            return False
        embeds = any(abs(size - width) <= 1 for size in self._compiled.embedding_sizes)
        return width > 2 and (embeds or (x.ndim == 3 and x.shape[-1] == width and _is_one_hot(x)))


def check_two_classes(batch: NumpyBatch) -> None:
    """Raise unless `auc: true` has a meaning for this model."""
    if (pair := batch.only_target) is None:
        raise SettingsError("auc: true needs labels, and a model with one output for two classes")
    if (width := pair[0].shape[-1]) not in (1, 2):
        raise SettingsError(
            f"auc: true needs a model of two classes, but this one has {width} outputs"
        )


def _two_labels(y: Array, count: int) -> Array:
    return class_numbers(y.reshape(count, -1), 2)


def _is_one_hot(x: Array) -> bool:
    return bool(np.isin(x, (0, 1)).all() and (x.sum(axis=-1) <= 1).all())


def _second_class_logits(scores: Array, are_probabilities: bool) -> Array:
    scores = scores.astype(np.float64)
    if are_probabilities:
        both = scores if scores.shape[1] == 2 else np.hstack([1 - scores, scores])
        # Outputs that the loss merely takes for probabilities keep their order.
        if both.min(initial=0) < 0:
            return np.asarray(both[:, 1] - both[:, 0])
        scores = np.log(both + np.finfo(np.float64).tiny)
    return np.asarray(scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores[:, 0])


def _cross_entropy(scores: Array, labels: Array, are_probabilities: bool) -> float:
    """The cross-entropy summed over the tokens, with no smoothing and no penalty."""
    right = scores[np.arange(len(labels)), labels].astype(np.float64)
    with np.errstate(all="ignore"):
        if are_probabilities:
            shares = right / scores.sum(axis=1, dtype=np.float64)
            return float(-np.log(np.maximum(shares, keras.config.epsilon())).sum())
        top = scores.max(axis=1, keepdims=True)
        sums = np.exp(scores - top).sum(axis=1, dtype=np.float64)
        return float((np.log(sums) + top[:, 0] - right).sum())
