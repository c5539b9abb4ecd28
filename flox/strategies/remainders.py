"""Rounding to the model's dtypes, with what is left over carried to the next round.

So steps under half a unit in the last place add up, as they do in the master weights of
mixed-precision training. In float32 few values step so little, and only their remainders are kept.
The state has two arrays for each dtype: `where`, a packed bit for each value of that dtype in the
model's order, and the remainders of those `values` whose bit is set.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from flox.core.parallel import for_each
from flox.core.weights import (
    Array,
    Weights,
    blocks,
    bundles,
    joined,
    moved,
    separated,
    size_in_bytes,
    working_dtype,
)
from flox.strategies.unrounded import Unrounded

#: A value that moves by so many units in the last place has a remainder too small to keep.
_LONG_STEP = 512
#: Where most of a block's values have a remainder, it is quicker to keep one for all.
_ALL = slice(None)
_Places: TypeAlias = "Array | slice"


@dataclass
class _Remainders:
    """Those of some tensors. `where` is None if there are none."""

    where: Array | None = None
    values: list[Array] = field(default_factory=list)


def round_and_carry(exact: Unrounded, model: Weights, state: Weights) -> tuple[Weights, Weights]:
    """The weights that follow `model`, in its dtypes, and the state for the next round."""
    weights = {name: exact.base[name] for name in model}
    groups: dict[np.dtype[np.generic], list[_Bundle]] = defaultdict(list)
    for names in bundles(model):
        groups[model[names[0]].dtype].append(_Bundle(names, model))
    for dtype, group in groups.items() if state else ():
        _unpack(state, dtype.name, group)
    every = [bundle for group in groups.values() for bundle in group]
    for_each(lambda bundle: weights.update(bundle.round(exact)), every, size=size_in_bytes(model))
    return weights, {n: a for dtype, group in groups.items() for n, a in _packed(dtype, group)}


class _Bundle:
    def __init__(self, names: list[str], model: Weights) -> None:
        self.size = sum(model[name].size for name in names)
        self.carried, self.left = _Remainders(), _Remainders()
        self._names = names
        self._model = model

    def round(self, exact: Unrounded) -> Weights:
        names, like = self._names, self._model[self._names[0]]
        if self.carried.where is None and not any(
            name in exact.offsets or exact.base[name].dtype != like.dtype for name in names
        ):
            return {}
        before, base = joined(self._model, names), joined(exact.base, names)
        offsets = joined({name: _offset(exact, name) for name in names}, names)
        dtype = np.result_type(*map(working_dtype, (like, base, offsets)))
        result = offsets if offsets.dtype == like.dtype else np.empty(self.size, like.dtype)
        where, used = np.zeros(self.size, bool), 0
        with np.errstate(all="ignore"):
            for block in blocks(self.size):
                old = before[block]
                start, offset = (a[block].astype(dtype, copy=False) for a in (base, offsets))
                if self.carried.where is not None:
                    marked = self.carried.where[block]
                    carried = self.carried.values[0][used : used + np.count_nonzero(marked)]
                    used += len(carried)
                    places = _ALL if len(carried) == len(old) else np.flatnonzero(marked)
                    _add_carried(carried, places, old, start, offset)
                new = moved(start, offset).astype(like.dtype, copy=False)
                places, rests = _left_over(old, new, start, offset)
                where[block][places] = True
                self.left.values.append(rests.astype(working_dtype(like), copy=False))
                result[block] = new
        if any(map(len, self.left.values)):
            self.left.where = where
        return separated(result, names, self._model)


def _left_over(old: Array, new: Array, start: Array, offset: Array) -> tuple[_Places, Array]:
    """The remainders that are worth keeping, where `start + offset` was rounded to `new`."""
    bits = np.dtype(f"u{old.itemsize}")
    distance = new.view(bits) - old.view(bits)  # The bits of neighbouring floats differ by one.
    distance += bits.type(_LONG_STEP)
    is_short = distance < 2 * _LONG_STEP
    places = _ALL if 2 * np.count_nonzero(is_short) > len(old) else np.flatnonzero(is_short)
    rests = start[places] - new[places].astype(start.dtype, copy=False) + offset[places]
    is_left = rests != 0
    if 2 * np.count_nonzero(is_left) > len(old):
        return _ALL, rests
    left = np.flatnonzero(is_left)
    return left if isinstance(places, slice) else places[left], rests[left]


def _offset(exact: Unrounded, name: str) -> Array:
    base = exact.base[name]
    return (
        exact.offsets[name] if name in exact.offsets else np.zeros(base.shape, working_dtype(base))
    )


def _add_carried(carried: Array, places: _Places, old: Array, start: Array, offset: Array) -> None:
    # Beside a value that has more than halved, a remainder is no longer small. It would undo a
    # pruned weight's zero, or turn a variance negative.
    size = np.abs(start[places] + offset[places])
    offset[places] += carried * (2 * size >= np.abs(old[places].astype(size.dtype, copy=False)))


def _unpack(state: Weights, title: str, group: list[_Bundle]) -> None:
    if f"{title}/where" not in state:
        return
    where, values = np.unpackbits(state[f"{title}/where"]).view(bool), state[f"{title}/values"]
    for bundle in group:
        own, where = where[: bundle.size], where[bundle.size :]
        if count := np.count_nonzero(own):
            bundle.carried, values = _Remainders(own, [values[:count]]), values[count:]


def _packed(dtype: np.dtype[np.generic], group: list[_Bundle]) -> list[tuple[str, Array]]:
    if all(bundle.left.where is None for bundle in group):
        return []
    where = [np.zeros(b.size, bool) if b.left.where is None else b.left.where for b in group]
    values = [block for bundle in group for block in bundle.left.values]
    return [
        (f"{dtype.name}/where", np.packbits(np.concatenate(where))),
        (f"{dtype.name}/values", np.concatenate(values)),
    ]
