"""Scoring the global model on the controller."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from flox.core.config import Config
from flox.core.errors import ArrayError, DataError, SettingsError
from flox.core.messages import plain_json
from flox.core.trainer import Trainer, evaluate_with, summary_of
from flox.core.weights import Weights, copy_of
from flox.datasets.mapped import WatchedFiles
from flox.runs.cells import Row, column_name

EvaluateFn: TypeAlias = Callable[[Weights, int], Mapping[str, Any] | None]


class SourcedData(NamedTuple):
    """`test_data` that was read from files, which an error about it should name."""

    data: Any
    sources: Mapping[str, str]


@dataclass(frozen=True)
class Evaluator:
    """The controller's own scorers. It is false if there are none."""

    trainer: Trainer
    test_data: Any = None
    evaluate_fn: EvaluateFn | None = None
    sources: Mapping[str, str] = field(default_factory=dict)
    _files: WatchedFiles = field(default_factory=WatchedFiles, init=False)

    def __post_init__(self) -> None:
        self._files.add_mapped(self.test_data)

    def __bool__(self) -> bool:
        return self.test_data is not None or self.evaluate_fn is not None

    def scores(self, weights: Weights, config: Config) -> Row:
        """The `test_*` columns. Each scorer gets a copy of the weights, which it may change."""
        metrics: dict[str, Any] = {}
        if self.test_data is not None:
            metrics |= self._on_test_data(copy_of(weights), config)
        if self.evaluate_fn is not None:
            own = self.evaluate_fn(copy_of(weights), config["round"]) or {}
            if not isinstance(own, Mapping):
                raise SettingsError(f"evaluate_fn must return a dict of metrics, not {own!r:.80}")
            metrics |= own
        return {
            column_name("test_", str(name).removeprefix("test_")): plain_json(value)
            for name, value in metrics.items()
        }

    def _on_test_data(self, weights: Weights, config: Config) -> dict[str, Any]:
        # Whatever evaluating caches on the trainer must not be sent to the endpoints.
        trainer = copy.copy(self.trainer)
        try:
            with self._files.unchanged():
                evaluation = evaluate_with(trainer, weights, self.test_data, config)
        except ArrayError as error:
            source = self.sources.get(error.part, error.part)
            raise DataError(error.describe(f"test_data: {source}")) from None
        metrics = evaluation.metrics or {}
        return {**metrics, **summary_of(trainer, evaluation.counts, metrics)}
