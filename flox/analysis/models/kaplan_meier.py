"""Kaplan-Meier curves from the events and the censored rows in bins of time.

A site sends its counts only for bins in which each is zero or large enough. Otherwise it says
which edges must go first, and the controller asks all sites again without them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from flox.analysis.base import Ask, Statistic
from flox.analysis.descriptive.groups import MAX_BINS, Grouping, Groups
from flox.analysis.descriptive.quantiles import pool_quantiles
from flox.analysis.limits import Limits
from flox.analysis.models.exposure import refusal
from flox.analysis.models.outcomes import EventValue, events_in, never_negative
from flox.analysis.rows import Rows
from flox.core.errors import ProtocolError, StudyError
from flox.core.weights import Array

#: Where bins are only counted, they reach to this quantile, since no maximum leaves a site.
_LAST_QUANTILE = 0.99


@dataclass(frozen=True)
class SurvivalCounts(Statistic):
    """The censored rows and the events in each group and bin, or else which bins to merge."""

    duration: str
    event: str
    event_value: EventValue
    by: Grouping
    #: The right edge of each bin. A row that outlasts the last is censored there.
    ends: Sequence[float]

    @property
    def needs(self) -> Sequence[str]:
        return [self.duration, self.event, *([self.by["column"]] if "column" in self.by else [])]

    def compute(self, rows: Rows) -> dict[str, Array | int]:
        ends, bins = np.array(self.ends, float), len(self.ends)
        if not 1 <= bins <= MAX_BINS + 1 or not (np.diff(ends) > 0).all():
            raise ProtocolError(f"a curve needs 1 to {MAX_BINS + 1} rising edges")
        places = np.searchsorted(ends, never_negative(rows, self.duration, "durations"))
        is_event = events_in(rows, self.event, self.event_value) & (places < bins)
        groups = Groups(rows, self.by)
        cells = (groups.codes.astype(int) * 2 + is_event) * bins + np.minimum(places, bins - 1)
        counts = np.bincount(cells, minlength=len(groups.sizes) * 2 * bins).reshape(-1, 2, bins)
        if rows.limits.is_small(counts.sum(axis=2)).any():
            within = f" in a category of {self.by['column']!r}" if "column" in self.by else ""
            raise refusal(
                rows.limits,
                f"even with one bin, the events in {self.event!r} or the censored rows{within} are",
                f"{'Merge its categories, or leave' if within else 'Leave'} out the endpoint",
            )
        merge = _first_merge(counts, rows.limits)
        shown = counts[groups.asked] * (not merge.any())
        return {"counts": shown, "merge": merge, "left out": rows.left_out}


def _first_merge(counts: Array, limits: Limits) -> Array:
    """A matrix with a 1 at the first and the last of the earliest bins that must become one.

    A bin may end only where all that comes later could be one bin too, so merging always ends.
    """
    bins = counts.shape[2]
    merge, running = np.zeros((bins, bins), np.int8), counts.cumsum(axis=2)
    leaves_few = np.asarray(limits.is_small(running[..., -1:] - running).any(axis=(0, 1)))
    if (is_refused := limits.is_small(counts).any(axis=(0, 1)) | leaves_few).any():
        first = int(is_refused.argmax())
        has_few = limits.is_small(counts[..., first:].cumsum(axis=2)).any(axis=(0, 1))
        merge[first, first + (has_few | leaves_few[first:]).argmin()] = 1
    return merge


class BinnedTimes(NamedTuple):
    ends: list[float]
    #: By group and bin.
    censored: Array
    events: Array
    left_out: int


def pool_times(ask: Ask, asked: SurvivalCounts) -> BinnedTimes:
    """The counts in the bins that were asked for, merged as far as some site needs."""
    ends = list(asked.ends)
    while (sums := ask(replace(asked, ends=ends)))["merge"].any():
        first = int(sums["merge"].any(axis=1).argmax())
        last = int(np.flatnonzero(sums["merge"][first])[-1])
        if not first < last < len(ends):
            raise StudyError("a site's list of bins to merge is malformed")
        ends = ends[:first] + ends[last:]
    return BinnedTimes(ends, sums["counts"][:, 0], sums["counts"][:, 1], int(sums["left out"]))


def equal_bins(ask: Ask, duration: str, bins: int) -> list[float]:
    """The right edges of so many bins of one round width, which hold nearly all durations."""
    (last,) = pool_quantiles(ask, [duration], [_LAST_QUANTILE], Grouping())[duration][0]
    if not last > 0:
        raise StudyError(
            f"the column {duration!r} has too few durations above zero to choose bins. "
            "Give their edges"
        )
    digits = 1 - math.floor(math.log10(last / bins))
    width = math.ceil(last / bins * 10.0**digits) / 10.0**digits
    return [round(width * number, digits) for number in range(1, bins + 1)]


def product_limit(times: BinnedTimes, alpha: float) -> dict[str, Array]:
    """The curves, with intervals from Greenwood's variance on the log-log scale."""
    events = times.events
    at_risk = (events + times.censored)[:, ::-1].cumsum(axis=1)[:, ::-1]
    hazard = events / np.maximum(at_risk, 1)
    survival = (1 - hazard).cumprod(axis=1)
    variance = (hazard / np.maximum(at_risk - events, 1)).cumsum(axis=1)
    with np.errstate(all="ignore"):  # At 0 and at 1, the interval is that one value.
        spread = np.nan_to_num(np.sqrt(variance) / -np.log(survival))
    power = np.exp(-NormalDist().inv_cdf(alpha / 2) * spread)
    counts = {"at_risk": at_risk, "events": events, "censored": times.censored}
    bounds = {"lower": survival**power, "upper": survival ** (1 / power)}
    return {**counts, "survival": survival, **bounds}
