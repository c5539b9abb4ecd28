"""The secret randomness of DP-SGD. It comes from the system, as the controller knows every seed."""

from __future__ import annotations

import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from flox.core.weights import Array
from flox.trainers.torch.global_state import seed_secretly, seeded


def poisson_sample(rows: int, rate: float) -> Array:
    """The numbers of the rows that are drawn, each on its own with the chance `rate`."""
    if rate >= 1:
        return np.arange(rows)
    # The gaps between drawn rows are geometric, so the work does not grow with the data.
    drawn, last = [], -1.0
    while last < rows:
        bits = np.frombuffer(os.urandom(8 * (math.ceil(rows * rate) + 16)), np.uint64)
        uniform = ((bits >> np.uint64(11)) + 1.0) / 2**53
        drawn.append(last + np.cumsum(1 + np.floor(np.log(uniform) / math.log1p(-rate))))
        last = drawn[-1][-1]
    places = np.concatenate(drawn)
    return places[places < rows].astype(np.intp)


@contextmanager
def secretly_seeded(device: torch.device) -> Iterator[None]:
    """Make dropout and augmentation unpredictable, and put the generators back afterwards.

    Under a known seed, one more row in a sample would visibly shift what all later rows draw.
    """
    with seeded(secrets.randbits(256), device):
        seed_secretly()
        yield
