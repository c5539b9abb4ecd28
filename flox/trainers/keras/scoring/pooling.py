"""Pooling metrics that are not means, such as AUC or F1Score, from their summed variables.

An endpoint sends the variables as counts. The controller puts the sums into its own copy of the
metric, and asks that for the result.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from flox.core.metrics.auc import HISTOGRAM_PREFIX
from flox.core.trainer import OWN_COUNTS
from flox.core.weights import Array
from flox.trainers.keras.models import map_arrays
from flox.trainers.keras.scoring.metrics import Logs, result_of

_PREFIX = f"{OWN_COUNTS}keras/"
_HISTOGRAMS = f"{HISTOGRAM_PREFIX}keras/"
# After these come a metric's key and then its name, or a variable's place and an index in it.
_SENT, _STATE, _ARRIVED, _DIVERGED = "sent/", "state/", "arrived/", "diverged/"
_ROW = f"{_PREFIX}row/"

# A longer variable is taken for a histogram of scores, unless it is known to count classes.
_MOST_PLAIN_VALUES = 10
_BY_CLASS = (keras.metrics.IoU, keras.metrics.FBetaScore, keras.metrics.R2Score)
_MOST_ROW_VALUES = 1 << 26


def read_state(metric: Any) -> list[Array]:
    return [np.array(keras.ops.convert_to_numpy(v), np.float64) for v in metric.variables]


def take_state(metric: Any) -> list[Array]:
    """Reset the metric, and return what its variables had gained since the last reset."""
    state = read_state(metric)
    metric.reset_state()
    with np.errstate(invalid="ignore"):
        return [now - at_first for now, at_first in zip(state, read_state(metric), strict=True)]


def result_from(name: str, metric: Any, state: list[Array]) -> Logs:
    """The metric's result once its variables have gained `state`."""
    metric.reset_state()
    for variable, at_first, gain in zip(metric.variables, read_state(metric), state, strict=True):
        value = at_first + gain
        if "int" in variable.dtype:
            if isinstance(metric, keras.metrics.IoU):  # A ratio, whose pixels overflow an int32.
                value /= max(1, value.sum() / 2**29)
            value = value.round()
        variable.assign(value.astype(variable.dtype))
    result = result_of(name, metric) if is_defined(metric) else {}
    metric.reset_state()
    return result


def is_defined(metric: Any) -> bool:
    """Whether the metric has a value. The AUC of rows that lack a class has none, and gives 0."""
    if not isinstance(metric, keras.metrics.AUC) or not metric.variables:
        return True
    positives = metric.true_positives + metric.false_negatives
    negatives = metric.false_positives + metric.true_negatives
    return bool(keras.ops.any(positives)) and (
        bool(keras.ops.any(negatives)) or metric.get_config()["curve"] != "ROC"
    )


def state_counts(key: str, name: str, metric: Any) -> dict[str, float]:
    """One metric's variables as counts to send. It resets the metric."""
    state = take_state(metric)
    counts: dict[str, float] = {f"{_PREFIX}{_SENT}{key}/{name}": 1}
    if not all(np.isfinite(values).all() for values in state):
        return counts | {f"{_PREFIX}{_DIVERGED}{key}": 1}
    is_plain = isinstance(metric, _BY_CLASS) or all(v.size <= _MOST_PLAIN_VALUES for v in state)
    prefix = _PREFIX if is_plain else _HISTOGRAMS
    counts[f"{prefix}{_ARRIVED}{key}"] = 1
    for place, values in enumerate(state):
        for index in np.flatnonzero(values):
            counts[f"{prefix}{_STATE}{key}/{place}/{index}"] = float(values.flat[index])
    return counts


def row_counts(data: tuple[Any, ...]) -> dict[str, float]:
    """The dtypes and shapes of a row, without which the controller cannot build the metrics."""

    def described(array: Array) -> str:
        dtype = "str" if array.dtype.kind in "OSU" else array.dtype.name
        return " ".join([dtype, *map(str, array.shape[1:])])

    return {_ROW + json.dumps(map_arrays(described, data)): 1}


def has_states(counts: Mapping[str, float]) -> bool:
    return any(name.startswith(_ROW) for name in counts)


def zero_rows(counts: Mapping[str, float], rows: int) -> Any:
    """Zeros like the rows that `counts` came from."""

    def zeros(described: str) -> Array:
        dtype, *sizes = described.split()
        if math.prod(map(int, sizes)) > _MOST_ROW_VALUES:
            raise ValueError(f"a row of {described} is too large")
        return np.zeros((rows, *map(int, sizes)), dtype)

    row = next(name.removeprefix(_ROW) for name in counts if name.startswith(_ROW))
    return map_arrays(zeros, json.loads(row))


def pooled(metrics: Mapping[str, Any], counts: Mapping[str, float]) -> Logs:
    """The metrics' results from summed `counts`, but for any whose histogram a site withheld."""
    found: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name, total in counts.items():
        if name.startswith((_PREFIX, _HISTOGRAMS)):
            kind, _, rest = name.removeprefix(_PREFIX).removeprefix(_HISTOGRAMS).partition("/")
            found[f"{kind}/"][rest] += total
    results: Logs = {}
    for label, sent in found[_SENT].items():
        key, _, name = label.partition("/")
        if found[_DIVERGED][key]:
            results[name] = math.nan
        elif math.isclose(found[_ARRIVED][key], sent) and key in metrics and metrics[key].variables:
            state = [np.zeros(tuple(variable.shape)) for variable in metrics[key].variables]
            for entry, total in found[_STATE].items():
                owner, place, index = entry.split("/")
                if owner == key:
                    state[int(place)].flat[int(index)] = total
            results |= result_from(name, metrics[key], state)
    return results
