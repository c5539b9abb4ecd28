"""A trainer that learns nothing, to test a federation's setup."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from flox.client.context import task_or_idle
from flox.core.arguments import real_number, whole_number
from flox.core.config import Config
from flox.core.trainer import Trainer, Update
from flox.core.weights import Array, Weights, is_integral
from flox.trainers.model_size import check_fits_in_memory
from flox.trainers.settings import setting

_ABORT_CHECK_SECONDS = 0.02


class DeltaTrainer(Trainer):
    """Adds a constant to every weight and needs no data, to test a federation's setup.

    The model is one tensor of float32 zeros, so its value after any round can be worked out by
    hand. The config keys `delta` and `sleep` override the arguments, also for one endpoint, and
    `num_samples` (default 1) is the update's weight in the mean.

    Args:
        delta: What each task adds to every weight. It is rounded for integer tensors.
        sleep: The seconds that each task sleeps first, unless it is aborted.
        size: The number of weights.
    """

    needs_data = False
    fits_any_model = True
    reports_steps = True

    def __init__(self, *, delta: float = 1.0, sleep: float = 0.0, size: int = 10) -> None:
        self.delta = real_number("delta", delta)
        self.sleep = real_number("sleep", sleep, minimum=0)
        self.size = whole_number("size", size)
        check_fits_in_memory("size", self.size)

    def initial_weights(self, seed: int) -> Weights:
        return {"values": np.zeros(self.size, np.float32)}

    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        delta = real_number("delta", setting(config, "delta", self.delta))
        samples_count = whole_number("num_samples", setting(config, "num_samples", 1))
        _sleep_unless_aborted(real_number("sleep", setting(config, "sleep", self.sleep), minimum=0))
        weights.update({name: _shifted(tensor, delta) for name, tensor in weights.items()})
        return Update(dict(weights), samples_count, steps=1)


def _sleep_unless_aborted(seconds: float) -> None:
    task = task_or_idle()
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0 and not task.aborted:
        time.sleep(min(left, _ABORT_CHECK_SECONDS))


def _shifted(tensor: Array, delta: float) -> Array:
    # Writing to a mapped model would copy it page by page, which is far slower than a new array.
    shifted = tensor if tensor.flags.owndata and tensor.flags.writeable else np.empty_like(tensor)
    with np.errstate(all="ignore"):
        # Added in the tensor's own dtype: by way of floats, a large int64 would lose digits.
        step = np.array(round(delta) if is_integral(tensor) else delta).astype(tensor.dtype)
        np.add(tensor, step, out=shifted)
    return shifted
