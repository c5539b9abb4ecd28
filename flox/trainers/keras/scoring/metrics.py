"""A model's Keras metrics: those that are means, those with other state, and their names."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

from flox.trainers.keras.models import find_all, is_from_keras, unsupported_keras

Logs: TypeAlias = dict[str, float]


class ModelMetrics:
    """All of a model's metrics. Keras makes the compiled ones only when a step first runs."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # A model that overrides `metrics` may leave some out.
        self._attributes = find_all(model, keras.Metric)

    def reset(self) -> None:
        for metric in self._all().values():
            metric.reset_state()

    def take_counts(self) -> dict[int, Any]:
        """What each mean has divided by, under its id. The means then start anew."""
        means = [metric for metric in self._all().values() if is_mean(metric)]
        counts = {id(metric): ops.copy(ops.convert_to_tensor(metric.count)) for metric in means}
        for metric in means:
            metric.reset_state()
        return counts

    def with_state(self) -> dict[str, Any]:
        """The metrics that are not means, under keys that are the same in every build."""
        return {key: metric for key, metric in self._all().items() if not is_mean(metric)}

    @property
    def has_custom_state(self) -> bool:
        """Whether any metric that is not a mean is of a custom class."""
        return not all(map(is_from_keras, self.with_state().values()))

    @cached_property
    def named(self) -> list[tuple[str, Any]]:
        """Each metric with its name in a step's logs. Ask only once a step has run."""
        names: dict[int, str] = {}
        for group in filter(_is_group, self._outermost()):
            if members := group.metrics:
                if len(results := group.result()) != len(members):
                    raise unsupported_keras("list the compiled metrics")
                names |= dict(zip(map(id, members), results, strict=True))
        return [(names.get(id(metric), metric.name), metric) for metric in self._all().values()]

    def renamed(self, values: dict[str, float]) -> dict[str, float]:
        """`values` under a first build's names: Keras's `auc` is `auc_3` in a later build."""
        if not (names := self._first_build_names):
            return values
        pattern = "|".join(sorted(names, key=len, reverse=True))
        numbered = re.compile(rf"(?<![^_])({pattern})(?![^_])")
        return {numbered.sub(lambda m: names[m[0]], name): v for name, v in values.items()}

    @cached_property
    def _first_build_names(self) -> dict[str, str]:
        numbers = defaultdict(set)
        for part in (*self._all().values(), *find_all(self._model, keras.Layer)):
            match = re.fullmatch(r"(\w+?)(?:_(\d+))?", part.name)
            if match and match[1].replace("_", "") == type(part).__name__.replace("_", "").lower():
                numbers[match[1]].add(int(match[2] or 0))
        return {
            _numbered(base, number): _numbered(base, place)
            for base, found in numbers.items()
            for place, number in enumerate(sorted(found))
            if place != number
        }

    def _outermost(self) -> list[Any]:
        return list({id(m): m for m in (*self._attributes, *self._model.metrics)}.values())

    def _all(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for place, metric in enumerate(self._outermost()):
            if _is_group(metric):
                found |= {f"{place}.{at}": member for at, member in enumerate(metric.metrics)}
            else:
                found[str(place)] = metric
        return found


def is_mean(metric: Any) -> bool:
    return type(metric).result is keras.metrics.Mean.result


def is_custom(metric: Any) -> bool:
    """Whether the user's code decides what goes into the metric."""
    wrappers = (keras.metrics.Mean, keras.metrics.MeanMetricWrapper)
    return not is_from_keras(metric) or type(metric) in wrappers


def result_of(name: str, metric: Any) -> Logs:
    return as_logs({name: metric.result()})


def as_logs(returned: dict[str, Any]) -> Logs:
    """Flat logs of floats. A metric with a value for each class, such as F1Score, is their mean."""
    logs: Logs = {}
    for name, value in returned.items():
        if isinstance(value, dict):
            logs |= as_logs(value)
        else:
            array = np.asarray(ops.convert_to_numpy(value), np.float64)
            logs[name] = float(array.mean())
    return logs


def _is_group(metric: Any) -> bool:
    """Whether `metric` is Keras's container of all compiled metrics."""
    if metric.name != "compile_metrics":
        return False
    if not hasattr(metric, "metrics"):
        raise unsupported_keras("list the compiled metrics")
    return True


def _numbered(base: str, number: int) -> str:
    return f"{base}_{number}" if number else base
