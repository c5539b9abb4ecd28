"""The UCI optical digits, which ship with flox. Their credit and licence: digits.LICENSE.md."""

from __future__ import annotations

from importlib import resources

import numpy as np

from flox.core.weights import Array

_DARKEST = 16  # A pixel counts the ink in a 4 x 4 block of the scan.


def load_digits() -> tuple[Array, Array]:
    """Load the 1,797 handwritten digits of 8 x 8 pixels that ship with flox.

    Returns:
        x as float32 from 0 to 1, shaped `(1797, 64)`, and the labels y as int64.
    """
    packaged = resources.files("flox.datasets") / "digits.npz"
    with packaged.open("rb") as file, np.load(file) as arrays:
        return arrays["x"].astype(np.float32) / _DARKEST, arrays["y"].astype(np.int64)
