"""Finding the user's own metrics and losses whose results depend on how the rows are split."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import keras
import numpy as np
from keras import ops

from flox.core.weights import Array
from flox.trainers.arrays import is_numeric
from flox.trainers.keras.models import map_arrays
from flox.trainers.keras.scoring.metrics import (
    Logs,
    ModelMetrics,
    as_logs,
    is_custom,
    is_mean,
    result_of,
)
from flox.trainers.keras.scoring.pooling import read_state, result_from, take_state
from flox.trainers.keras.steps import StepResult, as_array

_MOST_BYTES, _MOST_SYNTHETIC_BYTES = 256 << 20, 4 << 20
# Few rows, because on many a ratio of sums comes close to a mean of ratios.
_TRIED_ROWS, _SYNTHETIC_ROWS = 8, 31
# A loss may compare every row with every other.
_MOST_ROWS_AT_ONCE = 4096


class PoolingCheck:
    """Keeps targets and outputs, to compare the scores of some rows with those of their pieces."""

    def __init__(
        self, model: Any, metrics: ModelMetrics, *, with_x: bool, most_rows: float
    ) -> None:
        self._model, self._metrics = model, metrics
        self._with_x, self._most_rows = with_x, most_rows
        self._batches: list[Any] = []
        self._rows = self._bytes = 0
        #: Whether it holds all that the metrics have seen.
        self.is_whole = True

    def add(self, step: StepResult, rows: int) -> None:
        is_full = self._rows >= self._most_rows or self._bytes > _MOST_BYTES
        if step.outputs is None or (is_full and self._rows > 2):
            self.is_whole = False
            return
        x, y, weights = (*step.data, None)[:3]
        batch = (x if self._with_x else None, y, map_arrays(as_array, step.outputs), weights)
        if self._batches and _row_shapes(batch) != _row_shapes(self._batches[0]):
            self.is_whole = False
            return
        self.is_whole &= all(mask is None for mask in step.masks)
        self._bytes += sum(array.nbytes for array in _arrays(batch))
        if self._bytes > _MOST_BYTES and rows > 3:
            batch, rows, self.is_whole = map_arrays(lambda part: part[:3].copy(), batch), 3, False
        self._batches.append(batch)
        self._rows += rows

    def on_all_rows(self) -> Logs:
        return self._results(self._joined())

    def loss_on_all_rows(self) -> Logs:
        """The loss of all rows at once, if it is no mean over rows, as Dice's or Cox's."""
        if not self.is_whole or not 2 <= self._rows <= _MOST_ROWS_AT_ONCE:
            return {}

        def loss(batch: Any) -> Logs:
            tensors = map_arrays(ops.convert_to_tensor, batch)
            return as_logs({"loss": self._model.compute_loss(*tensors)})

        def is_mean_on(whole: Any, *pieces: Any) -> bool:
            mean = np.average([loss(piece)["loss"] for piece in pieces], weights=_sizes(pieces))
            return not _differing(loss(whole), {"loss": mean})

        try:
            is_row_mean = all(is_mean_on(*rows) for rows in self._samples())
            return {} if is_row_mean else loss(self._joined())
        except Exception:  # It needs what a layer left during the step's own pass.
            return {}

    def unpoolable(self) -> tuple[set[str], set[str]]:
        """The names that depend on the batches, and those whose state cannot be summed."""
        found = [self._unpoolable_on(*rows) for rows in self._samples()]
        exact = {name for name, metric in self._metrics.named if not is_custom(metric)}
        by_batch, by_endpoint = (set().union(*(each[at] for each in found)) for at in (0, 1))
        return by_batch - exact, by_endpoint - exact

    def _unpoolable_on(self, whole: Any, *pieces: Any) -> tuple[set[str], set[str]]:
        try:
            expected = self._results(whole)
        except Exception:  # The step hands its metrics something other than y and the outputs.
            return set(), set()
        try:
            in_turn, summed = self._in_pieces(pieces)
        except Exception:  # As an AUC may for one class. No mean over rows has such a limit.
            return {name for name, metric in self._metrics.named if is_custom(metric)}, set()
        return _differing(expected, in_turn), _differing(expected, summed)

    def _samples(self) -> Iterator[list[Any]]:
        """Real rows and synthetic ones, each as the whole followed by its two pieces."""
        if not self._rows:
            return
        joined = self._joined()
        if self._rows > 1:
            yield _whole_and_pieces(_evenly_sampled(joined, min(self._rows, _TRIED_ROWS)))
        count = np.clip(_MOST_SYNTHETIC_BYTES * self._rows // self._bytes, 3, _SYNTHETIC_ROWS)
        yield _whole_and_pieces(_synthetic(_evenly_sampled(joined, int(count))))

    def _in_pieces(self, pieces: Sequence[Any]) -> tuple[Logs, Logs]:
        named = self._metrics.named
        states: list[Any] = []
        for piece in pieces:
            self._update([piece])
            states.append([take_state(metric) for _, metric in named])
        self._update(pieces)
        in_turn = {k: v for name, metric in named for k, v in result_of(name, metric).items()}
        summed: Logs = {}
        for (name, metric), first, second in zip(named, *states, strict=True):
            if is_mean(metric) and first[1] == second[1] == 1:  # One number for a batch.
                sizes = _sizes(pieces)
                in_turn[name] = summed[name] = np.average([first[0], second[0]], weights=sizes)
            else:
                summed |= result_from(name, metric, list(map(np.add, first, second)))
        return in_turn, summed

    def _results(self, batch: Any) -> Logs:
        """The results on `batch` of the metrics that it changes."""
        self._metrics.reset()
        before = [read_state(metric) for _, metric in self._metrics.named]
        self._update([batch])
        results: Logs = {}
        for (name, metric), state in zip(self._metrics.named, before, strict=True):
            if not state or not all(map(np.array_equal, state, read_state(metric))):
                results |= result_of(name, metric)
        return results

    def _update(self, batches: Sequence[Any]) -> None:
        self._metrics.reset()
        for batch in batches:
            self._model.compute_metrics(*map_arrays(ops.convert_to_tensor, batch))

    def _joined(self) -> Any:
        def join(*parts: Array | None) -> Array | None:
            return None if parts[0] is None else np.concatenate(parts)  # type: ignore[arg-type]

        return keras.tree.map_structure(join, *self._batches)


def _evenly_sampled(batch: Any, count: int) -> Any:
    """`count` rows, from the lowest targets to the highest."""
    (rows,) = _sizes([batch])
    y = _arrays(batch[1])[0].reshape(rows, -1)
    keys = y @ np.arange(1.0, y.shape[1] + 1) if is_numeric(y) else y[:, 0]
    order = np.argsort(keys, kind="stable")
    return map_arrays(itemgetter(order[np.linspace(0, rows - 1, count).astype(int)]), batch)


def _whole_and_pieces(batch: Any) -> list[Any]:
    (rows,) = _sizes([batch])
    whole, cut = _evenly_sampled(batch, rows), max(rows // 3, 1)
    return [whole, *(map_arrays(itemgetter(at), whole) for at in (slice(cut), slice(cut, None)))]


def _synthetic(batch: Any) -> Any:
    """`batch` with random outputs and yes-or-no labels, on which a mean over rows is still one.

    A ratio such as F1 passes for a mean on rows that are all of one class, all right or all wrong.
    """
    rng = np.random.default_rng(0)

    def labels(y: Array) -> Array:
        if is_numeric(y) and np.isin(y, (0, 1)).all():
            return rng.integers(0, 2, y.shape).astype(y.dtype)
        # Of targets that do not vary, a correlation would be all rounding error.
        is_constant = y.dtype.kind == "f" and (y == y[0]).all()
        return (y * rng.uniform(1, 1.1, y.shape)).astype(y.dtype) if is_constant else y

    def outputs(real: Array) -> Array:
        if real.dtype.kind != "f" or not np.isfinite(real).all():
            return real
        top = np.abs(real).max(initial=1)
        bottom = -top if real.min(initial=0) < 0 else 0
        return rng.uniform(bottom, top, real.shape).astype(real.dtype)

    x, y, predicted, weights = batch
    return x, map_arrays(labels, y), map_arrays(outputs, predicted), weights


def _differing(expected: Logs, found: Logs) -> set[str]:
    return {
        name
        for name, value in expected.items()
        if math.isfinite(value)
        and not math.isclose(value, found.get(name, value), rel_tol=1e-4, abs_tol=1e-5)
    }


def _arrays(parts: Any) -> list[Array]:
    return [part for part in keras.tree.flatten(parts) if part is not None]


def _sizes(batches: Sequence[Any]) -> list[int]:
    return [len(_arrays(batch)[0]) for batch in batches]


def _row_shapes(batch: Any) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in _arrays(batch)]
