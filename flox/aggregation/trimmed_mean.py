"""The median and the trimmed mean of each coordinate (Yin et al., 2018).

Both ignore sample counts, which a bad endpoint could make up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np

from flox.aggregation.base import Fold, note_begun
from flox.aggregation.stack import Stack
from flox.aggregation.unrounded import PreciseFold, Unrounded
from flox.aggregation.weighted_mean import WeightedMean
from flox.core.arguments import real_number
from flox.core.trainer import Update
from flox.core.weights import Array, Weights, is_integral, working_dtype

_FEW_ROWS, _MANY_COLUMNS = 10, 2048


@dataclass(frozen=True)
class Median:
    """The median of each coordinate. Of an even number, it is the mean of the middle two."""

    takes_either: ClassVar[bool] = True
    takes_short_floats: ClassVar[bool] = True

    def begin(self, model: Weights) -> Fold:
        """Start on the updates that were trained from `model`."""
        note_begun(self)
        return _TrimmedFold(model, lambda count: (count - 1) // 2)


@dataclass(frozen=True)
class TrimmedMean:
    """The mean of each coordinate, without its largest and smallest values.

    Args:
        fraction: Of n values, floor(fraction * n) are cut from each side.
    """

    fraction: float = 0.2

    takes_either: ClassVar[bool] = True
    takes_short_floats: ClassVar[bool] = True

    def __post_init__(self) -> None:
        real_number("fraction", self.fraction, minimum=0, below=0.5)

    def begin(self, model: Weights) -> Fold:
        """Start on the updates that were trained from `model`."""
        note_begun(self)
        # As it was meant: in floats, 0.29 * 100 is less than 29.
        fraction = Fraction(float(self.fraction)).limit_denominator()
        return _TrimmedFold(model, lambda n: min(math.floor(fraction * n), (n - 1) // 2))


class _TrimmedFold(PreciseFold):
    def __init__(self, model: Weights, cut_from: Callable[[int], int]) -> None:
        super().__init__(model)
        self._cut_from = cut_from
        self._stack = Stack(model)

    def _add(self, update: Update) -> None:
        self._stack.add(update.weights)

    def _unrounded(self) -> Unrounded:
        aggregate = Unrounded({})
        with closing(self._stack), np.errstate(under="ignore"):
            for name, like in self._model.items():
                self._trim(name, like, aggregate)
        return aggregate

    def _trim(self, name: str, like: Array, aggregate: Unrounded) -> None:
        count = self._stack.count
        cut = self._cut_from(count)
        base = aggregate.base[name] = aggregate.spare[name] = np.empty(like.shape, like.dtype)
        if has_offsets := not is_integral(like) and count - 2 * cut > 1:
            aggregate.offsets[name] = np.empty(like.shape, working_dtype(like))
        for stretch, rows in self._stack.slices(name):
            rows = rows if is_integral(rows) else rows.astype(working_dtype(rows), copy=False)
            _sort_columns(rows)
            kept, middle = rows[cut : count - cut], rows[count // 2]
            base.reshape(-1)[stretch] = _mean_of_integers(kept) if is_integral(like) else middle
            if has_offsets:
                aggregate.offsets[name].reshape(-1)[stretch] = _mean_offset(kept, middle)


def _sort_columns(rows: Array) -> None:
    if len(rows) > _FEW_ROWS or rows.shape[1] < _MANY_COLUMNS:
        rows.sort(axis=0)
        return
    # An odd-even transposition sort works on whole rows, where NumPy starts anew on each column.
    for turn in range(len(rows)):
        for upper, lower in zip(rows[turn % 2 :: 2], rows[turn % 2 + 1 :: 2], strict=False):
            least = np.minimum(upper, lower)
            np.maximum(upper, lower, out=lower)
            upper[:] = least


def _mean_of_integers(rows: Array) -> Array:
    fold = WeightedMean().begin({"": rows[0]})
    for row in rows:
        fold.add(Update({"": row}, 1))
    return fold.result()[""]


def _mean_offset(rows: Array, middle: Array) -> Array:
    # Scaled by a power of two, which is exact, so that neither a difference nor the sum overflows.
    scale = 0.5 ** (len(rows).bit_length() + 1)
    differences = rows.astype(np.float64)
    differences *= scale
    differences -= middle.astype(np.float64) * scale
    return np.asarray(differences.sum(axis=0) / (len(rows) * scale))
