"""All that a site adds to a masked sum, as one vector of words, and the way back from the sum."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from flox.core.weights import Array, Weights, is_integral
from flox.secure import named_numbers, words
from flox.secure.named_numbers import CELL_WORDS, NamedSum
from flox.secure.words import WORD

#: The vector begins with a zero, the sum of all other words, and three counts.
_ZERO, _CHECKSUM, _ROWS, _WEIGHT, _ENTRIES, _HEAD = range(6)


@dataclass(frozen=True)
class Layout:
    """The parts of the vector that the controller knows beforehand. Any arrays follow them."""

    #: The size of the table of named numbers.
    cells: int
    #: The model whose change is summed, if any is.
    model: Weights = field(default_factory=dict)

    @property
    def size(self) -> int:
        return _HEAD + sum(self._sizes())

    def parts(self, vector: Array) -> Iterator[Array]:
        """The table, each tensor of the model, and the rest."""
        start = _HEAD
        for size in self._sizes():
            yield vector[start : start + size]
            start += size
        yield vector[start:]

    def _sizes(self) -> list[int]:
        return [self.cells * CELL_WORDS, *(tensor.size for tensor in self.model.values())]


@dataclass(frozen=True)
class Summands:
    rows: int
    #: What the rows count for in the mean of the model.
    weight: int = 0
    named: Mapping[str, float] = field(default_factory=dict)
    #: The model after training.
    trained: Weights = field(default_factory=dict)
    array_words: Array = field(default_factory=lambda: np.zeros(0, WORD))

    def as_vector(self, layout: Layout, salt: str, sites: int) -> Array:
        vector = np.empty(layout.size + self.array_words.size, WORD)
        table_part, *tensors, rest = layout.parts(vector)
        table, entries = named_numbers.as_table(self.named, layout.cells, salt)
        table_part[:], rest[:] = table.reshape(-1), self.array_words
        for part, (name, start) in zip(tensors, layout.model.items(), strict=True):
            words.put_change(part, name, start, self.trained[name], self.weight, sites)
        vector[:_HEAD] = 0, 0, self.rows, self.weight, entries
        vector[_CHECKSUM] = vector.sum()
        return vector


class Totals:
    """The sum of the sites' vectors, once all masks are off. `is_sound` comes first."""

    def __init__(self, vector: Array, layout: Layout, salt: str) -> None:
        self._vector, self._layout, self._salt = vector, layout, salt
        self._table, *self._tensors, self.array_words = layout.parts(vector)
        self.rows, self.weight, self.entries = vector[_ROWS:_HEAD].tolist()

    @property
    def is_sound(self) -> bool:
        """A mask that has not cancelled leaves random words, which fail this."""
        vector = self._vector
        return bool(vector[_ZERO] == 0 and vector[_CHECKSUM] == vector[_ROWS:].sum())

    def named(self) -> dict[str, NamedSum] | None:
        """None if the sites had more names than the table could hold."""
        return named_numbers.from_table(self._table.reshape(-1, CELL_WORDS), self._salt)

    def mean_model(self) -> tuple[Weights, Weights]:
        """The mean of each integer tensor, and the mean change of each other one."""
        integers, changes = {}, {}
        for (name, start), part in zip(self._layout.model.items(), self._tensors, strict=True):
            if is_integral(start):
                integers[name] = words.mean_integers(part, start, self.weight)
            else:
                changes[name] = words.mean_change(part, start, self.weight)
        return integers, changes
