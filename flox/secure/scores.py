"""A task's metrics and counts as named numbers, and the pooled scores from their sums."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from flox.core.arguments import is_finite_number
from flox.core.metrics.auc import on_fixed_bins
from flox.core.trainer import Evaluation
from flox.secure.named_numbers import NamedSum
from flox.secure.words import MAX_NUMBER

#: Each name begins with one of these: a mean times its weight, that weight, the rows behind it, a
#: mean that is not finite, a count, and the rows behind all the counts.
_TOTAL, _WEIGHT, _ROWS, _NOT_FINITE, _COUNT, _COUNTED_ROWS = "twrncs"


class SummedScores(NamedTuple):
    means: dict[str, float]
    counts: dict[str, float]
    #: For each mean, the sites that gave it and their rows. Those of the counts are under None.
    sources: dict[str | None, tuple[int, int]]


def as_named(scored: Evaluation, share: float) -> dict[str, float]:
    """The numbers to sum. Only `share` of the rows count, where `max_samples_count` caps them."""
    named: dict[str, float] = {}
    for name, value in scored.metrics.items():
        weight = (scored.denominators or {}).get(name, scored.samples_count) * share
        if is_finite_number(value) and max(abs(value), 1) * weight < MAX_NUMBER:
            named |= {_TOTAL + name: value * weight, _WEIGHT + name: weight}
            named[_ROWS + name] = scored.samples_count
        elif isinstance(value, int | float):
            named[_NOT_FINITE + name] = 1
    if (counts := scored.counts) and max(map(abs, counts.values())) < MAX_NUMBER:
        named |= {_COUNT + name: total * share for name, total in on_fixed_bins(counts).items()}
        named[_COUNTED_ROWS] = scored.samples_count
    return named


def from_named(sums: Mapping[str, NamedSum], *, finite_only: bool) -> SummedScores:
    found: dict[str, dict[str, NamedSum]] = defaultdict(dict)
    for name, each in sums.items():
        found[name[:1]][name[1:]] = each
    means = {
        name: float(each.total / weight.total)
        for name, each in found[_TOTAL].items()
        if (weight := found[_WEIGHT].get(name)) and weight.total > 0
    }
    rows: dict[str | None, NamedSum] = {}
    for name, each in sums.items():
        if name[:1] in (_ROWS, _COUNTED_ROWS):
            rows[name[1:] if name[:1] == _ROWS else None] = each
    if not finite_only:
        means |= dict.fromkeys(found[_NOT_FINITE], math.nan)
        rows = {name: each for name, each in rows.items() if name not in found[_NOT_FINITE]}
    counts = {name: _plain(each.total) for name, each in found[_COUNT].items()}
    return SummedScores(
        means, counts, {n: (each.sites, int(each.total)) for n, each in rows.items()}
    )


def _plain(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)
