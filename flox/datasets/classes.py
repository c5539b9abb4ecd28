"""Finding each row's class, whether the labels are numbers, strings or one-hot."""

from __future__ import annotations

import numpy as np

from flox.core.errors import ArrayError
from flox.core.weights import Array
from flox.datasets.rows import row_chunks


def one_label_per_row(y: Array) -> Array:
    """Labels shaped `(n,)`, `(n, 1)` or one-hot, as `(n,)`. Floats must be whole numbers."""
    if y.size == len(y):
        labels = y.reshape(-1)
    elif y.ndim == 2 and y.size and y.dtype.kind in "biuf":
        labels = _hot_columns(y)
    else:
        raise ArrayError("y", f"labels must be shaped (n,), (n, 1) or one-hot, not {y.shape}")
    if labels.dtype.kind == "f":
        _refuse(~np.isfinite(labels), labels, "the labels hold NaN or infinity")
        _refuse(labels != np.floor(labels), labels, "the labels are continuous values, not classes")
    return labels


def _hot_columns(y: Array) -> Array:
    labels = np.empty(len(y), np.intp)
    for chunk in row_chunks(*y.shape):
        hot = y[chunk] == 1
        valid = (hot.sum(axis=1) == 1) & (np.count_nonzero(y[chunk], axis=1) == 1)
        if not valid.all():
            raise ArrayError(
                "y",
                f"labels with {y.shape[1]} columns must be one-hot, with a single 1 among 0s "
                "in each row, but these hold several labels, none, NaN or continuous values",
                f"first in row {chunk.start + valid.argmin()}",
            )
        labels[chunk] = hot.argmax(axis=1)
    return labels


def _refuse(faulty: Array, labels: Array, cause: str) -> None:
    if faulty.any():
        row = int(faulty.argmax())
        raise ArrayError("y", cause, f"row {row} is {labels[row]!s}")
