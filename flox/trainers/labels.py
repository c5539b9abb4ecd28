"""Labels as people save them, read as the class numbers that a model takes."""

from __future__ import annotations

import numpy as np

from flox.core.errors import ArrayError
from flox.core.weights import Array
from flox.datasets.classes import one_label_per_row
from flox.trainers.features import is_numeric, kind_of


def class_numbers(y: Array, classes: int) -> Array:
    """Labels shaped `(n,)`, `(n, 1)` or one-hot, as `n` integers from 0 to `classes` - 1."""
    expected = f"the model's {classes} classes, 0 to {classes - 1}"
    if not is_numeric(y):
        raise ArrayError(
            "y",
            f"the labels are {kind_of(y)}. Map them to {expected}, "
            "in the same way at every endpoint",
            f"row 0 is {y[:1].tolist()[0]!r}",
        )
    labels = one_label_per_row(y if y.dtype.kind in "biuf" else y.astype(np.float32))
    if y.size > len(y) and y.shape[1] != classes:
        raise ArrayError("y", f"one-hot labels with {y.shape[1]} columns do not fit {expected}")

    lowest, highest = int(labels.min()), int(labels.max())
    if lowest < 0 or highest >= classes:
        row = int(labels.argmin() if lowest < 0 else labels.argmax())
        one_based = lowest >= 1 and highest == classes
        hint = ". If the labels count from 1, subtract 1" if one_based else ""
        raise ArrayError(
            "y", f"a label is outside {expected}{hint}", f"row {row} is {labels[row]!s}"
        )
    return labels.astype(np.intp, copy=False)
