"""Targets, aligned with a model's outputs and checked before any loss or metric sees them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import ops

from flox.core.errors import ArrayError
from flox.core.weights import Array
from flox.trainers.arrays import class_numbers, is_numeric
from flox.trainers.keras.compile_info import CompileInfo, ModelOutput
from flox.trainers.keras.models import is_from_keras

# Keras's losses whose targets are shaped unlike the output.
_OTHER_SHAPES = ("sparse", "ctc", "circle")
_OVERLAP_LOSSES = ("dice", "tversky")


class Target:
    """Checks the targets of one output, and gives them the shape and encoding of its loss."""

    def __init__(self, output: ModelOutput, model: Any, compiled: CompileInfo) -> None:
        self.output = output
        #: The output's shape. One number for each row counts as a column.
        self.shape = output.shape if len(output.shape) > 1 else (None, 1)
        self.classes = _class_encoding(output, self.shape)
        self._model = model
        self._loss_is_bypassed = "train_step" in compiled.overridden
        self._loss_is_known = is_from_keras(output.loss) and not (
            {"train_step", "compute_loss"} & compiled.overridden
        )

    @property
    def has_loss_by_position(self) -> bool:
        """Whether the loss is known to have a value for each row, token or pixel."""
        name, axis = self.output.loss_name, self.output.loss_option("axis")
        is_whole = name.startswith((*_OVERLAP_LOSSES, "ctc", "circle"))
        is_keras = is_from_keras(self.output.loss) or name == "crossentropy"
        return is_keras and not is_whole and axis in (None, -1, len(self.shape) - 1)

    def aligned(self, y: Array) -> Array:
        if self.output.loss_name.startswith("binary") and y.dtype.kind == "f" and _in_unit_range(y):
            y = y.clip(0, 1)  # PyTorch's loss allows no rounding error.
        if self.classes:
            labels = self.classes.for_loss(y)
            positions = len(self.shape) - 1
            if self._loss_is_known and not fits(labels.shape[1:positions], self.shape[1:-1]):
                raise self._shape_error(y)
            return labels
        if self._loss_is_known and self.output.loss_name.startswith(_OTHER_SHAPES):
            return y
        if (shape := _same_values_as(y.shape[1:], self.shape[1:], self._loss_is_known)) is not None:
            self._check_range(y)
            return y.reshape(len(y), *shape)
        has_one_value = _same_values_as(y.shape[1:], self.shape[1:-1], False) is not None
        # Whole numbers for each token or pixel are classes.
        has_one_value &= len(self.shape) == 2 or y.dtype.kind == "f"
        if self._loss_is_known or (has_one_value and self._treats_outputs_alike):
            raise self._shape_error(y)
        return y

    def aligned_weights(self, weights: Array, y: Array) -> Array:
        """Repeat a row's weight for its tokens or pixels. Keras would use the wrong axis."""
        positions = y.shape[: len(self.shape) - 1]
        if weights.size != len(weights) or len(positions) < 2 or not self.has_loss_by_position:
            return weights
        column = weights.reshape(-1, *[1] * (len(positions) - 1))
        return np.array(np.broadcast_to(column, positions))

    def variants(self, y: Array) -> list[Array]:
        """`y` with and without a last axis of length 1, where code may expect either."""
        if self.classes and self.classes.takes_numbers:
            return [y]
        if y.ndim == len(self.shape) and y.shape[-1] == 1:
            return [y, y[..., 0]] if len(self.output.shape) > 1 else [y[..., 0], y]
        return [y, y[..., np.newaxis]] if y.ndim == len(self.shape) - 1 else [y]

    def _check_range(self, y: Array) -> None:
        name = self.output.loss_name if self._loss_is_known else ""
        if not is_numeric(y):
            if name:
                raise ArrayError("y", "the loss takes numbers, but these are strings or dates")
        elif name.startswith(("binary", *_OVERLAP_LOSSES)) and not _in_unit_range(y):
            cause = "a label is outside 0 to 1, which the model's loss needs"
            raise ArrayError("y", cause, f"they reach from {y.min()} to {y.max()}")
        elif name in ("hinge", "squaredhinge") and np.abs(y).max() > 1:
            cause = "a label is outside -1 to 1, which a hinge loss needs"
            raise ArrayError("y", cause, f"they reach from {y.min()} to {y.max()}")
        elif self._is_one_sigmoid and y.max() == 2 and np.isin(y, (1, 2)).all():
            raise ArrayError(
                "y",
                "a label is outside 0 to 1, the range of the model's sigmoid. "
                "If the labels count from 1, subtract 1",
            )

    @cached_property
    def _is_one_sigmoid(self) -> bool:
        layers = self._model.layers if len(getattr(self._model, "outputs", ())) == 1 else [None]
        is_sigmoid = getattr(layers[-1], "activation", None) is keras.activations.sigmoid
        return is_sigmoid and self.shape[-1] == 1 and not self._loss_is_bypassed

    @cached_property
    def _treats_outputs_alike(self) -> bool:
        """Whether the loss would fit every output to one target, unlike labels or quantiles."""
        if self._loss_is_bypassed:
            return False
        shape = (4, *(size or 2 for size in self.shape[1:]))
        outputs = np.random.default_rng(0).uniform(0.1, 0.9, shape).astype(np.float32)
        y = np.round(outputs[..., :1])
        try:
            usual, repeated, turned, halved = (
                self._loss_of(y, outputs),
                self._loss_of(y.repeat(shape[-1], axis=-1), outputs),
                self._loss_of(y, np.roll(outputs, 1, axis=-1)),
                self._loss_of(y, outputs / 2),
            )
        except Exception:  # Then it takes a column as something else, such as labels.
            return False
        same = np.isclose(usual, [repeated, turned, halved], rtol=1e-5, atol=0)
        return bool(same[0] and same[1] and not same[2])

    def _loss_of(self, y: Array, outputs: Array) -> float:
        tensors = ops.convert_to_tensor(y), ops.convert_to_tensor(outputs)
        if is_from_keras(self._model.compute_loss):
            return float(ops.mean(self.output.loss(*tensors)))
        return float(ops.mean(self._model.compute_loss(None, *tensors, None)))

    def _shape_error(self, y: Array) -> ArrayError:
        name = f" {self.output.key!r}" if len(getattr(self._model, "outputs", ())) > 1 else ""
        return ArrayError(
            "y",
            f"a row's targets are shaped {y.shape[1:]}, "
            f"but the model's output{name} is {self.shape[1:]}",
        )


