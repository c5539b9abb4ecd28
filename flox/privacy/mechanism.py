"""The two halves of the Gaussian mechanism, for the controller and for a site alike."""

from __future__ import annotations

import math
import os
from collections.abc import Container, Iterable
from itertools import islice

import numpy as np

from flox.core.errors import WeightsError
from flox.core.weights import Array, Weights, blocks, change_from, norm_of

#: Which buffers change can depend on the data, so a refusal names a few and does not count them.
_MOST_NAMED = 6


def changed_buffers_error(start: Weights, end: Weights, trained: Container[str]) -> str | None:
    """Why the update cannot be made private, if it changes a tensor that is not `trained`."""
    changed = (n for n in start if n not in trained and not np.array_equal(start[n], end[n]))
    if not (names := [repr(name[:150]) for name in islice(changed, _MOST_NAMED)]):
        return None
    return (
        f"training changes buffers, which clipping and noise do not cover: {', '.join(names)}"
        f"{', and perhaps more' if len(names) == _MOST_NAMED else ''}. Use GroupNorm or LayerNorm "
        "in place of BatchNorm, freeze such layers, or keep them private to each endpoint"
    )


def clipped_change(start: Weights, end: Weights, names: Iterable[str], limit: float) -> Weights:
    """`end` less `start`, scaled so that the norm of all its tensors together is within `limit`."""
    with np.errstate(all="ignore"):
        change = {name: change_from(start[name], end[name]) for name in names}
        norm = math.hypot(*map(norm_of, change.values()))
        if not math.isfinite(norm):
            raise WeightsError("the update's norm is not finite")
        if norm > limit:
            scale = limit / norm
            # In float32 a tiny scale has few digits, and could leave the norm well over the limit.
            dtype = np.float64 if scale < np.finfo(np.float32).tiny else None
            for tensor in change.values():
                np.multiply(tensor, scale, out=tensor, dtype=dtype)
    return change


def add_noise(tensor: Array, deviation: float) -> None:
    """Add Gaussian noise in place. It is made of the system's entropy, so no seed reveals it."""
    flat = tensor.reshape(-1)
    for block in blocks(flat.size if deviation else 0):
        bits = np.frombuffer(os.urandom(16 * len(flat[block])), np.uint64).reshape(2, -1)
        radius, turn = ((bits >> np.uint64(11)) + 1.0) / 2**53
        flat[block] += deviation * np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn)
