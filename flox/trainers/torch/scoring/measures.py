"""The user's `metrics_fn` and `counts_fn`, pooled over batches, or refused if they cannot be."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from flox.core.disclosure import confidential
from flox.core.errors import SettingsError
from flox.trainers.torch.batch import IGNORED, mapped
from flox.trainers.torch.scoring.denominators import ROWS, SUM, Reading, Trials, counts_of
from flox.trainers.torch.scoring.pairing import Pairing
from flox.trainers.torch.scoring.sample import Sample, length_of
from flox.trainers.torch.scoring.scorer import Score

_ALL_ROWS = 1 << 30


class Measure:
    """One function's numbers, summed under each denominator that they may turn out to have."""

    def __init__(self, name: str, function: Callable[..., Any] | None) -> None:
        self._name = name
        self._function = function
        self._pairing = Pairing(name)
        self._sample = Sample()
        self._ignored = IGNORED
        self._sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, score: Score, rows: int) -> None:
        if self._function is None or score.outputs is None:
            return
        self._ignored = score.ignored
        outputs = mapped(score.outputs, lambda p: p.detach() if torch.is_tensor(p) else p)
        self._sample.add((outputs, _flattened_like(outputs, score.targets)))
        values, counts = self._read(outputs, score.targets, rows)
        for name, value in values.items():
            self._counts[name].update(counts[name])
            self._sums[name][SUM] += value
            for basis, count in counts[name].items():
                self._sums[name][basis] += value * count if count else 0

    def means(self) -> dict[str, tuple[float, float]]:
        """Each metric's mean, and what that is a mean over."""
        trials = self._trials()
        means: dict[str, tuple[float, float]] = {}
        for name, counts in self._counts.items():
            if (basis := trials.basis(name, counts, ROWS)) is None:
                raise SettingsError(
                    f"metrics_fn's {name!r} is not a mean over rows or labelled positions, so it "
                    "would depend on the batch size and on the endpoints. Return totals from "
                    "counts_fn and compute it in the trainer's summarize, or use the controller's "
                    "evaluate_fn. F1 is built in, and so is AUC, with auc: true in the config"
                )
            if counts[basis]:
                means[name] = self._sums[name][basis] / counts[basis], counts[basis]
        return means

    def totals(self) -> dict[str, float]:
        trials = self._trials()
        for name in self._sums:
            if trials.basis(name, {SUM: 1}, SUM) is None:
                raise SettingsError(
                    f"counts_fn's {name!r} is not a total over rows, so its sum would depend on "
                    "the batch size. Return a sum, or give a mean to metrics_fn"
                )
        return {name: sums[SUM] for name, sums in self._sums.items()}

    def _trials(self) -> Trials:
        return Trials(self._read, self._sample.rows()[0], _ALL_ROWS)

    def _read(self, outputs: Any, targets: Any, rows: int = 0) -> Reading:
        assert self._function is not None
        with torch.no_grad():
            values, watch = self._pairing.call(self._function, outputs, targets)
        try:
            numbers = {str(key): float(value) for key, value in values.items()}
        except (AttributeError, RuntimeError, TypeError, ValueError):
            given = confidential(f", not {values!r:.80}")
            raise SettingsError(f"{self._name} must return a dict of numbers{given}") from None
        rows = length_of((outputs, targets)) or rows
        counts = counts_of(targets, rows, self._ignored)
        return Reading(numbers, {str(k): counts | watch.divisors.of(v) for k, v in values.items()})


def _flattened_like(outputs: Any, targets: Any) -> Any:
    """A model may give one row for each token, and the sample needs as many of the targets."""
    are_tensors = torch.is_tensor(outputs) and torch.is_tensor(targets) and targets.ndim > 1
    is_flat = are_tensors and outputs.shape[:1] == (targets.numel(),) != targets.shape[:1]
    return targets.reshape(-1) if is_flat else targets
