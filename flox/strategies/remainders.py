"""Rounding to the model's dtypes, with what is left over carried to the next round.

So steps under half a unit in the last place add up, as they do in the master weights of
mixed-precision training. In float32 few values step so little, and only their remainders are kept.
The state has two arrays for each dtype: `where`, a packed bit for each value of that dtype in the
model's order, and the remainders of those `values` whose bit is set.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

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

#: A remainder is dropped if its value moved by this many times more in the same round.
_NEGLIGIBLE = 1024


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
        where, used = np.empty(self.size, bool), 0
        with np.errstate(all="ignore"):
            for block in blocks(self.size):
                old, start, offset = (
                    array[block].astype(dtype, copy=False) for array in (before, base, offsets)
                )
                if self.carried.where is not None:
                    places = np.flatnonzero(self.carried.where[block])
                    carried = self.carried.values[0][used : used + len(places)]
                    used += len(places)
                    _add_carried(carried, places, old, start, offset)
                rounded = moved(start, offset).astype(like.dtype, copy=False)
                new = rounded.astype(dtype, copy=False)
                rest = start - new
                rest += offset
                np.greater(np.abs(rest) * _NEGLIGIBLE, np.abs(new - old), out=where[block])
                self.left.values.append(rest[where[block]].astype(working_dtype(like), copy=False))
                result[block] = rounded
        if any(map(len, self.left.values)):
            self.left.where = where
        return separated(result, names, self._model)


def _offset(exact: Unrounded, name: str) -> Array:
    base = exact.base[name]
    return (
        exact.offsets[name] if name in exact.offsets else np.zeros(base.shape, working_dtype(base))
    )


def _add_carried(carried: Array, places: Array, old: Array, start: Array, offset: Array) -> None:
    # Beside a value that has more than halved, a remainder is no longer small. It would undo a
    # pruned weight's zero, or turn a variance negative.
    offsets = offset[places]
    has_shrunk = 2 * np.abs(start[places] + offsets) < np.abs(old[places])
    offset[places] = np.where(has_shrunk, offsets, offsets + carried)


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
