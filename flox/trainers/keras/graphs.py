"""TensorFlow's graphs: tracing a step once, and reading what it does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from flox.trainers.keras.models import map_arrays, stateful_layers

# The rows of a batch in a graph that is only read. No layer is likely to be of this size.
_ROWS = 7919
_SAME_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims")


class TracedStep:
    """A function that TensorFlow traces once, for batches of every size.

    Keras's own would also keep a graph for the first size that it saw. That one is optimized
    differently, so a worker's history would decide the bits.
    `on_trace` is given the variables that the graph uses, before it first runs.
    """

    def __init__(
        self, model: Any, function: Callable[[Any], Any], on_trace: Callable[[Any], None]
    ) -> None:
        self._on_trace = on_trace
        self._has_fixed_size = bool(stateful_layers(model))
        self._needs_trace = not model.run_eagerly
        if self._needs_trace:
            options = {"jit_compile": model.jit_compile, "reduce_retracing": True}
            function = tf.function(function, autograph=False, **options)
        self._function: Any = function

    def __call__(self, arrays: Any) -> Any:
        tensors = map_arrays(tf.convert_to_tensor, arrays)
        if self._needs_trace:
            _forget_global_seed()
            specs = tensors if self._has_fixed_size else _specs(tensors, None)
            self._on_trace(self._function.get_concrete_function(specs).variables)
            self._needs_trace = False
        return self._function(tensors)


class TargetBroadcasts:
    """Finds where a step broadcasts the targets against the outputs. Raises if it cannot trace."""

    def __init__(self, step: Callable[[Any], Any], data: tuple[Any, ...]) -> None:
        specs = _specs(map_arrays(tf.convert_to_tensor, data), _ROWS)
        errors = []

        def attempt(tensors: Any) -> None:
            try:
                step(tensors)
            except Exception as error:  # Or the variables made so far would get no values.
                errors.append(error)

        traced = tf.function(attempt, autograph=False).get_concrete_function(specs)
        if errors:
            raise errors[0]
        x_count, y_count = (len(tf.nest.flatten(part)) for part in data[:2])
        x, rest = traced.graph.inputs[:x_count], traced.graph.inputs[x_count:]
        self._ops = list(_x_and_y_ops(traced.graph, x, rest[:y_count]))

    def across_rows(self) -> list[str]:
        """The operations that pair each row's target with the output of every other row.

        Code that means to do so gives both the same number of axes.
        """
        return [
            op.name
            for op in self._ops
            if _sizes(op.outputs[0]).count(_ROWS) > 1
            and all(_sizes(tensor).count(_ROWS) == 1 for tensor in op.inputs)
            and len({tensor.shape.rank for tensor in op.inputs}) > 1
        ]

    def across_outputs(self, shape: tuple[int | None, ...]) -> bool:
        """Whether all outputs of `shape` are measured by their distance from one target."""
        return any(
            _is_distance(op)
            and _sizes(op.outputs[0]) == [_ROWS, *shape[1:]]
            and any(_sizes(tensor)[-1:] == [1] != [shape[-1]] for tensor in op.inputs)
            for op in self._ops
        )


def logits_of(output: Any) -> Any:
    """What went into the sigmoid or softmax that gave `output`, if the graph shows one."""
    tensor = output
    while tf.is_symbolic_tensor(tensor):
        if tensor.op.type in ("Sigmoid", "Softmax"):
            logits = tensor.op.inputs[0]
            keeps_classes = tensor.op.type == "Sigmoid" or logits.shape[-1] == output.shape[-1]
            return tf.reshape(logits, tf.shape(output)) if keeps_classes else None
        if tensor.op.type not in _SAME_VALUES:
            break
        tensor = tensor.op.inputs[0]
    return None


def is_in_outer_graph(tensor: Any) -> bool:
    """Whether `tensor` can be used here, which one made inside a loop or a branch cannot."""
    return not tf.is_symbolic_tensor(tensor) or tensor.graph is tf.compat.v1.get_default_graph()


def _x_and_y_ops(graph: Any, x: Sequence[Any], y: Sequence[Any]) -> Iterator[Any]:
    """The operations between a tensor that comes from `y` alone and one that comes from `x`."""
    origins = {t.op.name: {"x"} for t in x} | {t.op.name: {"y"} for t in y}
    for op in graph.get_operations():
        found = [origins.get(tensor.op.name, set()) for tensor in op.inputs]
        if op.type != "Shape":
            origins.setdefault(op.name, set().union(*found))
        is_pairwise = "MatMul" in op.type or op.type == "Einsum"  # And meant to be.
        meets = {"y"} in found and any("x" in origin for origin in found)
        if meets and len(found) == 2 and op.outputs and not is_pairwise:
            yield op


def _is_distance(op: Any) -> bool:
    uses = {consumer.type for consumer in op.outputs[0].consumers()}
    is_difference = op.type == "Sub" and bool(uses & {"Square", "Abs", "Pow"})
    return is_difference or op.type == "SquaredDifference"


def _sizes(tensor: Any) -> list[int | None]:
    return [] if tensor.shape.rank is None else list(tensor.shape)


def _forget_global_seed() -> None:
    """Clear TensorFlow's seed, which a graph would keep, so that `tf.random` does not repeat."""
    tf.random.set_seed(None)
    try:
        tf.compat.v1.get_seed(None)
    except RuntimeError:  # The user has asked for deterministic operations, which need one.
        tf.random.set_seed(0)


def _specs(tensors: Any, rows: int | None) -> Any:
    return map_arrays(
        lambda tensor: tf.TensorSpec([rows, *tensor.shape[1:]], tensor.dtype), tensors
    )
