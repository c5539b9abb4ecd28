"""Converting saved arrays to the dtypes, shapes and nesting that a model takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from flox.core.errors import ArrayError
from flox.core.weights import Array
from flox.datasets.arrays import Part, as_rows, check_same_length
from flox.datasets.listing import listed
from flox.trainers.arrays import FloatRows, is_numeric
from flox.trainers.keras.data.targets import Target, Targets, fits
from flox.trainers.keras.models import map_arrays


class NumpyBatch(NamedTuple):
    """A batch in NumPy. `x`, `y` and `weights` are each an array, or a dict or tuple of them."""

    x: Any
    y: Any
    weights: Any
    targets: Targets

    @property
    def rows(self) -> int:
        return len(keras.tree.flatten(self.x)[0])

    @property
    def only_target(self) -> tuple[Target, Array] | None:
        """The output's target and its values, if the model has one output and there is a y."""
        pairs = list(self.targets.paired(self.y))
        return pairs[0] if pairs and len(self.targets.each) == 1 else None

    @property
    def data(self) -> tuple[Any, ...]:
        """The tuple that `train_step` takes."""
        count = 3 if self.weights is not None else 1 if self.y is None else 2
        return (self.x, self.y, self.weights)[:count]


class ArrayBatcher:
    """Checks arrays against the model, and converts only the rows that are taken.

    `targets_for` gives the model's `Targets`, from a function that takes rows of x.
    """

    def __init__(self, model: Any, data: Any, targets_for: Callable[[Any], Targets]) -> None:
        x, y, weights = (*data, None, None)[:3]
        self._x = _inputs(model, x)
        self._y, self._weights = _each(lambda values: _RowReader(values, "y"), (y, weights))
        first, *rest = keras.tree.flatten([self._x, self._y, self._weights])
        for reader in filter(None, rest):
            check_same_length(first.array, reader.array)
        self.rows = len(first.array)
        self._targets = targets_for(lambda rows: _taken(self._x, rows))
        for target, whole in self._targets.paired(map_arrays(lambda c: c.array, self._y)):
            if whole.size == self.rows:  # Now, so that an error names the right row.
                target.classes.numbers(whole) if target.classes else target.aligned(whole)

    def take(self, rows: Array | slice) -> NumpyBatch:
        x, y, weights = (_taken(part, rows) for part in (self._x, self._y, self._weights))
        y = self._targets.mapped(Target.aligned, y)
        labels = dict(self._targets.paired(y))

        def spread(target: Target, given: Array) -> Array:
            return target.aligned_weights(given, labels[target]) if target in labels else given

        return NumpyBatch(x, y, self._targets.mapped(spread, weights), self._targets)


class _RowReader:
    """One array, whose rows come out in the dtype and shape of the model's input, if it has one."""

    def __init__(self, values: Any, part: Part, wanted: Any = None) -> None:
        is_text = getattr(wanted, "dtype", None) == "string"
        self.array = np.asarray(values) if is_text else as_rows(values, part)
        self._shape = _fitted(self.array.shape[1:], wanted)
        self._dtype = self.array.dtype.newbyteorder("=")
        if not is_text and not is_numeric(self.array) and wanted is not None:
            raise ArrayError(part, "the model takes numbers, but these are strings or dates")
        if wanted is not None and not is_text:
            self._dtype = np.dtype(wanted.dtype)
        elif self._dtype.kind == "f":
            self._dtype = np.dtype(keras.config.floatx())
        self._finite = None
        if self.array.dtype.kind == "f" and (width := math.prod(self._shape)):
            self._finite = FloatRows(self.array, part, width)

    def __call__(self, rows: Array | slice) -> Array:
        checked = None if self._finite is None else self._finite[rows]
        values = self.array[rows] if checked is None or self._dtype != np.float32 else checked
        return np.array(values, self._dtype, order="C").reshape(len(values), *self._shape)


def _inputs(model: Any, x: Any) -> Any:
    wanted = getattr(model, "inputs", None)
    if not wanted:  # A subclassed model does not say what it takes.
        return _each(lambda values: _RowReader(values, "x"), x)
    if isinstance(x, Mapping):
        structure = model.input if isinstance(model.input, dict) else None
        named = structure or {tensor.name: tensor for tensor in wanted}
        if not named.keys() <= x.keys():
            raise ArrayError(
                "x", f"the model's inputs are {listed(list(named))}, but it has {listed(list(x))}"
            )
        arrays = [x[name] for name in (sorted(named) if structure else named)]
    else:
        arrays = list(x) if len(wanted) > 1 and isinstance(x, tuple | list) else [x]
    if len(arrays) != len(wanted):
        raise ArrayError("x", f"the model has {len(wanted)} inputs, but it has {len(arrays)}")
    readers = [_RowReader(values, "x", like) for values, like in zip(arrays, wanted, strict=True)]
    if isinstance(model, keras.Sequential) and len(readers) == 1:
        return readers[0]
    return keras.tree.pack_sequence_as(model.input, readers)


def _fitted(shape: tuple[int, ...], wanted: Any) -> tuple[int, ...]:
    """The shape in which a row fits the input `wanted`, without ever mixing channels and pixels."""
    if wanted is None:
        return shape
    sizes = tuple(wanted.shape[1:])
    for candidate in (shape, (*shape, 1)):
        if fits(candidate, sizes):
            return candidate
    if None not in sizes and math.prod(sizes) == math.prod(shape):
        given, taken = ([size for size in each if size != 1] for each in (shape, sizes))
        if given == taken or len(given) == 1 or len(taken) == 1:
            return sizes
    raise ArrayError("x", f"its rows are shaped {shape}; the model's input is {sizes}")


def _each(function: Any, part: Any) -> Any:
    """Apply `function` to each array in `part`. A list of anything but arrays is itself one."""
    if part is None:
        return None
    if isinstance(part, Mapping):
        return {name: _each(function, values) for name, values in part.items()}
    holds_arrays = isinstance(part, list) and part and all(isinstance(v, np.ndarray) for v in part)
    if isinstance(part, tuple) or holds_arrays:
        return tuple(_each(function, values) for values in part)
    return function(part)


def _taken(readers: Any, rows: Array | slice) -> Any:
    return map_arrays(lambda reader: reader(rows), readers)
