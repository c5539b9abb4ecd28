"""What a client's `fit` and `evaluate` return, as flox's `Update` and `Evaluation`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from flox.core.disclosure import confidential
from flox.core.errors import FloxError, WeightsError
from flox.core.messages import plain_json
from flox.core.trainer import Evaluation, Update
from flox.core.weights import Weights
from flox.trainers.flower.parameters import fitted_to

_COUNT = re.compile(r"(true|false)_(positives|negatives)(/.+)?")


def as_update(result: object, model: Weights) -> Update:
    parameters, rows, reported = _parts(result, "fit", "parameters")
    weights = fitted_to(model, parameters, "fit")
    metrics = _metrics(reported, "train")
    steps = metrics.pop("steps") if type(metrics.get("steps")) is int else None
    if isinstance(loss := metrics.get("loss"), int | float):
        # One number stands in for the loss of every step and row, so this utility is a lower bound.
        metrics.setdefault("moving_loss", loss)
        metrics.setdefault("statistical_utility", rows * abs(loss))
    return Update(weights, rows, metrics, steps=steps)


def as_evaluation(result: object) -> Evaluation:
    loss, rows, reported = _parts(result, "evaluate", "loss")
    if rows == 0:
        raise FloxError("the client scored no examples. Does it have an evaluate method?")
    if not isinstance(loss := plain_json(loss), int | float):
        found = type(loss).__name__ + confidential(f" ({loss!r:.80})")
        raise FloxError(f"the client's evaluate must return a number as the loss, not {found}")
    scores = {**_metrics(reported, "eval"), "loss": loss}
    numbers = {name: v for name, v in scores.items() if isinstance(v, int | float)}
    counts = {name: numbers.pop(name) for name in list(numbers) if _COUNT.fullmatch(name)}
    return Evaluation(rows, numbers, counts=counts or None)


def _parts(result: object, method: str, first: str) -> tuple[Any, int, Mapping[str, Any]]:
    match result:
        case [head, Real() as rows, Mapping() as metrics] if rows % 1 == 0:
            return head, int(float(rows)), metrics
    parts = result if isinstance(result, tuple | list) else [result]
    raise WeightsError(
        f"the client's {method} must return ({first}, num_examples, metrics) with a whole number "
        f"and a dict, not ({', '.join(type(part).__name__ for part in parts[:5])})"
    )


def _metrics(reported: Mapping[str, Any], phase: str) -> dict[str, Any]:
    """Without bytes, which no table can hold, and without the prefix that the columns add."""
    metrics = {}
    for name, value in reported.items():
        short = re.sub(f"^{phase}[_-](?=.)", "", str(name))
        if not isinstance(value, bytes):
            metrics[name if short in reported else short] = plain_json(value)
    return metrics
