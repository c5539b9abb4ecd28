"""Finding the metrics of the user's own whose results depend on how the rows are split."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from flox.core.weights import Array
from flox.trainers.keras.scoring.metrics import Logs, Metrics, is_mean, result_of
from flox.trainers.keras.scoring.pooling import read_state, result_from, take_state
from flox.trainers.keras.steps import Step, as_array

_MOST_BYTES = 256 << 20
# Few rows, because on many a ratio of sums comes close to a mean of ratios.
_TRIED_ROWS = 8


class Trial:
    """Keeps targets and outputs, to score some rows at once and then in two pieces."""

    def __init__(self, model: Any, metrics: Metrics, *, with_x: bool, most_rows: float) -> None:
        self._model, self._metrics = model, metrics
        self._with_x, self._most_rows = with_x, most_rows
        self._batches: list[Any] = []
        self._rows = self._bytes = 0
        #: Whether it holds all that the metrics have seen.
        self.is_whole = True

    def add(self, step: Step, rows: int) -> None:
        is_full = self._rows >= self._most_rows or (self._bytes > _MOST_BYTES and self._rows > 2)
        if step.outputs is None or is_full:
            self.is_whole = False
            return
        x, y, weights = (*step.data, None)[:3]
        batch = (x if self._with_x else None, y, _each(as_array, step.outputs), weights)
        if self._batches and _row_shapes(batch) != _row_shapes(self._batches[0]):
            self.is_whole = False
            return
        self.is_whole &= all(mask is None for mask in step.masks)
        self._batches.append(batch)
        self._rows += rows
        self._bytes += sum(array.nbytes for array in _arrays(batch))

    def on_all_rows(self) -> Logs:
        return self._results(self._joined())

    def faults(self) -> tuple[set[str], set[str]]:
        """The names that depend on the batches, and those whose state cannot be summed."""
        if self._rows < 2:
            return set(), set()
        joined = self._joined()
        # From the lowest targets to the highest, so that the two pieces are unlike.
        y = _arrays(joined[1])[0].reshape(self._rows, -1)
        order = np.argsort(y @ np.arange(1.0, y.shape[1] + 1), kind="stable")
        rows = order[np.linspace(0, self._rows - 1, min(self._rows, _TRIED_ROWS)).astype(int)]
        cut = max(len(rows) // 3, 1)
        whole, *pieces = (_each(lambda a: a[at], joined) for at in (rows, rows[:cut], rows[cut:]))  # noqa: B023
        try:
            expected = self._results(whole)
        except Exception:  # The step hands its metrics something other than y and the outputs.
            return set(), set()
        in_turn, summed = self._in_pieces(pieces)
        return _differing(expected, in_turn), _differing(expected, summed)

    def _in_pieces(self, pieces: list[Any]) -> tuple[Logs, Logs]:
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
                sizes = [len(_arrays(piece)[0]) for piece in pieces]
                in_turn[name] = summed[name] = np.average([first[0], second[0]], weights=sizes)
            else:
                summed |= result_from(name, metric, list(map(np.add, first, second)))
        return in_turn, summed

    def _results(self, batch: Any) -> Logs:
        """Of the metrics that it moves."""
        self._metrics.reset()
        before = [read_state(metric) for _, metric in self._metrics.named]
        self._update([batch])
        results: Logs = {}
        for (name, metric), state in zip(self._metrics.named, before, strict=True):
            if not state or not all(map(np.array_equal, state, read_state(metric))):
                results |= result_of(name, metric)
        return results

    def _update(self, batches: list[Any]) -> None:
        self._metrics.reset()
        for batch in batches:
            self._model.compute_metrics(*_each(ops.convert_to_tensor, batch))

    def _joined(self) -> Any:
        def join(*parts: Array | None) -> Array | None:
            return None if parts[0] is None else np.concatenate(parts)  # type: ignore[arg-type]

        return keras.tree.map_structure(join, *self._batches)


def _differing(expected: Logs, found: Logs) -> set[str]:
    return {
        name
        for name, value in expected.items()
        if math.isfinite(value)
        and not math.isclose(value, found.get(name, value), rel_tol=1e-4, abs_tol=1e-5)
    }


def _each(function: Callable[[Any], Any], parts: Any) -> Any:
    return keras.tree.map_structure(lambda part: None if part is None else function(part), parts)


def _arrays(parts: Any) -> list[Array]:
    return [part for part in keras.tree.flatten(parts) if part is not None]


def _row_shapes(batch: Any) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in _arrays(batch)]
