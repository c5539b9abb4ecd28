"""Making sure that a model with a custom `train_step` is scored by the loss that it trains on."""

from __future__ import annotations

import math

import keras
from keras import ops

from flox.core.errors import SettingsError
from flox.trainers.keras.cache import CachedModel
from flox.trainers.keras.data.batcher import NumpyBatch
from flox.trainers.keras.models import map_arrays
from flox.trainers.keras.steps import recording_outputs

# A step that names one of these leaves its loss to Keras.
_KERAS_LOSS = {
    "compute_loss",
    "_compute_loss",
    "compiled_loss",
    "train_step",
    "compute_loss_and_updates",
}


def may_score_another_loss(cached: CachedModel) -> bool:
    overridden = cached.compiled.overridden
    if "train_step" not in overridden or "test_step" in overridden:
        return False
    code = getattr(cached.model.train_step, "__code__", None)
    return not _KERAS_LOSS & set(getattr(code, "co_names", ())) and keras.backend.backend() != "jax"


def check_same_loss(cached: CachedModel, batch: NumpyBatch) -> None:
    """Take one step, to compare its loss with the compiled one. This changes the weights."""
    model = cached.model
    cached.prepare_training(0.0, None)
    data = map_arrays(ops.convert_to_tensor, cached.steps.data_for("train_step", batch))
    x, y, weights = (*data, None, None)[:3]
    with recording_outputs(model) as outputs:
        logs = model.train_step(data if len(data) > 1 else x)
    own = float(ops.convert_to_numpy(ops.mean(logs["loss"])))
    if model.loss is None and not model.losses and "compute_loss" not in cached.compiled.overridden:
        raise _other_loss_error()
    # A step that calls only the model's layers is compared with a pass of flox's own.
    for output in outputs or [cached.steps.forward(x)]:
        compiled = float(ops.convert_to_numpy(ops.mean(model.compute_loss(x, y, output, weights))))
        penalty = sum(float(ops.convert_to_numpy(ops.sum(loss))) for loss in model.losses)
        close = (math.isclose(own, each, rel_tol=1e-2) for each in (compiled, compiled - penalty))
        if any(close) or not math.isfinite(own):
            return
    raise _other_loss_error()


def _other_loss_error() -> SettingsError:
    return SettingsError(
        "the model's train_step computes a loss of its own, and Keras's test_step would score "
        "another. Compute that loss in compute_loss, which both use, or override test_step too"
    )
