"""Running the model's own `train_step` and `test_step` on one batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from flox.core.errors import SettingsError
from flox.core.weights import Array
from flox.trainers.keras.compile_info import CompileInfo
from flox.trainers.keras.data.batcher import NumpyBatch
from flox.trainers.keras.data.target_shapes import TargetShapes
from flox.trainers.keras.models import ON_TENSORFLOW
from flox.trainers.keras.scoring.metrics import Logs, ModelMetrics, as_logs
from flox.trainers.keras.state import ExtraState

if ON_TENSORFLOW:
    from flox.trainers.keras import graphs


class StepResult(NamedTuple):
    """The result of one batch. The lists have an entry for each output, if those were observed."""

    #: The batch's own values, except for metrics with state, which accumulate until a reset.
    logs: Logs
    #: By the id of each metric that is a mean: what it has divided by.
    counts: dict[int, float]
    #: What the step was given.
    data: tuple[Any, ...]
    outputs: Any = None
    masks: Any = ()
    logits: Any = ()
    #: The part of the loss that layers added, such as their regularizers. Only in testing.
    penalty: Any = None


class StepRunner:
    def __init__(
        self, model: Any, compiled: CompileInfo, metrics: ModelMetrics, state: ExtraState
    ) -> None:
        self._model, self._compiled = model, compiled
        self._metrics, self._state = metrics, state
        self._shapes = {m: TargetShapes(model, compiled, m) for m in ("train_step", "test_step")}
        self._mask_reader = _MaskReader(name="mask_reader", autocast=False)
        self._has_masks = True
        self.has_run = False
        self._graphs: dict[tuple[str, bool], Callable[[Any], Any]] = {}
        if not ON_TENSORFLOW:
            model.reset_metrics = lambda: None  # `train_on_batch` calls it for every batch.

    def forward(self, x: Any) -> Any:
        """The model's outputs, with no effect on the steps."""
        with self._state.preserved():
            return self._call(keras.tree.map_structure(ops.convert_to_tensor, x))

    def data_for(self, method: str, batch: NumpyBatch) -> tuple[Any, ...]:
        return self._shapes[method].fitted(batch).data

    def run(self, method: str, batch: NumpyBatch) -> StepResult:
        """Call the model's `method`, "train_step" or "test_step", on `batch`."""
        data = self.data_for(method, batch)
        has_outputs = bool(batch.targets.each) and batch.y is not None
        if not ON_TENSORFLOW:
            returned, counts, seen = self._on_batch(method, has_outputs, data)
        else:
            if (key := (method, has_outputs)) not in self._graphs:
                step = partial(self._in_graph, *key)
                self._graphs[key] = graphs.TracedStep(self._model, step, self._state.track)
            returned, counts, seen = self._graphs[key](data)
        self.has_run = True
        if not isinstance(returned, dict) or "loss" not in returned:
            raise SettingsError(f"the model's {method} must return a dict with the key 'loss'")
        return StepResult(as_logs(returned), {i: float(n) for i, n in counts.items()}, data, **seen)

    def _in_graph(self, method: str, has_outputs: bool, data: tuple[Any, ...]) -> Any:
        with recording_outputs(self._model) as calls:
            returned = getattr(self._model, method)(data if len(data) > 1 else data[0])
        if isinstance(returned, dict):  # Read before the means are reset.
            returned = keras.tree.map_structure(ops.convert_to_tensor, returned)
        seen = {}
        if has_outputs:
            if len(calls) == 1 and all(map(graphs.is_in_outer_graph, keras.tree.flatten(calls))):
                seen = self._observed(calls[0], method)
            elif method == "test_step":
                seen = self._observed(self._call(data[0]), method)
        return returned, self._metrics.take_counts(), seen

    def _on_batch(self, method: str, has_outputs: bool, data: tuple[Any, ...]) -> Any:
        seen = {}
        is_test = method == "test_step"
        if has_outputs and (is_test or self._has_masks or self._metrics.has_custom_state):
            seen = self._observed(self.forward(data[0]), method)
            self._has_masks = any(mask is not None for mask in seen["masks"])
        run = self._model.test_on_batch if is_test else self._model.train_on_batch
        return run(*data, return_dict=True), self._metrics.take_counts(), seen

    def _call(self, x: Any) -> Any:
        return self._model(x, training=False) if self._compiled.takes_training else self._model(x)

    def _observed(self, outputs: Any, method: str) -> dict[str, Any]:
        flat = keras.tree.flatten(outputs)
        seen = {"outputs": outputs, "masks": list(map(self._mask_reader.read, flat))}
        if method == "test_step":
            seen["logits"] = list(map(_logits_of, flat))
            if losses := self._model.losses:
                seen["penalty"] = sum(ops.sum(ops.cast(loss, "float32")) for loss in losses)
        return seen


class _MaskReader(keras.Layer):  # type: ignore[misc]
    """A layer that reads a tensor's mask, which Keras shows only to the layer that takes it."""

    def read(self, tensor: Any) -> Any:
        return self(tensor)[1] if ops.is_tensor(tensor) else None

    def call(self, tensor: Any, mask: Any = None) -> Any:
        return tensor, mask

    def compute_mask(self, tensor: Any, previous_mask: Any) -> None:
        return None


@contextmanager
def recording_outputs(model: Any) -> Iterator[list[Any]]:
    """Collect the output of each call of the model during the block."""
    outputs, usual_call = [], model.call

    @wraps(usual_call)
    def call(*args: Any, **kwargs: Any) -> Any:
        outputs.append(usual_call(*args, **kwargs))
        return outputs[-1]

    model.call = call
    try:
        yield outputs
    finally:
        model.call = usual_call


def _logits_of(output: Any) -> Any:
    logits = graphs.logits_of(output) if ON_TENSORFLOW else None
    # Outside a graph, Keras's activations set this for its losses. Nothing depends on it.
    return getattr(output, "_keras_logits", None) if logits is None else logits


def as_array(tensor: Any) -> Array:
    """`tensor` as a NumPy array of at least single precision."""
    array = np.asarray(ops.convert_to_numpy(tensor))
    return array.astype(np.float32) if "float16" in array.dtype.name else array


def limit_threads(count: int | None) -> None:
    if count and ON_TENSORFLOW:
        import tensorflow as tf

        with suppress(RuntimeError):  # Its pools are made once, with a process's first operation.
            tf.config.threading.set_intra_op_parallelism_threads(count)
            # With one, a tf.data pipeline that calls into Python could wait for itself.
            tf.config.threading.set_inter_op_parallelism_threads(max(count, 2))
