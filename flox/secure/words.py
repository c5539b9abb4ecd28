"""Numbers as signed 64-bit words, whose sum over all sites gives the sum of the numbers.

A number that could make a sum wrap around is refused. None is ever clipped.
"""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from flox.core.errors import MaskingError
from flox.core.weights import Array, blocks, is_integral, widened_block, working_dtype

#: The time to share and recover the keys grows with the cube of the number of sites.
MAX_SITES = 200
WORD = np.dtype("<i8")
#: A model's change has one word for each value, with so many of its bits after the point.
FRACTION_BITS = 26
#: Any other number has several words, each with room for the carries of 2^15 sites.
LIMBS, LIMB_BITS = 6, 48
_POINT = LIMBS // 2 * LIMB_BITS
MAX_NUMBER = 2.0**_POINT


def put_change(words: Array, name: str, start: Array, end: Array, rows: int, sites: int) -> None:
    """Fill `words` with a tensor's change times the site's rows."""
    scale = float(rows) * (1 if is_integral(start) else 2**FRACTION_BITS)
    limit, starts, ends = 2.0**62 / sites, start.reshape(-1), end.reshape(-1)
    for block in blocks(start.size):
        with np.errstate(all="ignore"):
            change = np.subtract(_plain(ends[block]), _plain(starts[block]), dtype=np.float64)
            change *= scale
        if not max(change.max(), -change.min()) <= limit:
            if not np.isfinite(ends[block]).all():
                raise MaskingError(f"the tensor {name!r:.200} has a value that is NaN or infinite")
            raise MaskingError(
                f"the tensor {name!r:.200} changed too much to be masked: among {sites} sites, a "
                f"change times the site's rows may be {limit * rows / scale:.3g}. Lower the "
                "learning rate, scale the data, or set max_samples_count"
            )
        if is_integral(start):  # Floats would lose an int64's low digits.
            words[block] = (ends[block].astype(WORD) - starts[block].astype(WORD)) * rows
        else:
            words[block] = np.rint(change, out=change)


def mean_change(words: Array, like: Array, rows: int) -> Array:
    """The mean change of a float tensor, from the sum of `put_change`'s words."""
    change = np.empty(like.size, working_dtype(like))
    for block in blocks(like.size):
        change[block] = words[block] * (2.0**-FRACTION_BITS / rows)
    return change.reshape(like.shape)


def mean_integers(words: Array, start: Array, rows: int) -> Array:
    """The mean of an integer tensor, rounded half to even as `WeightedMean` rounds it."""
    whole, rest = np.divmod(words, rows)
    floor = start.reshape(-1).astype(WORD) + whole
    round_up = (2 * rest > rows) | ((2 * rest == rows) & (floor % 2 == 1))
    return np.asarray((floor + round_up).astype(start.dtype).reshape(start.shape))


def check_range(name: str, numbers: Array) -> None:
    if not is_integral(numbers) and not (np.abs(numbers.astype(float)) < MAX_NUMBER).all():
        raise MaskingError(
            f"{name!r:.200} has a value that is NaN, infinite or above {MAX_NUMBER:.0e}"
        )


def as_limbs(numbers: Array) -> Array:
    """`LIMBS` words for each number, which must have passed `check_range`."""
    flat = numbers.reshape(-1)
    limbs = np.zeros((flat.size, LIMBS), WORD)
    if is_integral(flat):
        wide = flat if flat.itemsize == 8 else flat.astype(WORD)
        limbs[:, LIMBS // 2 + 1], limbs[:, LIMBS // 2] = np.divmod(
            wide, wide.dtype.type(2**LIMB_BITS)
        )
        return limbs
    rest = flat.astype(np.float64)
    for place in reversed(range(LIMBS)):
        unit = 2.0 ** (place * LIMB_BITS - _POINT)
        limbs[:, place] = digits = np.trunc(rest / unit)
        rest -= digits * unit
    return limbs


def from_limbs(limbs: Array, *, whole: bool) -> Array:
    """The numbers in a sum of `as_limbs`' words, rounded only once."""
    totals = _scaled(limbs)
    return (
        np.asarray(totals >> _POINT, np.int64) if whole else np.asarray(totals / 2**_POINT, float)
    )


def exact_number(limbs: Array) -> Fraction:
    return Fraction(_scaled(limbs)[0], 2**_POINT)


def _scaled(limbs: Array) -> Array:
    units = np.array([1 << place * LIMB_BITS for place in range(LIMBS)], object)
    return np.asarray(limbs.reshape(-1, LIMBS).astype(object) @ units)


def _plain(block: Array) -> Array:
    return block if is_integral(block) else widened_block(block, working_dtype(block))
