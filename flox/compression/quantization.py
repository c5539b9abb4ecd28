"""Changes as whole multiples of a step, which are rounded at random and then deflated.

Each tensor goes in blocks. A block has a scale, which is the size of its step, and a level for
each value. The levels go as planes of bits: which are not 0, which of those are not 1 or -1, and
so on. zlib then codes eight flags at a time, and so gets near their entropy, however rare they are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, TypeVar

import numpy as np

from flox.compression.base import Codec
from flox.compression.streams import (
    StreamReader,
    StreamWriter,
    damaged,
    joined_streams,
    split_streams,
)
from flox.core.arguments import real_number
from flox.core.errors import SettingsError
from flox.core.files.atomic import Bytes
from flox.core.weights import (
    Array,
    Weights,
    is_integral,
    largest_finite,
    trained_tensors,
    widened_block,
    working_dtype,
)

#: A tensor with fewer values stays exact. Those are biases and norms, which cost little.
_LEAST_ROUNDED = 256
#: The smallest tensors get a step of at most 1, as far as they hold this share of the values.
#: They are mostly the first and last layers, where a value matters most, and they cost few bytes.
_FINE_SHARE = 1 / 16
#: Part of the format. No value is over 256 times its block's RMS, so a level fits in 16 bits.
_BLOCK = 2**16
_FINEST_STEP, _COARSEST_STEP = 0.01, 100
#: The planes of bits. What a level has beyond their number goes as two bytes.
_PLANES = 4
#: In place of a block's scale.
_UNCHANGED, _EXACT = 0.0, -1.0
#: Between these, a scale and all its multiples are normal numbers in float32.
_LEAST_RMS, _MOST_RMS = 2.0**-110, 2.0**100
#: Under a coarse step, values above this share of their block's peak are sent in any case.
_SURELY_SENT = 0.85

S = TypeVar("S", StreamReader, StreamWriter)


@dataclass(frozen=True)
class Quantization(Codec):
    """Compression that rounds each change to whole multiples of a step, up or down at random.

    Args:
        step: The step, in units of the change's root mean square, from 0.01 to 100. A larger one
            takes fewer bytes: about 14 times fewer at 1, and 50 times at 5. Above 1, small values
            wait, since each sender adds what it rounded away to its next change.
    """

    step: float = 1.0

    def __post_init__(self) -> None:
        step = real_number("step", self.step, above=0)
        if not _FINEST_STEP <= step <= _COARSEST_STEP:
            raise SettingsError(f"step must be from {_FINEST_STEP} to {_COARSEST_STEP}, not {step}")
        object.__setattr__(self, "step", float(step))

    @property
    def keeps_residual(self) -> bool:
        """Whether the step is coarse."""
        return self.step > 1

    @property
    def retention(self) -> float:
        """The share of the residual that is kept: all up to a step of 2, and 0.8 from 4 on.

        While a value waits, training asks for it again in every round. Were all of that kept, the
        model would overshoot: at a step of 4, a transformer then loses twice as much.
        """
        return min(1, max(0.8, 1.2 - self.step / 10))

    def without_residual(self) -> Quantization:
        return Quantization(min(self.step, 1))

    def encode(
        self, start: Weights, end: Weights, *, exact: Set[str], seed: int, residual: Weights
    ) -> bytes:
        out = _Streams([StreamWriter() for _ in range(_Streams.COUNT)])
        steps = self._steps(start, exact)
        for number, (name, block) in enumerate(_blocks(start)):
            old, new = start[name].reshape(-1)[block], end[name].reshape(-1)[block]
            if np.array_equal(_bits(old), _bits(new)):
                scale = _UNCHANGED
            elif name in steps:
                carried = residual[name].reshape(-1)[block] if name in residual else None
                scale = self._write_rounded(out, old, new, carried, steps[name], [seed, number])
            else:
                scale = _EXACT
            if scale == _EXACT:
                _write_exact(out, old, new)
            out.scales.write(np.array(scale, "<f4"))
        return joined_streams(out.all)

    def decode(self, start: Weights, payload: Bytes) -> Weights:
        source = _Streams(split_streams(payload, _Streams.COUNT))
        blocks = list(_blocks(start))
        scales = source.scales.read(len(blocks), "<f4").tolist()
        end = {name: tensor.copy() for name, tensor in start.items()}
        for (name, block), scale in zip(blocks, scales, strict=True):
            values = end[name].reshape(-1)[block]
            if scale == _EXACT:
                _read_exact(source, values)
            elif 0 < scale < math.inf and not is_integral(values):
                _move(values, *_read_levels(source, values.size), scale)
            elif scale != _UNCHANGED:
                raise damaged(f"tensor {name!r} cannot have a step of {scale:.3g}")
        for stream in source.all:
            stream.finish()
        return end

    def expected_bytes(self, model: Weights, exact: Set[str]) -> int:
        steps = self._steps(model, exact)
        sizes = (
            a.size * _gaussian_bits(steps[name]) / 8 if name in steps else a.nbytes
            for name, a in model.items()
        )
        return math.ceil(sum(sizes))

    def _steps(self, model: Weights, exact: Set[str]) -> dict[str, float]:
        """The step of each tensor that is rounded."""
        rounded = trained_tensors(model, exact)
        sizes = {name: a.size for name, a in rounded.items() if a.size >= _LEAST_ROUNDED}
        names, most_fine = sorted(sizes, key=sizes.__getitem__), _FINE_SHARE * sum(sizes.values())
        return {
            name: min(self.step, 1) if so_far <= most_fine else self.step
            for name, so_far in zip(names, accumulate(map(sizes.__getitem__, names)), strict=True)
        }

    def _write_rounded(
        self,
        out: _Streams[StreamWriter],
        old: Array,
        new: Array,
        carried: Array | None,
        step: float,
        seed: list[int],
    ) -> float:
        """Write a block's levels and return their scale, or write nothing and return `_EXACT`."""
        dtype = working_dtype(old)
        with np.errstate(all="ignore"):
            change = widened_block(new, dtype) - widened_block(old, dtype)
            if carried is not None:
                change += carried
            rms = math.sqrt(_sum_of_products(change, change) / change.size)
        if not _LEAST_RMS <= rms <= _MOST_RMS:
            return _EXACT
        rounding = _sparse_levels if self.keeps_residual else _unbiased_levels
        levels, scale = rounding(change, step, _shortened(rms), _uniform(seed, change.size))
        _write_levels(out, levels.astype(np.int32))
        return scale


