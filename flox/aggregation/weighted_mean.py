"""The mean of the updates, each weighted by its sample count."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from flox.aggregation.anchored_mean import AnchoredMean, give_sums
from flox.aggregation.base import Fold, note_begun
from flox.aggregation.running_mean import RunningMean
from flox.aggregation.unrounded import PreciseFold, Unrounded
from flox.core.system.parallel import for_each
from flox.core.trainer import BoundedUpdate, Update
from flox.core.weights import (
    LARGE_MODEL,
    Array,
    Weights,
    blocks,
    bundles,
    is_integral,
    separated,
    size_in_bytes,
    working_dtype,
)

#: Up to this many bytes, summing a model in float64 adds nothing that shows in a round's time.
_SMALL_MODEL = 2**18


@dataclass(frozen=True)
class WeightedMean:
    """The mean of the updates, weighted by their sample counts. It is the default aggregator.

    Each update is folded in as it comes, so memory does not grow with the number of endpoints.
    """

    one_update_per_endpoint: ClassVar[bool] = False
    takes_either: ClassVar[bool] = True
    takes_short_floats: ClassVar[bool] = True
    takes_partial_means: ClassVar[bool] = True

    def begin(self, model: Weights) -> Fold:
        """Start on the updates that were trained from `model`."""
        note_begun(self)
        return mean_fold(model)


def mean_fold(model: Weights) -> MeanFold:
    is_large = size_in_bytes(model) > LARGE_MODEL
    return _RunningMeanFold(model) if is_large else _AnchoredMeanFold(model)


@dataclass
class PartialMean(BoundedUpdate):
    """The mean of some updates, which a `MeanFold` takes in their place.

    Its floats have their working dtypes, so that small steps survive. Its integers are rounded
    down, and `remainders` has what that left of their sums, for the tensors where it left any.
    """

    remainders: Weights = field(default_factory=dict)
    #: The sample count of each endpoint that is in it.
    rows: dict[str, int] = field(default_factory=dict)


class MeanFold(PreciseFold):
    """The fold of `WeightedMean`. It sums integers exactly, and a subclass averages the floats."""

    def __init__(self, model: Weights) -> None:
        super().__init__(model)
        self._size = size_in_bytes(model)
        self._samples = 0
        self._integers = {name: _RoundedMean(a) for name, a in model.items() if is_integral(a)}

    def _add(self, update: Update) -> None:
        weights, count = update.weights, update.samples_count
        self._samples += count
        for name, integers in self._integers.items():
            integers.add(weights[name].reshape(-1), count)
        for name, rest in update.remainders.items() if isinstance(update, PartialMean) else ():
            self._integers[name].add(rest.reshape(-1), 1)
        self._add_floats(weights, count)

    def partial_mean(self) -> PartialMean:
        """The result, for another fold to go on with. It is asked for once."""
        aggregate, mean = self.unrounded(), PartialMean({}, self._samples)
        for name, x in self._model.items():
            if not is_integral(x):
                mean.weights[name] = aggregate.rounded(name, working_dtype(x))
                continue
            floor, rest = self._integers[name].divided(self._samples)
            mean.weights[name] = floor.astype(x.dtype).reshape(x.shape)
            if most := int(rest.max(initial=0)):
                mean.remainders[name] = rest.astype(np.min_scalar_type(most)).reshape(x.shape)
        return mean

    def _unrounded(self) -> Unrounded:
        aggregate = Unrounded(dict(self._model))
        for name, integers in self._integers.items():
            aggregate.base[name] = integers.result(self._samples).reshape(self._model[name].shape)
        for names, base, offsets in self._float_means():
            tensors = separated(base, names, self._model)
            aggregate.base.update(tensors)
            if not np.may_share_memory(base, self._model[names[0]]):
                aggregate.spare.update(tensors)
            if offsets is not None:
                aggregate.offsets.update(separated(offsets, names, self._model))
        return aggregate

    @abstractmethod
    def _add_floats(self, weights: Weights, count: int) -> None: ...

    @abstractmethod
    def _float_means(self) -> Iterator[tuple[list[str], Array, Array | None]]:
        """Each bundle's names, a base, and the mean's offsets from it."""


class _RunningMeanFold(MeanFold):
    """Holds one copy of the model. Its error is relative to the updates' steps."""

    def __init__(self, model: Weights) -> None:
        super().__init__(model)
        self._floats = [RunningMean(names, model) for names in bundles(model)]

    def _add_floats(self, weights: Weights, count: int) -> None:
        total = self._samples
        for_each(lambda mean: mean.add(weights, count, total), self._floats, size=self._size)

    def _float_means(self) -> Iterator[tuple[list[str], Array, Array | None]]:
        return ((mean.names, *mean.result()) for mean in self._floats)


class _AnchoredMeanFold(MeanFold):
    """Holds two copies of the model. It is quicker, and its error is relative to their spread."""

    def __init__(self, model: Weights) -> None:
        super().__init__(model)
        self._floats: list[AnchoredMean] = []
        for names in bundles(model):
            size = sum(model[name].size for name in names)
            self._floats.append(AnchoredMean(names, np.empty(size, working_dtype(model[names[0]]))))

    def _add_floats(self, weights: Weights, count: int) -> None:
        if count == self._samples:
            for_each(lambda mean: mean.start(weights), self._floats, size=self._size)
            return
        unanimous = [mean for mean in self._floats if mean.is_unanimous]
        for_each(lambda mean: mean.compare(weights), unanimous, size=self._size)
        if parted := [mean for mean in unanimous if not mean.is_unanimous]:
            give_sums(parted, in_float64=self._size <= _SMALL_MODEL)
        moving = [mean for mean in self._floats if not mean.is_unanimous]
        for_each(lambda mean: mean.add(weights, count, self._samples), moving, size=self._size)

    def _float_means(self) -> Iterator[tuple[list[str], Array, Array | None]]:
        return ((mean.names, *mean.result(self._samples)) for mean in self._floats)


class _RoundedMean:
    """An exact sum, divided and rounded half to even. Floats would lose an int64's low digits."""

    def __init__(self, like: Array) -> None:
        self._dtype = like.dtype
        self._sum: Array = np.zeros(like.size, np.int64)
        self._bound = 0

    def add(self, values: Array, count: int) -> None:
        self._bound += count * max(int(values.max(initial=1)), -int(values.min(initial=0)))
        if self._bound >= 2**61:
            self._sum = self._sum.astype(object, copy=False)  # Python's integers have no limit.
        for block in blocks(values.size):
            self._sum[block] += values[block].astype(self._sum.dtype) * count

    def divided(self, total: int) -> tuple[Array, Array]:
        return self._sum // total, self._sum % total

    def result(self, total: int) -> Array:
        floor, rest = self.divided(total)
        round_up = (2 * rest > total) | ((2 * rest == total) & (floor % 2 == 1))
        mean: Array = floor + round_up.astype(floor.dtype)
        return mean.astype(self._dtype)