class Targets:
    """One `Target` for each output, or none where the outputs are not known."""

    def __init__(self, model: Any, compiled: CompileInfo, tensors: Any) -> None:
        outputs = [] if tensors is None else compiled.outputs(tensors)
        self.each = [Target(output, model, compiled) for output in outputs]

    def paired(self, y: Any) -> Iterator[tuple[Target, Array]]:
        """Each output's part of `y`, where there is no doubt which that is."""
        count = len(y) if isinstance(y, tuple) else 1
        if isinstance(y, dict) or count == len(self.each):
            for target in self.each:
                if isinstance(part := target.output.select(y), np.ndarray):
                    yield target, part

    def mapped(self, function: Callable[[Target, Array], Array], y: Any) -> Any:
        """`y` with `function` applied to each part that has an output."""
        new = {target.output: function(target, part) for target, part in self.paired(y)}
        if isinstance(y, dict):
            return y | {output.key: part for output, part in new.items()}
        if isinstance(y, tuple):
            by_place = {output.place: part for output, part in new.items()}
            return tuple(by_place.get(place, part) for place, part in enumerate(y))
        return next(iter(new.values()), y)


def fits(shape: tuple[int, ...], sizes: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, sizes, strict=False)
    return len(shape) == len(sizes) and all(size in (None, found) for found, size in pairs)


def _same_values_as(
    shape: tuple[int, ...], sizes: tuple[int | None, ...], may_flatten: bool
) -> tuple[int, ...] | None:
    """The shape like `sizes` that a row of `shape` can take, with no value moved or repeated."""
    for candidate in (shape, (*shape, 1), shape[:-1] if shape[-1:] == (1,) else shape):
        if fits(candidate, sizes):
            return candidate
    known = tuple(size or 0 for size in sizes)
    if math.prod(known) != math.prod(shape):
        return None
    given, taken = ([size for size in each if size != 1] for each in (shape, known))
    return known if given == taken or (may_flatten and 1 in (len(given), len(taken))) else None


class ClassEncoding:
    """Converts the labels of an output whose last axis scores the classes of each position."""

    def __init__(self, output: ModelOutput, shape: tuple[int | None, ...]) -> None:
        self._rank, self.width = len(shape), int(shape[-1] or 0)
        self.count = max(self.width, 2)
        self.takes_numbers = output.loss_name.startswith("sparse")
        self.ignored = output.loss_option("ignore_class")
        self.gives_logits = bool(output.loss_option("from_logits"))

    def for_loss(self, y: Array) -> Array:
        if self._are_probabilities(y):  # They may be smoothed, or mixed.
            return y.astype(np.float32, copy=False).reshape(*y.shape[: self._rank - 1], self.width)
        numbers = self.numbers(y)
        if self.takes_numbers:
            return numbers
        hot = np.arange(self.count)[-self.width :]
        return np.asarray(numbers[..., np.newaxis] == hot, np.float32)

    def numbers(self, y: Array) -> Array:
        """The class of each row or token, however `y` encodes it."""
        if y.ndim < self._rank - 1:
            raise ArrayError("y", f"labels shaped {y.shape} lack an axis of the model's output")
        shape = y.shape[: self._rank - 1]
        if self._are_probabilities(y):
            classes = y.argmax(axis=-1) if self.width > 1 else y.reshape(shape) > 0.5
            return np.asarray(classes, np.intp)
        flat = y.reshape(-1, *y.shape[self._rank - 1 :])
        if self.ignored is None:
            return class_numbers(flat, self.count).reshape(shape)
        ignored = flat == self.ignored
        numbers = class_numbers(np.where(ignored, 0, flat), self.count)
        return np.where(ignored.reshape(-1), self.ignored, numbers).reshape(shape)

    def _are_probabilities(self, y: Array) -> bool:
        """Whether `y` holds a probability for each output, and the loss wants just that."""
        if self.takes_numbers or y.ndim < self._rank - 1:
            return False
        last = y.shape[self._rank - 1 :]
        if self.width == 1:
            return y.dtype.kind == "f" and last in ((), (1,)) and _in_unit_range(y)
        return last == (self.width,) and y.dtype.kind in "biuf"


def _class_encoding(output: ModelOutput, shape: tuple[int | None, ...]) -> ClassEncoding | None:
    """The output's encoding, if its loss picks a single class."""
    name, axis = output.loss_name, output.loss_option("axis")
    if not shape[-1] or axis not in (None, -1, len(shape) - 1):
        return None
    # A binary loss on several outputs allows several labels in a row.
    pattern = "(binary.*)?crossentropy" if shape[-1] == 1 else "(sparse)?categorical|crossentropy$"
    return ClassEncoding(output, shape) if re.match(pattern, name) else None


def _in_unit_range(y: Array) -> bool:
    """Whether `y` is within 0 to 1, but for the rounding that scaling or resizing leaves."""
    return bool(y.min() >= -1e-5 and y.max() <= 1 + 1e-5)
