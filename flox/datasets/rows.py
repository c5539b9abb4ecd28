"""Counting, drawing and walking through the rows of data, whatever holds them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from flox.core.errors import DataError
from flox.core.weights import Array
from flox.datasets.sparse import is_sparse

CHUNK_VALUES = 1 << 18

# A list may be [x, y] or a list of samples. Longer than this, it is taken for samples.
_MOST_PARTS = 4


def row_chunks(rows: int, values_per_row: int) -> Iterator[slice]:
    """Slices that cover `rows` in pieces small enough to copy."""
    step = max(1, CHUNK_VALUES // max(1, values_per_row))
    return (slice(start, start + step) for start in range(0, rows, step))


#: How the error of a share without rows begins.
TOO_MANY_SHARES = "tasks_per_endpoint is"


def row_count(data: Any) -> int:
    """The rows in `(x, y, ...)`, in a dict of arrays, or in anything with a length."""
    return _length(data[0] if _is_parts(data) else data)


def draw_rows(data: Any, count: int, seed: int) -> Any:
    """`count` distinct rows of `data`, in the order they had. `data` itself if it has no more."""
    total = row_count(data)
    if count >= total:
        return data
    # In order, so that a memory-mapped file is read from front to back.
    rows = np.sort(np.random.default_rng(seed).choice(total, count, replace=False, shuffle=False))
    return _rows_of(data, rows, total)


def share_of(data: Any, share: int, shares: int) -> Any:
    """Every `shares`th row from row `share` on: a fair sample of a sorted file, and no copy."""
    total = row_count(data)
    if share >= total:
        raise DataError(f"{TOO_MANY_SHARES} {shares}, but the data has only {total} rows")
    return _rows_of(data, slice(share, None, shares), total)


def _rows_of(data: Any, rows: Array | slice, total: int) -> Any:
    if not _is_parts(data):
        return _take(data, rows, total)
    parts = [_take(part, rows, total) for part in data]
    return data._make(parts) if hasattr(data, "_make") else type(data)(parts)


def _is_parts(data: object) -> bool:
    """Whether `data` is `(x, y, ...)`, as opposed to a sequence of samples."""
    if not isinstance(data, tuple | list) or not data or not _has_rows(data[0]):
        return False
    if isinstance(data, tuple):
        return True
    return len(data) <= _MOST_PARTS and not isinstance(data[0], tuple)


def _has_rows(value: object) -> bool:
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, Sized) and not isinstance(value, str | bytes)


def _length(part: Any) -> int:
    if isinstance(part, Mapping):
        return _length(next(iter(part.values()), ()))
    if hasattr(part, "batch_sampler"):  # The length of PyTorch's DataLoader is its batches.
        return _length(part.dataset)
    if hasattr(part, "element_spec"):
        raise DataError("cannot count the rows of a tf.data.Dataset: its items may be batches")
    if not _has_rows(part):
        raise DataError(f"cannot count the rows of a {type(part).__name__}: it has no length")
    # A sparse matrix has a shape, but refuses len().
    return int(part.shape[0]) if hasattr(part, "shape") else len(part)


def _take(part: Any, rows: Array | slice, total: int) -> Any:
    if part is None:
        return None
    if isinstance(part, Mapping):
        return {key: _take(value, rows, total) for key, value in part.items()}
    if (length := _length(part)) != total:
        # Drawing would make the lengths equal, and hide that the rows do not belong together.
        raise DataError(f"the data's arrays have different lengths: {total} and {length} rows")
    if hasattr(part, "iloc"):
        return part.iloc[rows]
    if hasattr(part, "shape"):
        return (part.tocsr() if is_sparse(part) else part)[rows]
    if not hasattr(part, "__getitem__"):
        raise DataError(f"cannot draw rows from a {type(part).__name__}: it cannot be indexed")
    return [part[row] for row in np.arange(total)[rows].tolist()]
