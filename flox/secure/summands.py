"""All that a site adds to a masked sum, as one vector of words, and the way back from the sum."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flox.core.errors import MaskingError
from flox.core.weights import Array, Weights, is_integral
from flox.secure import named_numbers, words
from flox.secure.named_numbers import CELL_WORDS, NamedSum
from flox.secure.words import LIMBS, MAX_NUMBER, WORD

#: The vector begins with a zero, the sum of all other words, and three counts.
_ZERO, _CHECKSUM, _ROWS, _WEIGHT, _ENTRIES, _HEAD = range(6)


class ArraySlot(NamedTuple):
    """An array's place in the vector. It is sent in the clear, and all sites must agree on it."""

    name: str
    shape: list[int]
    #: The words for each value: 1 for a count, or `LIMBS`.
    width: int


@dataclass(frozen=True)
class Layout:
    """The parts of the vector, in their order."""

    cells: int
    arrays: list[ArraySlot] = field(default_factory=list)
    #: The model whose change is summed, if any is.
    model: Weights = field(default_factory=dict)

    @property
    def size(self) -> int:
        return _HEAD + sum(self._sizes())

    def parts(self, vector: Array) -> Iterator[Array]:
        start = _HEAD
        for size in self._sizes():
            yield vector[start : start + size]
            start += size

    def _sizes(self) -> Iterator[int]:
        yield self.cells * CELL_WORDS
        yield from (math.prod(shape) * width for _, shape, width in self.arrays)
        yield from (tensor.size for tensor in self.model.values())


@dataclass(frozen=True)
class Summands:
    rows: int
    #: What the rows count for in the mean of the model.
    weight: int = 0
    named: Mapping[str, float] = field(default_factory=dict)
    arrays: Weights = field(default_factory=dict)
    #: The model after training.
    trained: Weights = field(default_factory=dict)

    def as_vector(self, layout: Layout, salt: str, sites: int) -> Array:
        vector = np.empty(layout.size, WORD)
        parts = layout.parts(vector)
        table, entries = named_numbers.as_table(self.named, layout.cells, salt)
        next(parts)[:] = table.reshape(-1)
        for name, _, width in layout.arrays:
            array = self.arrays[name]
            if not is_integral(array) and not (np.abs(array.astype(float)) < MAX_NUMBER).all():
                raise MaskingError(
                    f"{name!r:.200} has a value that is NaN, infinite or above {MAX_NUMBER:.0e}"
                )
            next(parts)[:] = (words.as_limbs(array) if width == LIMBS else array).reshape(-1)
        for name, start in layout.model.items():
            words.put_change(next(parts), name, start, self.trained[name], self.weight, sites)
        vector[:_HEAD] = 0, 0, self.rows, self.weight, entries
        vector[_CHECKSUM] = vector.sum()
        return vector


class Totals:
    """The sum of the sites' vectors, once all masks are off. `is_sound` comes first."""

    def __init__(self, vector: Array, layout: Layout, salt: str) -> None:
        self._vector, self._layout, self._salt = vector, layout, salt
        self._table, *self._parts = layout.parts(vector)
        self.rows, self.weight, self.entries = vector[_ROWS:_HEAD].tolist()

    @property
    def is_sound(self) -> bool:
        """A mask that has not cancelled leaves random words, which fail this."""
        vector = self._vector
        return bool(vector[_ZERO] == 0 and vector[_CHECKSUM] == vector[_ROWS:].sum())

    def named(self) -> dict[str, NamedSum] | None:
        """None if the sites had more names than the table could hold."""
        return named_numbers.from_table(self._table.reshape(-1, CELL_WORDS), self._salt)

    def arrays(self, *, floats: Container[str]) -> Weights:
        return {
            name: (
                part.copy() if width == 1 else words.from_limbs(part, whole=name not in floats)
            ).reshape(shape)
            for (name, shape, width), part in zip(self._layout.arrays, self._parts, strict=False)
        }

    def mean_model(self) -> tuple[Weights, Weights]:
        """The mean of each integer tensor, and the mean change of each other one."""
        integers, changes = {}, {}
        parts = self._parts[len(self._layout.arrays) :]
        for (name, start), part in zip(self._layout.model.items(), parts, strict=True):
            if is_integral(start):
                integers[name] = words.mean_integers(part, start, self.weight)
            else:
                changes[name] = words.mean_change(part, start, self.weight)
        return integers, changes
