"""Metrics of several endpoints, averaged as if their rows were pooled."""

from __future__ import annotations

import math
from collections import defaultdict
from fractions import Fraction

from flox.core.arguments import is_finite_number
from flox.core.trainer import Evaluation, Update


class MetricMeans:
    """Each metric's mean over endpoints, weighted by its denominator or else by the rows."""

    def __init__(self, *, finite_only: bool = False) -> None:
        self._finite_only = finite_only
        self._weighted: dict[str, list[tuple[Fraction, float]]] = defaultdict(list)

    def add(self, scored: Update | Evaluation, share: Fraction = Fraction(1)) -> None:
        """Only `share` of the endpoint's rows count."""
        denominators = scored.denominators or {}
        for name, value in (scored.metrics or {}).items():
            counts = is_finite_number(value) or (type(value) is float and not self._finite_only)
            if counts and (weight := denominators.get(name, scored.samples_count)):
                self._weighted[name].append((Fraction(weight) * share, value))

    def result(self) -> dict[str, float]:
        return {name: _mean(weighted) for name, weighted in self._weighted.items()}


def _mean(weighted: list[tuple[Fraction, float]]) -> float:
    if not_finite := [value for _, value in weighted if not math.isfinite(value)]:
        return sum(not_finite)
    # Exact, so that equal values give that value, and huge ones cannot overflow.
    total = sum(Fraction(value) * weight for weight, value in weighted)
    return float(total / sum(weight for weight, _ in weighted))
