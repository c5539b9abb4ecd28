"""The loss over many batches and endpoints, as it would be for all rows in one batch."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping

import keras
import numpy as np

from flox.core.trainer import OWN_COUNTS
from flox.core.weights import Array
from flox.trainers.keras.data.batcher import NumpyBatch
from flox.trainers.keras.data.targets import Target
from flox.trainers.keras.models import is_from_keras
from flox.trainers.keras.scoring.metrics import Logs
from flox.trainers.keras.steps import StepResult, as_array
from flox.trainers.meters import MetricMeans

_PREFIX = f"{OWN_COUNTS}keras/loss/"


class LossTerms:
    """Averages the terms of the loss: one for each output, and one for the layers' penalties.

    Each term is a mean over something of its own, such as the tokens that are not masked.
    """

    def __init__(self) -> None:
        self._terms = MetricMeans()
        self._by_output = MetricMeans()
        #: Whether Keras takes every term for a plain mean over the rows.
        self.is_by_rows = True

    def add(
        self, batch: NumpyBatch, step: StepResult, tokens: int | None
    ) -> tuple[float, float] | None:
        """Add a batch. Return its loss and what that is a mean over, if a compiled loss tells.

        `tokens` is given for a loss that is known to be a mean over that many.
        """
        pairs = [pair for pair in batch.targets.paired(batch.y) if pair[0].output.loss]
        names = [f"{target.output.key}_loss" for target, _ in pairs]
        penalty = 0.0 if step.penalty is None else float(step.penalty)
        if len(pairs) == 1:
            values, weights = [step.logs["loss"] - penalty], [1.0]
        elif pairs and step.logs.keys() >= set(names):
            values = [step.logs[name] for name in names]
            weights = [target.output.loss_weight for target, _ in pairs]
            penalty = step.logs["loss"] - float(np.dot(values, weights))
        else:
            return None

        terms, denominators = {}, {}
        for (target, y), name, value, weight in zip(pairs, names, values, weights, strict=True):
            if target.output.loss_option("reduction") == "sum":
                value /= batch.rows
                self.is_by_rows = False
            denominator = _denominator(target, y, batch, step) if tokens is None else tokens
            if denominator is not None:
                self.is_by_rows = False
            place = str(target.output.place)
            terms[place] = weight * value
            denominators[place] = batch.rows if denominator is None else denominator
            if len(pairs) > 1:
                self._by_output.add({name: value}, 0, {name: denominators[place]})
        if len(pairs) > 1 or step.penalty is not None:
            terms["penalty"] = penalty
        self._terms.add(terms, batch.rows, denominators)
        return sum(terms.values()), denominators[place] if len(pairs) == 1 else batch.rows

    def result(self) -> Logs:
        terms = self._terms.result()
        return self._by_output.result() | ({"loss": sum(terms.values())} if terms else {})

    def denominators(self) -> dict[str, float]:
        own = list(self._terms.denominators().values())
        return self._by_output.denominators() | ({"loss": own[0]} if len(own) == 1 else {})

    def counts(self) -> dict[str, float]:
        """Each term's total and count, if no single denominator can pool their sum."""
        terms, denominators = self._terms.result(), self._terms.denominators()
        if self.is_by_rows or "penalty" not in terms:
            return {}
        if not all(map(math.isfinite, terms.values())):
            return {f"{_PREFIX}diverged/count": 1}
        counts: dict[str, float] = {}
        for term, mean in terms.items():
            count = denominators.get(term, self._terms.rows)
            counts |= {f"{_PREFIX}{term}/total": mean * count, f"{_PREFIX}{term}/count": count}
        return counts


def pooled_loss(counts: Mapping[str, float]) -> Logs:
    terms: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in counts.items():
        if name.startswith(_PREFIX):
            term, part = name.removeprefix(_PREFIX).split("/")
            terms[term][part] = value
    means = [term.get("total", math.nan) / term["count"] for term in terms.values()]
    return {"loss": sum(means)} if means else {}


def unmasked(target: Target, y: Array, step: StepResult) -> Array | None:
    """Which rows, tokens or pixels count. None if the model has no way to leave any out."""
    mask = step.masks[target.output.place] if step.masks else None
    counted = None if mask is None else as_array(mask).astype(bool)
    if target.classes and target.classes.ignored is not None:
        labelled: Array = y != target.classes.ignored
        return labelled if counted is None else labelled & counted
    return counted


def _denominator(target: Target, y: Array, batch: NumpyBatch, step: StepResult) -> float | None:
    """What Keras divides the loss by. None if that is always the rows."""
    output = target.output
    reduction = output.loss_option("reduction") or "mean"
    if reduction == "sum":
        return None
    if is_from_keras(output.loss) and output.loss_name in ("dice", "tversky"):
        return _overlap_denominator(target, y, step)
    counted, weights = unmasked(target, y, step), output.select(batch.weights)
    if reduction == "mean_with_sample_weight" and weights is not None:
        if counted is not None and weights.size == counted.size:
            weights = weights.reshape(counted.shape) * counted
        return float(weights.sum(dtype=np.float64))
    if counted is not None:
        return int(counted.sum())
    if target.has_loss_by_position and len(target.shape) > 2:
        return math.prod(y.shape[: len(target.shape) - 1])
    return batch.rows if reduction == "mean_with_sample_weight" else None


def _overlap_denominator(target: Target, y: Array, step: StepResult) -> float | None:
    """The denominator of Dice or Tversky, which without an `axis` is one ratio for the batch."""
    if step.outputs is None or target.output.loss_option("axis") is not None:
        return None
    predicted = as_array(target.output.select(step.outputs)).astype(np.float64).ravel()
    alpha, beta = (target.output.loss_option(name) for name in ("alpha", "beta"))
    alpha, beta = (0.5 if value is None else value for value in (alpha, beta))
    if _alpha_weighs_misses():
        alpha, beta = beta, alpha
    overlap = predicted @ y.ravel()
    total = alpha * predicted.sum() + beta * y.sum(dtype=np.float64) + (1 - alpha - beta) * overlap
    return float(total) if total > 0 else 1e-7


@functools.cache
def _alpha_weighs_misses() -> bool:
    """Whether Tversky's `alpha` weighs false negatives, in which releases of Keras differ."""
    labels, with_a_miss = np.array([[1, 1], [1, 0]], np.float32)
    return float(as_array(keras.losses.tversky(labels, with_a_miss, alpha=1, beta=0))) > 0.25
