"""Scoring a model on the endpoint's test data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from flox.client.operations import results
from flox.client.operations.base import Operation, Output, TaskInputs
from flox.core.errors import WeightsError
from flox.core.trainer import Evaluation
from flox.core.weights import Weights


@dataclass(frozen=True)
class Evaluate(Operation[Evaluation]):
    """Runs `Client.run_evaluation`. The reply is scores and counts, and no arrays."""

    kind = "evaluate"
    release = "scores"
    takes_model = True
    metrics_prefix = "eval_"

    def prepare(self, inputs: TaskInputs) -> None:
        inputs.task.config["split"] = "test"

    def perform(self, inputs: TaskInputs) -> Output:
        result = inputs.client.run_evaluation(inputs.task.config, inputs.trainer)
        if not isinstance(result, dict):
            raise WeightsError(f"run_evaluation must return a dict, not {type(result).__name__}")
        return Output(result)

    def accept(self, result: dict[str, Any], arrays: Weights, model: Weights) -> Evaluation:
        return Evaluation(
            results.samples_count(result),
            results.metrics(result),
            counts=results.counts(result.get("counts")),
            denominators=results.denominators(result),
        )
