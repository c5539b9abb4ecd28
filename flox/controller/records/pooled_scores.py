"""The scores of several endpoints, as if their rows were pooled."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from flox.client.operations.results import MAX_RESULT_ENTRIES
from flox.core.arguments import is_finite_number
from flox.core.errors import WeightsError
from flox.core.messages import plain_json
from flox.core.trainer import Evaluation, Trainer, Update, summary_of


class PooledScores:
    """A sum of scores. Means are weighted by their denominators or rows, and counts are added."""

    def __init__(self, trainer: Trainer, *, finite_only: bool = False) -> None:
        self._trainer = trainer
        self._finite_only = finite_only
        self._weighted: dict[str, list[tuple[Fraction, float]]] = defaultdict(list)
        self._counts: dict[str, float] = defaultdict(int)

    def summary(self, scored: Update | Evaluation) -> dict[str, Any]:
        """The metrics from one endpoint's counts. Raises `WeightsError` if they are unusable."""
        try:
            summary = self._summary(scored.counts, scored.metrics or {})
        except Exception as error:  # This endpoint's counts may be unlike the others'.
            raise WeightsError(f"its counts made summarize raise {error!r:.200}") from None
        if len(summary) > MAX_RESULT_ENTRIES:
            raise WeightsError(
                f"its counts give {len(summary):,} metrics; the limit is {MAX_RESULT_ENTRIES:,}"
            )
        return summary

    def add(self, scored: Update | Evaluation, share: Fraction = Fraction(1)) -> None:
        """Add an endpoint's scores, of whose rows only `share` count."""
        denominators = scored.denominators or {}
        for name, value in (scored.metrics or {}).items():
            is_taken = is_finite_number(value) or (type(value) is float and not self._finite_only)
            if is_taken and (weight := denominators.get(name, scored.samples_count)):
                self._weighted[name].append((Fraction(weight) * share, value))
        for name, total in (scored.counts or {}).items():
            self._counts[name] += total if share == 1 else total * float(share)

    def result(self) -> dict[str, Any]:
        means = {name: _mean(weighted) for name, weighted in self._weighted.items()}
        return means | self._summary(self._counts, means)

    def _summary(
        self, counts: Mapping[str, float] | None, metrics: Collection[str]
    ) -> dict[str, Any]:
        return dict(plain_json(summary_of(self._trainer, counts, metrics))) if counts else {}


def _mean(weighted: list[tuple[Fraction, float]]) -> float:
    if not_finite := [value for _, value in weighted if not math.isfinite(value)]:
        return sum(not_finite)
    # Exact, so that equal values give that value, and huge ones cannot overflow.
    total = sum(Fraction(value) * weight for weight, value in weighted)
    return float(total / sum(weight for weight, _ in weighted))