def _unbiased_levels(change: Array, step: float, rms: float, chance: Array) -> tuple[Array, float]:
    """Each value goes up or down with the odds that make it right on average."""
    scale = _shortened(step * rms)
    change /= change.dtype.type(scale)
    change += chance
    return np.floor(change, out=change), scale


def _sparse_levels(change: Array, step: float, rms: float, chance: Array) -> tuple[Array, float]:
    """Values under half a step become 0, and the others get the scale that fits them best.

    Unbiased rounding to a coarse step would add more noise than there is change, and each round
    would then train on the noise of the last. So the larger the step, the less is left to chance.
    """
    number = change.dtype.type
    # Where all values are alike, none would ever stand out from the RMS.
    spacing = min(step * rms, 2 * _SURELY_SENT * float(np.abs(change).max()))
    shaken = change + (chance - np.float32(0.5)) * number(rms / step)
    levels = np.rint(shaken / number(spacing))
    fit = _sum_of_products(change, levels) / max(_sum_of_products(levels, levels), 1)
    return levels, _shortened(fit or spacing)


class _Streams(Generic[S]):
    """The streams of a payload, by what they hold."""

    COUNT = 6 + _PLANES

    def __init__(self, streams: list[S]) -> None:
        self.all: list[S] = streams
        self.scales: S = streams[0]
        self.exact_halves: list[S] = streams[1:3]
        self.signs: S = streams[3]
        self.low_bytes: S = streams[4]
        self.high_bytes: S = streams[5]
        self.planes: list[S] = streams[6:]


