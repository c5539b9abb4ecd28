"""Arrays as a source of batches. Only the rows that are asked for are read and converted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from flox.core.errors import ArrayError, DataError
from flox.core.weights import Array, is_integral
from flox.datasets.arrays import Part, as_rows, check_same_length
from flox.datasets.rows import row_chunks
from flox.trainers.arrays import is_numeric
from flox.trainers.torch.tensors import as_array, as_tensor, float_dtype


def holds_arrays(data: object) -> bool:
    """Whether `data` is `(x, y)` or a dict of arrays, as opposed to a sequence of samples."""
    if isinstance(data, list):
        return len(data) == 2 and hasattr(data[1], "shape")
    return isinstance(data, tuple | Mapping)


class ArrayRows:
    """A batch is laid out like the data: a pair `(x, y)`, where x may be a dict, or a dict."""

    def __init__(self, data: Any, model: torch.nn.Module) -> None:
        if not isinstance(data, Mapping) and len(data) != 2:
            raise DataError(f"the data must be a pair (x, y), not a tuple of {len(data)}")
        x, y = (data, None) if isinstance(data, Mapping) else data
        self._x: Array | dict[str, Array] = _named(x) if isinstance(x, Mapping) else _rows(x, "x")
        self._y = None if y is None else _rows(y, "y")
        self._arrays = list(self._x.values()) if isinstance(self._x, dict) else [self._x]
        if self._y is not None:
            check_same_length(self._arrays[0], self._y)
            self._arrays.append(self._y)
        self._float = np.float64 if float_dtype(model) == torch.float64 else np.float32
        # Whole numbers are token ids to a model that can look them up, and else pixels or counts.
        tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        self._takes_ids = any(isinstance(layer, tables) for layer in model.modules())

    def __len__(self) -> int:
        return len(self._arrays[0])

    def take(self, rows: Array) -> Any:
        if isinstance(self._x, dict):
            x = {key: self._tensor(array[rows]) for key, array in self._x.items()}
        else:
            x = self._tensor(self._x[rows], as_float=not self._takes_ids)
        return x if self._y is None else (x, self._tensor(self._y[rows]))

    def extreme_rows(self) -> Array:
        """Where each array is least and greatest, or NaN. If these rows work, so will the rest."""
        rows = {row for a in self._arrays if a.size and a.dtype.kind != "c" for row in _extremes(a)}
        return np.array(sorted(rows), np.intp)

    def _tensor(self, values: Array, *, as_float: bool = False) -> torch.Tensor:
        if values.dtype.kind == "c":
            return as_tensor(values.astype(np.result_type(self._float, np.complex64)))
        if as_float or not is_integral(values):
            with np.errstate(over="ignore"):
                return as_tensor(values.astype(self._float, copy=False))
        return as_tensor(values if values.dtype == bool else values.astype(np.int64, copy=False))


def _rows(values: Any, part: Part, key: str | None = None) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.numpy(force=True) if values.is_complex() else as_array(values)
    array = as_rows(values, part)
    if not is_numeric(array) and array.dtype.kind != "c":
        kind = "strings" if array.dtype.kind in "SU" else f"values of dtype {array.dtype.name}"
        advice = ". Number the labels from 0, in the same way at every endpoint" * (part == "y")
        example = "" if key is None else f"in its array {key!r}"
        raise ArrayError(part, f"it holds {kind}, but a model takes numbers{advice}", example)
    return array


def _named(x: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {key: _rows(values, "x", key) for key, values in x.items()}
    lengths = {key: len(array) for key, array in arrays.items()}
    if len(set(lengths.values())) != 1:
        raise ArrayError("x", "it must hold arrays with equally many rows", f"not {lengths}")
    return arrays


def _extremes(array: Array) -> tuple[int, int]:
    axes, places, least, greatest = tuple(range(1, array.ndim)), [], [], []
    for chunk in row_chunks(len(array), array[0].size):
        lows, highs = array[chunk].min(axes), array[chunk].max(axes)
        places.append(chunk.start + np.array([lows.argmin(), highs.argmax()]))
        least.append(lows.min())
        greatest.append(highs.max())
    return int(places[np.argmin(least)][0]), int(places[np.argmax(greatest)][1])
