"""Finding out whether a custom loss, metric or step takes a target as `(n,)` or as `(n, 1)`.

Code that is given the other shape raises no error: it compares every row with every other.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import islice, product
from typing import Any

from flox.core.errors import ArrayError, SettingsError
from flox.trainers.keras.compile_info import CompileInfo
from flox.trainers.keras.data.batcher import NumpyBatch
from flox.trainers.keras.data.targets import Target
from flox.trainers.keras.models import ON_TENSORFLOW

_MOST_TRIED = 8


class TargetShapes:
    """Chooses the targets' shape for one of the model's steps, by tracing it with each."""

    def __init__(self, model: Any, compiled: CompileInfo, method: str) -> None:
        self._model = model
        self._method = method
        self._has_custom_code = compiled.has_custom_code
        self._has_accuracy = compiled.has_plain_accuracy or compiled.has_weighted_accuracy
        self._has_custom_step = method in compiled.overridden
        self._chosen: dict[Hashable, tuple[int, ...]] = {}

    def fitted(self, batch: NumpyBatch) -> NumpyBatch:
        """`batch`, with its targets in the shape that the step's code was written for."""
        if not self._has_custom_code:
            # For an output shaped (n,), Keras weighs rows rightly only by a column of targets,
            # but cannot tell from one which accuracy is meant.
            if batch.weights is not None and not self._has_accuracy:
                return batch
            return batch._replace(y=batch.targets.mapped(lambda t, y: t.variants(y)[0], batch.y))
        pairs = list(batch.targets.paired(batch.y))
        key = tuple((y.ndim, y.shape[-1] == 1 and y.ndim > 1) for _, y in pairs)
        if key not in self._chosen:
            choices = product(*(range(len(target.variants(y))) for target, y in pairs))
            self._chosen[key] = self._choose(batch, list(islice(choices, _MOST_TRIED)))
        return _reshaped(batch, self._chosen[key])

    def _choose(self, batch: NumpyBatch, choices: list[tuple[int, ...]]) -> tuple[int, ...]:
        if len(choices) == 1 or not ON_TENSORFLOW:
            return choices[0]
        from flox.trainers.keras.graphs import TargetBroadcasts

        culprits = []
        for choice in choices:
            data = _reshaped(batch, choice).data
            try:
                broadcasts = TargetBroadcasts(getattr(self._model, self._method), data)
            except Exception:  # The code does not take this shape, or runs only eagerly.
                continue
            if not (across_rows := broadcasts.across_rows()):
                self._check_outputs(batch, broadcasts)
                return choice
            culprits.append(across_rows[0])
        if culprits:
            raise SettingsError(
                f"the model's {self._method} compares each row's target with the outputs of all "
                f"rows, whether the targets are shaped (n,) or (n, 1): see the operation "
                f"{' and '.join(dict.fromkeys(culprits))}. In its loss and its metrics, give "
                "y_true the shape of y_pred"
            )
        return choices[0]

    def _check_outputs(self, batch: NumpyBatch, broadcasts: Any) -> None:
        if self._has_custom_step and len(batch.targets.each) == 1:
            shape = batch.targets.each[0].shape
            if broadcasts.across_outputs(shape):
                cause = f"it has one target for a row, but the model's output is {shape[1:]}"
                raise ArrayError("y", cause)


def _reshaped(batch: NumpyBatch, choice: tuple[int, ...]) -> NumpyBatch:
    targets: list[Target] = [target for target, _ in batch.targets.paired(batch.y)]
    chosen = dict(zip(targets, choice, strict=True))
    return batch._replace(y=batch.targets.mapped(lambda t, y: t.variants(y)[chosen[t]], batch.y))