def _blocks(model: Weights) -> Iterator[tuple[str, slice]]:
    for name, tensor in model.items():
        yield from ((name, slice(at, at + _BLOCK)) for at in range(0, tensor.size, _BLOCK))


def _gaussian_bits(step: float) -> float:
    """A fit to the bits that a Gaussian value takes."""
    return 0.05 + math.log2(1 + 3.6 / step) / max(1, step / 1.5)


def _bits(block: Array) -> Array:
    return block.view(f"u{block.itemsize}")


def _sum_of_products(left: Array, right: Array) -> float:
    return float(np.multiply(left, right, dtype=np.float64).sum())


def _shortened(number: float) -> float:
    """The number in 8 bits, which hides that machines add in different orders."""
    fraction, exponent = math.frexp(number)
    return math.ldexp(round(fraction * 256), exponent - 8)


def _uniform(seed: list[int], size: int) -> Array:
    """Numbers between 0 and 1. Of NumPy's generators, only the raw bits are promised to stay."""
    raw = np.random.PCG64(seed).random_raw(-(-size // 4)).astype("<u8", copy=False)
    numbers = raw.view("<u2")[:size].astype(np.float32)
    numbers += np.float32(0.5)
    numbers *= np.float32(2**-16)
    return numbers


def _halves(block: Array) -> list[Array]:
    """Views of each value's low and high bytes."""
    return np.array_split(block[:, None].view(np.uint8), 2, axis=1)


def _write_exact(out: _Streams[StreamWriter], old: Array, new: Array) -> None:
    """Write the bits that differ. Few of the high ones do, so those get a stream of their own."""
    for stream, before, after in zip(out.exact_halves, _halves(old), _halves(new), strict=True):
        stream.write(before ^ after)


def _read_exact(source: _Streams[StreamReader], values: Array) -> None:
    for stream, half in zip(source.exact_halves, _halves(values), strict=True):
        half ^= stream.read(half.size).reshape(half.shape)


def _write_levels(out: _Streams[StreamWriter], levels: Array) -> None:
    out.planes[0].write_bits(is_beyond := levels != 0)
    levels = levels.take(np.flatnonzero(is_beyond))
    out.signs.write_bits(levels < 0)
    sizes = np.abs(levels)
    for passed, plane in enumerate(out.planes[1:], 1):
        plane.write_bits(is_beyond := sizes > passed)
        sizes = sizes.take(np.flatnonzero(is_beyond))
    sizes -= _PLANES
    out.low_bytes.write(sizes.astype(np.uint8))
    out.high_bytes.write((sizes >> 8).astype(np.uint8))


def _read_levels(source: _Streams[StreamReader], count: int) -> tuple[Array, Array]:
    """The places of a block's levels that are not 0, and these levels."""
    places = np.flatnonzero(source.planes[0].read_bits(count))
    levels = np.ones(places.size, np.float32)
    beyond = np.flatnonzero(source.planes[1].read_bits(places.size))
    for size, plane in enumerate(source.planes[2:], 2):
        levels[beyond] = size
        beyond = beyond.take(np.flatnonzero(plane.read_bits(beyond.size)))
    low, high = (part.read(beyond.size) for part in (source.low_bytes, source.high_bytes))
    levels[beyond] = _PLANES + low.astype(np.int32) + (high.astype(np.int32) << 8)
    levels *= 1 - 2 * source.signs.read_bits(places.size).view(np.int8)
    return places, levels


def _move(values: Array, places: Array, levels: Array, scale: float) -> None:
    """Add the steps in place. Each operation is one that IEEE 754 leaves no freedom in."""
    dtype, most = working_dtype(values), largest_finite(values.dtype)
    moved = levels.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        moved *= dtype.type(scale)
        moved += widened_block(values.take(places), dtype)
    values[places] = moved.clip(-most, most, out=moved).astype(values.dtype, copy=False)
