"""The mean of the updates, each weighted by its sample count."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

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
    size_in_bytes,
    working_dtype,
)
from flox.strategies.protocols import Fold

#: Some tensors' names, and their mean.
_Part: TypeAlias = "tuple[list[str], _RunningMean | _RoundedMean]"


@dataclass(frozen=True)
class WeightedMean:
    """Folds each update in as it comes, so memory does not grow with the number of endpoints."""

    def begin(self, model: Weights) -> Fold:
        return _MeanFold(model)


def mean_of_rows(rows: Array) -> Array:
    """The unweighted mean, with the same care for overflow and exact values."""
    fold = _MeanFold({"": rows[0]})
    for row in rows:
        fold.add(Update({"": row}, 1))
    return fold.result()[""]


class _MeanFold:
    def __init__(self, model: Weights) -> None:
        self._model = model
        self._size = size_in_bytes(model)
        self._samples = 0
        self._means: list[_Part] = [
            ([name], _RoundedMean(array)) for name, array in model.items() if is_integral(array)
        ]
        for names in bundles(model):
            size = sum(model[name].size for name in names)
            self._means.append((names, _RunningMean(model[names[0]], size)))

    def add(self, update: Update) -> None:
        self._samples += update.samples_count

        def add_to(part: _Part) -> None:
            names, mean = part
            with np.errstate(over="raise", under="ignore"):
                mean.add(joined(update.weights, names), update.samples_count, self._samples)

        for_each(add_to, self._means, size=self._size)

    def result(self) -> Weights:
        result = dict(self._model)
        for names, mean in self._means:
            flat, start = mean.result(self._samples), 0
            for name in names:
                like = self._model[name]
                result[name] = flat[start : start + like.size].reshape(like.shape)
                start += like.size
        return result


class _RunningMean:
    """mean += (count / total) * (values - mean), in float32 or wider.

    Unlike a weighted sum, it cannot overflow with large counts, and a tensor on which all
    endpoints agree, such as a frozen layer, keeps its exact bits.
    """

    def __init__(self, like: Array, size: int) -> None:
        self._dtype = like.dtype
        self._mean: Array = np.empty(size, working_dtype(like))

    def add(self, values: Array, count: int, total: int) -> None:
        if count == total:
            self._mean[:] = values
            return
        share = count / total
        buffer = np.empty(min(values.size, BLOCK_ELEMENTS), self._mean.dtype)
        for block in blocks(values.size):
            mean, new = self._mean[block], values[block].astype(buffer.dtype, copy=False)
            try:
                step = np.subtract(new, mean, out=buffer[: mean.size])
            except FloatingPointError:  # Huge values of opposite signs.
                mean[:] = np.where(mean == new, mean, (1 - share) * mean + share * new)
            else:
                step *= share
                mean += step

    def result(self, total: int) -> Array:
        return self._mean.astype(self._dtype, copy=False)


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

    def result(self, total: int) -> Array:
        floor, twice_rest = self._sum // total, self._sum % total * 2
        round_up = (twice_rest > total) | ((twice_rest == total) & (floor % 2 == 1))
        mean: Array = floor + round_up.astype(floor.dtype)
        return mean.astype(self._dtype)
