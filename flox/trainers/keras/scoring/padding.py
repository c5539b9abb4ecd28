"""Finding the label that a loss or metric of the user's own takes for padding.

Such code gives one number for a batch: a mean over the other tokens, which must be pooled by
their count. It is tried on made-up rows, since an endpoint's own may all be equally long.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from keras import ops

from flox.core.weights import Array
from flox.trainers.keras.cache import CachedModel
from flox.trainers.keras.data.batcher import NumpyBatch
from flox.trainers.keras.data.targets import Target
from flox.trainers.keras.models import ON_TENSORFLOW, is_from_keras
from flox.trainers.keras.scoring.metrics import Logs, as_logs, is_mean

# On another backend's GPU, a label that the code does not expect can break the whole process.
_USUAL_LABELS = (0, -1, -100, 255) if ON_TENSORFLOW else (0,)
_TOKENS = 4

_found: WeakKeyDictionary[CachedModel, dict[str, int]] = WeakKeyDictionary()


def padding_labels(cached: CachedModel, batch: NumpyBatch) -> dict[str, int]:
    """The padding label of each logged name. Call it before any step: it resets the metrics."""
    if not cached.compiled.has_custom_code or len(batch.targets.each) != 1:
        return {}
    (target,) = batch.targets.each
    has_tokens = isinstance(batch.y, np.ndarray) and batch.y.ndim == len(target.shape) - 1 > 1
    if not has_tokens or (target.shape[-1] or 0) < 2:
        return {}
    if cached not in _found:
        # A loss of Keras's own allows no other label outside the classes than the one it ignores.
        labels = (0, target.classes.ignored or 0) if target.classes else _USUAL_LABELS
        each = (dict.fromkeys(_names_ignoring(label, cached, target), label) for label in labels)
        _found[cached] = next(filter(None, each), {})
        cached.metrics.reset()
    return _found[cached]


def _names_ignoring(label: int, cached: CachedModel, target: Target) -> list[str]:
    """The logged names that ignore `label`, judged on one full row and one padded row."""
    classes = target.shape[-1] or 0
    y = np.ones((2, *[_TOKENS] * (len(target.shape) - 2)), np.int64)
    y[1].flat[1:] = label
    outputs = np.full((*y.shape, classes), 0.1 / (classes - 1), np.float32)
    outputs[0, ..., 1] = outputs[1, ..., 0] = 0.9
    whole, full, padded = (_values(cached, target, y[at], outputs[at]) for at in ([0, 1], [0], [1]))
    return [
        name
        for name in whole.keys() & full.keys() & padded.keys()
        if not math.isclose(full[name], padded[name], rel_tol=1e-2)
        and math.isclose(
            whole[name], (y[0].size * full[name] + padded[name]) / (y[0].size + 1), rel_tol=1e-3
        )
    ]


def _values(cached: CachedModel, target: Target, y: Array, outputs: Array) -> Logs:
    labels, predicted = ops.convert_to_tensor(y), ops.convert_to_tensor(outputs)
    model, loss = cached.model, target.output.loss
    values: dict[str, Any] = {}
    cached.metrics.reset()
    with suppress(Exception):  # Code that is right for real batches may not take these.
        if "compute_loss" in cached.compiled.overridden:
            values["loss"] = model.compute_loss(None, labels, predicted, None)
        elif callable(loss) and not is_from_keras(loss):
            values["loss"] = loss(ops.cast(labels, "float32"), predicted)
    with suppress(Exception):
        model.compute_metrics(None, labels, predicted, None)
        for name, metric in cached.metrics.named:
            if is_mean(metric) and name != "loss":
                values[name] = metric.result()
    return as_logs(values)
