"""Labels in the form that a model's loss takes, and the classes that its outputs mean."""

from __future__ import annotations

import re

import numpy as np

from flox.core.errors import ArrayError
from flox.core.weights import Array
from flox.trainers.arrays import class_numbers
from flox.trainers.keras.compiled import Output


class Classes:
    """Of an output that gives one class for each row, token or pixel, along its last axis."""

    def __init__(self, output: Output, shape: tuple[int | None, ...]) -> None:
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
        """The class of each row or token, however `y` spells it."""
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
            return y.dtype.kind == "f" and last in ((), (1,)) and in_unit_range(y)
        return last == (self.width,) and y.dtype.kind in "biuf"


def classes_of(output: Output, shape: tuple[int | None, ...]) -> Classes | None:
    """If the output's loss is one that picks a single class."""
    name, axis = output.loss_name, output.loss_option("axis")
    if not shape[-1] or axis not in (None, -1, len(shape) - 1):
        return None
    # A binary loss on several outputs allows several labels in a row.
    pattern = "(binary.*)?crossentropy" if shape[-1] == 1 else "(sparse)?categorical|crossentropy$"
    return Classes(output, shape) if re.match(pattern, name) else None


def in_unit_range(y: Array) -> bool:
    """Give or take the rounding that scaling or resizing leaves."""
    return bool(y.min() >= -1e-5 and y.max() <= 1 + 1e-5)
