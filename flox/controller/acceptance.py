"""The checks that a result passes before it may touch the model or its scores."""

from __future__ import annotations

import math
from typing import Any

from flox.backends.base import Outcome
from flox.core.arguments import is_finite_number
from flox.core.errors import WeightsError
from flox.core.trainer import Evaluation, Update
from flox.core.weights import Weights, check_finite, check_structure, size_in_bytes, split_extras
from flox.strategies.overflow import BoundedUpdate

#: No endpoint has more rows, or takes more steps.
MAX_SAMPLES_COUNT = 10**12
#: Each metric and result key becomes a column of tasks.csv.
MAX_RESULT_ENTRIES = 1_000


def accepted_update(outcome: Outcome, model: Weights, sent_extras: Weights) -> Update:
    """The update in a task's `ok` outcome. Raises `WeightsError` with the reason to reject it."""
    result = outcome.reply.result
    count, metrics = _samples_count(result), _metrics(result)
    weights, extras = split_extras(
        _weights(outcome, size_in_bytes(model) + size_in_bytes(sent_extras))
    )
    check_structure(weights, model)
    bound = check_finite(weights)
    try:
        if extras and sent_extras:
            check_structure(extras, sent_extras, model_name="strategy")
        bound = max(bound, check_finite(extras))
    except WeightsError as error:
        raise WeightsError(f"extras: {error}") from None
    steps, denominators = steps_in(result), _denominators(result)
    counts = _counts(result.get("update_counts"))
    return BoundedUpdate(
        weights,
        count,
        metrics,
        steps=steps,
        extras=extras,
        counts=counts,
        denominators=denominators,
        bound=bound,
    )


def accepted_evaluation(outcome: Outcome) -> Evaluation:
    result = outcome.reply.result
    counts = _counts(result.get("counts"))
    return Evaluation(
        _samples_count(result), _metrics(result), counts=counts, denominators=_denominators(result)
    )


def accepted_weights(outcome: Outcome, model: Weights) -> Weights:
    """Weights that were fetched. They may be none at all, and must fit `model` if there is one."""
    weights = _weights(outcome, size_in_bytes(model) if model else math.inf)
    if weights and model:
        check_structure(weights, model)
    check_finite(weights)
    return {name: weights[name] for name in model} if weights and model else weights


def steps_in(result: dict[str, Any]) -> int | None:
    return _count(result.get("steps"))


def _samples_count(result: dict[str, Any]) -> int:
    given = result.get("samples_count")
    if (count := _count(given)) is None:
        raise WeightsError(
            f"samples_count is {given!r:.40}; it must be a positive whole number up to 10^12"
        )
    return count


def _count(value: object) -> int | None:
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 < value <= MAX_SAMPLES_COUNT else None


def _metrics(result: dict[str, Any]) -> dict[str, Any]:
    metrics = result.get("metrics") or {}
    if not isinstance(metrics, dict):
        raise WeightsError(f"metrics must be a dict, not {type(metrics).__name__}")
    if (entries := len(metrics) + len(result)) > MAX_RESULT_ENTRIES:
        raise WeightsError(
            f"the result has {entries:,} metrics and keys; the limit is {MAX_RESULT_ENTRIES:,}"
        )
    return metrics


def _counts(given: object) -> dict[str, float]:
    counts = given or {}
    if not isinstance(counts, dict) or not all(map(is_finite_number, counts.values())):
        raise WeightsError("counts must be a dict of finite numbers")
    return counts


def _denominators(result: dict[str, Any]) -> dict[str, float]:
    given = result.get("denominators") or {}
    if not isinstance(given, dict) or not all(
        is_finite_number(n) and n >= 0 for n in given.values()
    ):
        raise WeightsError("denominators must be a dict of finite numbers, none of them negative")
    return given


def _weights(outcome: Outcome, sent_bytes: float) -> Weights:
    if outcome.update is None:
        raise WeightsError("the result came without weights")
    weights = outcome.update.open()  # This reads only the header.
    if (size := size_in_bytes(weights)) > (most := 2 * sent_bytes + 2**20):
        raise WeightsError(f"the update has {size:,} bytes, and this model allows {most:,}")
    return weights
