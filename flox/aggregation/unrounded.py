"""Weights with more digits than the model's dtypes hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from flox.aggregation.base import Fold
from flox.core.weights import (
    Array,
    Weights,
    as_weights,
    check_structure,
    in_blocks,
    moved,
    working_dtype,
)


@dataclass(frozen=True)
class Unrounded:
    """Each tensor is the sum of its base and its offset, if it has one.

    A step that would vanish if it were added to the base keeps all its digits in the offset.
    The offsets may be overwritten. `spare` has arrays that the rounded tensors may be written to.
    """

    base: Weights
    offsets: Weights = field(default_factory=dict)
    spare: Weights = field(default_factory=dict)

    def rounded(self, name: str, dtype: np.dtype[np.generic]) -> Array:
        base, spare = self.base[name], self.spare.get(name)
        if name not in self.offsets:
            return base.astype(dtype, copy=False)
        result = np.empty(base.shape, dtype) if spare is None or spare.dtype != dtype else spare
        for total, start, offset in in_blocks(result, base, self.offsets[name]):
            total[:] = moved(start, offset)
        return result

    def take_change(self, name: str, start: Array) -> Array:
        """From `start` to the tensor, in the dtype in which it is worked on. Spoils the offset."""
        base, dtype = self.base[name], working_dtype(start)
        wide = np.promote_types(working_dtype(base), dtype)
        change = self.offsets[name] if name in self.offsets else np.zeros(base.shape, wide)
        for total, end, origin in in_blocks(change, base, start):
            total += end.astype(wide, copy=False) - origin.astype(wide, copy=False)
        return change.astype(dtype, copy=False)

    def __or__(self, other: Unrounded) -> Unrounded:
        kept = {name: offset for name, offset in self.offsets.items() if name not in other.base}
        return Unrounded(self.base | other.base, kept | other.offsets, self.spare | other.spare)


class PreciseFold(ABC):
    """A fold that can leave the rounding to its caller."""

    def __init__(self, model: Weights) -> None:
        self._model = model

    @abstractmethod
    def unrounded(self) -> Unrounded:
        """The aggregate. It is asked for once."""

    def result(self) -> Weights:
        aggregate = self.unrounded()
        return {name: aggregate.rounded(name, like.dtype) for name, like in self._model.items()}


def unrounded_result(fold: Fold | PreciseFold, model: Weights) -> Unrounded:
    if isinstance(fold, PreciseFold):
        return fold.unrounded()
    aggregate = as_weights(fold.result())
    check_structure(aggregate, model, any_dtype=True)
    return Unrounded(aggregate)
