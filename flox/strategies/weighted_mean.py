"""The mean of the updates, each weighted by its sample count."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from flox.core.parallel import for_each
from flox.core.trainer import Update
from flox.core.weights import (
    BLOCK_ELEMENTS,
    Array,
    Weights,
    blocks,
    bundles,
    is_integral,
    joined,
    moved,
    separated,
    size_in_bytes,
    working_dtype,
)
from flox.strategies.protocols import Fold
from flox.strategies.unrounded import PreciseFold, Unrounded

#: Up to this many bytes, summing a model in float64 adds nothing that shows in a round's time.
_SMALL_MODEL = 2**18
#: The error of a sum grows with its terms, so one has no more than these.
_MOST_TERMS = 64


@dataclass(frozen=True)
class WeightedMean:
    """Folds each update in as it comes, so memory does not grow with the number of endpoints."""

    takes_short_floats: ClassVar[bool] = True

    def begin(self, model: Weights) -> Fold:
        return _MeanFold(model)


class _MeanFold(PreciseFold):
    def __init__(self, model: Weights) -> None:
        super().__init__(model)
        self._size = size_in_bytes(model)
        self._samples = 0
        self._means: list[tuple[list[str], _FloatMean | _RoundedMean]] = [
            ([name], _RoundedMean(array)) for name, array in model.items() if is_integral(array)
        ]
        for names in bundles(model):
            dtype = working_dtype(model[names[0]]) if self._size > _SMALL_MODEL else np.dtype("f8")
            self._means.append((names, _FloatMean(dtype)))

    def add(self, update: Update) -> None:
        self._samples += update.samples_count

        def add_to(part: tuple[list[str], _FloatMean | _RoundedMean]) -> None:
            names, mean = part
            mean.add(joined(update.weights, names), update.samples_count, self._samples)

        for_each(add_to, self._means, size=self._size)

    def unrounded(self) -> Unrounded:
        aggregate = Unrounded(dict(self._model))
        for names, mean in self._means:
            base, offsets = mean.result(self._samples)
            aggregate.base.update(separated(base, names, self._model))
            if offsets is not None:
                aggregate.offsets.update(separated(offsets, names, self._model))
        return aggregate


class _FloatMean:
    """An anchor near the mean, and the weighted sum of the updates' differences from it.

    The error is then relative to how far the updates lie apart, and not to their size. The first
    update is the first anchor. While all agree with it, as on a frozen layer, there is no sum.
    """

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self._dtype = dtype
        self._anchor: Array
        self._sum: Array | None = None
        #: The sample count that has a weight of 1. All together have less, so no sum overflows.
        self._unit = 0.0
        self._terms = 0

    def add(self, values: Array, count: int, total: int) -> None:
        if count == total:
            self._anchor = values.copy()
            return
        if self._sum is None and _have_same_bits(values, self._anchor):
            return
        earlier, takes_over = total - count, False
        if total > self._unit or self._terms == _MOST_TERMS:
            self._move_anchor(earlier, unit=2.0 ** (math.frexp(total)[1] + 4))
            takes_over = count > earlier  # An anchor of little weight may be far from the mean.
        is_first_term = self._sum is None
        if self._sum is None:
            self._anchor = self._anchor.astype(self._dtype, copy=False)
            self._sum = np.empty_like(self._anchor)
        self._terms += 1
        weight = earlier if takes_over else count
        buffer = np.empty(min(values.size, BLOCK_ELEMENTS), self._dtype)
        with np.errstate(over="raise", under="ignore"):
            for block in blocks(values.size):
                anchor, other = self._anchor[block], values[block].astype(self._dtype, copy=False)
                if takes_over:
                    other, anchor[:] = anchor.copy(), other
                difference = self._sum[block] if is_first_term else buffer[: anchor.size]
                try:
                    np.subtract(other, anchor, out=difference)
                except FloatingPointError:  # Huge values of opposite signs go into the anchor.
                    huge, share = np.isinf(difference), weight / total
                    anchor[huge] = (1 - share) * anchor[huge] + share * other[huge]
                    difference[huge] = 0
                difference *= weight / self._unit
                if not is_first_term:
                    self._sum[block] += difference

    def result(self, total: int) -> tuple[Array, Array | None]:
        """The anchor, and the mean's offsets from it."""
        if self._sum is not None:
            with np.errstate(under="ignore"):
                self._sum /= total / self._unit
            self._unit = total
        return self._anchor, self._sum

    def _move_anchor(self, total: int, unit: float) -> None:
        """To the mean so far. What the anchor cannot hold of it stays in the sum."""
        if self._sum is not None:
            with np.errstate(under="ignore"):
                for block in blocks(self._sum.size):
                    anchor, offset = self._anchor[block], self._sum[block] / (total / self._unit)
                    mean = moved(anchor, offset)
                    self._sum[block] = (anchor - mean + offset) * (total / unit)
                    anchor[:] = mean
        self._unit, self._terms = unit, 0


def _have_same_bits(one: Array, other: Array) -> bool:
    bits = f"u{one.itemsize}"
    return one.dtype == other.dtype and all(
        (one[block].view(bits) == other[block].view(bits)).all() for block in blocks(one.size)
    )


class _RoundedMean:
    """An exact sum, divided and rounded half to even. Floats would lose an int64's low digits."""

    def __init__(self, like: Array) -> None:
        self._dtype = like.dtype
        self._sum: Array = np.zeros(like.size, np.int64)
        self._bound = 0

    def add(self, values: Array, count: int, total: int) -> None:
        self._bound += count * max(int(values.max(initial=1)), -int(values.min(initial=0)))
        if self._bound >= 2**61:
            self._sum = self._sum.astype(object, copy=False)  # Python's integers have no limit.
        for block in blocks(values.size):
            self._sum[block] += values[block].astype(self._sum.dtype) * count

    def result(self, total: int) -> tuple[Array, None]:
        floor, twice_rest = self._sum // total, self._sum % total * 2
        round_up = (twice_rest > total) | ((twice_rest == total) & (floor % 2 == 1))
        mean: Array = floor + round_up.astype(floor.dtype)
        return mean.astype(self._dtype), None
