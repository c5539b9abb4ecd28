"""Weights with more digits than the model's dtypes hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from flox.core.weights import Array, Weights, as_weights, check_structure, moved, working_dtype
from flox.strategies.protocols import Fold


@dataclass(frozen=True)
class Unrounded:
    """Each tensor is the sum of its base and its offset, if it has one.

    A step that would vanish if it were added to the base keeps all its digits in the offset.
    """

    base: Weights
    offsets: Weights = field(default_factory=dict)

    def rounded(self, name: str, dtype: np.dtype[np.generic]) -> Array:
        base = self.base[name]
        total = moved(base, self.offsets[name]) if name in self.offsets else base
        return total.astype(dtype, copy=False)

    def change(self, name: str, start: Array) -> Array:
        """From `start` to the tensor, in the dtype in which `start` is worked on."""
        base, dtype = self.base[name], working_dtype(start)
        change = np.subtract(base, start, dtype=np.promote_types(working_dtype(base), dtype))
        if name in self.offsets:
            change += self.offsets[name]
        return np.asarray(change, dtype)

    def __or__(self, other: Unrounded) -> Unrounded:
        kept = {name: offset for name, offset in self.offsets.items() if name not in other.base}
        return Unrounded(self.base | other.base, kept | other.offsets)


class PreciseFold(ABC):
    """A fold that can leave the rounding to its caller."""

    def __init__(self, model: Weights) -> None:
        self._model = model

    @abstractmethod
    def unrounded(self) -> Unrounded:
        """The aggregate. Its offsets are the caller's to overwrite."""

    def result(self) -> Weights:
        aggregate = self.unrounded()
        return {name: aggregate.rounded(name, like.dtype) for name, like in self._model.items()}


def unrounded_result(fold: Fold | PreciseFold, model: Weights) -> Unrounded:
    if isinstance(fold, PreciseFold):
        return fold.unrounded()
    aggregate = as_weights(fold.result())
    check_structure(aggregate, model, any_dtype=True)
    return Unrounded(aggregate)
