"""Turning whatever the user passes as x or y into an array of rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from flox.core.disclosure import confidential
from flox.core.errors import ArrayError
from flox.core.weights import Array
from flox.datasets.listing import listed
from flox.datasets.sparse import is_sparse

Part: TypeAlias = Literal["x", "y"]


def as_rows(values: Any, part: Part) -> Array:
    """`values` as an array with at least one row and no Python objects. Arrays are not copied."""
    if isinstance(values, Mapping):
        keys = listed([str(key) for key in values]) or "none"
        named = confidential(f" (keys: {keys})")
        raise ArrayError(part, f"one array is needed, but this is a dict of arrays{named}")
    if is_sparse(values):
        raise ArrayError(
            part, "it is a SciPy sparse matrix, but a dense array is needed: use its toarray()"
        )
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ArrayError(part, "it has masked values. Fill them in, or leave out their rows")
    try:
        array = np.asarray(values)
        if array.dtype.hasobject:  # As pandas gives for strings, or for columns of mixed types.
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        cause = "it cannot be made an array: are its rows of equal length?"
        raise ArrayError(part, cause, str(error)) from None
    if array.ndim == 0:
        raise ArrayError(part, f"an array of rows is needed, not a single {type(values).__name__}")
    if len(array) == 0:
        raise ArrayError(part, "it has no rows")
    if array.dtype.hasobject:
        raise ArrayError(part, "it holds Python objects, such as None, not numbers or strings")
    return array


def as_features(x: Any) -> Any:
    """`as_rows` of an x that may also be a sparse matrix."""
    if not is_sparse(x):
        return as_rows(x, "x")
    if len(x.shape) != 2:
        raise ArrayError("x", f"a sparse matrix must have rows and columns, not shape {x.shape}")
    return x.tocsr()


def check_same_length(x: Array, y: Array) -> None:
    if x.shape[0] != len(y):
        raise ArrayError(
            "y", f"x and y have different lengths: x has {x.shape[0]} rows, but y has {len(y)}"
        )
