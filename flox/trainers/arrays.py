"""Checking and converting saved features and labels: to float32 rows and to class numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flox.core.errors import ArrayError, DataError
from flox.core.weights import Array
from flox.datasets.arrays import Part, as_features, as_rows, check_same_length
from flox.datasets.classes import one_label_per_row
from flox.datasets.rows import row_chunks
from flox.datasets.sparse import is_sparse

# Up to this size, checking every row before the first step costs too little to notice.
_CHECK_AHEAD_BYTES = 64 << 20


def as_pair(data: Any) -> tuple[Any, Array]:
    """`data` as arrays x and y with equally many rows. x may be a sparse matrix."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        count = f" of {len(data)}" if isinstance(data, tuple | list) else ""
        raise DataError(f"the data must be a pair (x, y), not a {type(data).__name__}{count}")
    x, y = as_features(data[0]), as_rows(data[1], "y")
    check_same_length(x, y)
    return x, y


def is_numeric(array: Array) -> bool:
    # Asked this way, and not by kind, bfloat16 counts too.
    return np.can_cast(array.dtype, np.float64, "same_kind")


def _describe_dtype(array: Array) -> str:
    """What an array holds in place of numbers, without field names, which may be confidential."""
    if array.dtype.names:
        return "records with named fields"
    return "strings" if array.dtype.kind in "SUT" else f"of dtype {array.dtype}"


class FloatRows:
    """An array whose rows come out flat, finite, C-ordered and float32, whatever it is itself.

    Only the rows that are asked for are converted, so the array may be larger than memory.
    A small array is checked at once. A large one is checked as its rows are taken, so that a few
    steps never cost a pass over the whole file.
    """

    def __init__(self, array: Any, part: Part, width: int) -> None:
        noun = "features" if part == "x" else "targets"
        if not is_numeric(array):
            raise ArrayError(
                part, f"the {noun} must be real numbers, but they are {_describe_dtype(array)}"
            )
        if (found := math.prod(array.shape[1:])) != width:
            raise ArrayError(
                part, f"it has {found} {noun} a row (shape {array.shape}); the model has {width}"
            )
        self._array = array
        self._part = part
        self._width = width
        self._known_finite = array.dtype.kind in "biu"
        if is_sparse(array):
            with np.errstate(over="ignore"):
                self._known_finite = bool(np.isfinite(array.data.astype(np.float32)).all())
        if is_sparse(array) or array.nbytes <= _CHECK_AHEAD_BYTES:
            self.check_all()

    def __len__(self) -> int:
        return int(self._array.shape[0])

    def __getitem__(self, rows: Array | slice) -> Array:
        chosen = self._dense(rows)
        if self._known_finite:
            return self._converted(chosen)
        with np.errstate(all="ignore"):
            values = self._converted(chosen)
        if not np.isfinite(values).all():
            raise self._not_finite_error(rows, values)
        return values

    def check_all(self) -> None:
        """Raise if any row holds what float32 cannot: NaN, infinity or too large a number."""
        if not self._known_finite:
            for chunk in row_chunks(len(self), self._width):
                self[chunk]
            self._known_finite = True

    def _dense(self, rows: Any) -> Any:
        # Indexed, because `take` would first copy the whole of a Fortran-ordered array.
        chosen = self._array[rows]
        return chosen.toarray() if is_sparse(chosen) else chosen

    def _converted(self, chosen: Array) -> Array:
        return np.ascontiguousarray(chosen, np.float32).reshape(-1, self._width)

    def _not_finite_error(self, rows: Array | slice, values: Array) -> ArrayError:
        position, column = divmod(int(np.isfinite(values).argmin()), self._width)
        row = range(len(self))[rows][position] if isinstance(rows, slice) else rows[position]
        value = np.ravel(self._dense([row]))[column]
        if np.isfinite(value):
            found = "a number too large for float32"
        else:
            found = "NaN" if np.isnan(value) else "infinity"
        return ArrayError(self._part, f"it holds {found}", f"row {row}, column {column} is {value}")


def class_numbers(y: Array, classes: int) -> Array:
    """Labels shaped `(n,)`, `(n, 1)` or one-hot, as `n` integers from 0 to `classes` - 1."""
    expected = f"the model's {classes} classes, 0 to {classes - 1}"
    if not is_numeric(y):
        raise ArrayError(
            "y",
            f"the labels are {_describe_dtype(y)}. Map them to {expected}, "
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
