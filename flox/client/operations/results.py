"""The values that several operations put in a result, and their checks on the controller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flox.core.arguments import is_finite_number
from flox.core.disclosure import confidential
from flox.core.errors import FloxError, WeightsError
from flox.core.trainer import MAX_SAMPLES_COUNT
from flox.datasets.rows import row_count

#: Each metric and result key becomes a column of tasks.csv.
MAX_RESULT_ENTRIES = 1_000
#: The keys of `summary_of_data`. Each of them gives the number of rows.
ROW_COUNTS = ("samples_count", "data")


def steps(result: dict[str, Any]) -> int | None:
    return _count(result.get("steps"))


def samples_count(result: dict[str, Any]) -> int:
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


def metrics(result: dict[str, Any]) -> dict[str, Any]:
    metrics = result.get("metrics") or {}
    if not isinstance(metrics, dict):
        raise WeightsError(f"metrics must be a dict, not {type(metrics).__name__}")
    if (entries := len(metrics) + len(result)) > MAX_RESULT_ENTRIES:
        raise WeightsError(
            f"the result has {entries:,} metrics and keys; the limit is {MAX_RESULT_ENTRIES:,}"
        )
    return metrics


def counts(given: object) -> dict[str, float]:
    counts = given or {}
    if not isinstance(counts, dict) or not all(map(is_finite_number, counts.values())):
        raise WeightsError("counts must be a dict of finite numbers")
    return counts


def denominators(result: dict[str, Any]) -> dict[str, float]:
    given = result.get("denominators") or {}
    if not isinstance(given, dict) or not all(
        is_finite_number(n) and n >= 0 for n in given.values()
    ):
        raise WeightsError("denominators must be a dict of finite numbers, none of them negative")
    return given


def summary_of_data(data: Any) -> dict[str, Any]:
    """The dtypes, shapes and rows of loaded data, and none of its values."""
    if data is None:
        return {"data": "none needed", "samples_count": None}
    try:
        return {"data": _shapes(data), "samples_count": row_count(data)}
    except (FloxError, TypeError):  # A stream has no length, and may still train.
        return {"data": _shapes(data), "samples_count": None}


def _shapes(data: Any) -> str:
    if hasattr(data, "shape") and hasattr(data, "dtype"):
        return f"{getattr(data.dtype, 'name', data.dtype)}{list(data.shape)}"
    if isinstance(data, Mapping) and len(data) <= 8:
        parts = (confidential(f"{key}: ") + _shapes(part) for key, part in data.items())
        return "{" + ", ".join(parts) + "}"
    if isinstance(data, tuple) and len(data) <= 8:
        return ", ".join(map(_shapes, data))
    return type(data).__name__
