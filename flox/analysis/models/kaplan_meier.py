"""Kaplan-Meier curves from the events and the censored rows in bins of time.

The sites first agree on the bins of each curve, and then send their counts. Those leave only once,
so there are no two sets of them to subtract.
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
from flox.analysis.models.exposure import refusal
from flox.analysis.models.outcomes import EventValue, events_in, never_negative
from flox.analysis.models.time_bins import GroupTimes
from flox.analysis.rows import Rows
from flox.core.errors import ProtocolError, StudyError
from flox.core.weights import Array

#: Where bins are only counted, they reach to this quantile, since no maximum leaves a site.
_LAST_QUANTILE = 0.99
#: A curve ends before merging could have raised it by more. That is the worst case, and censoring
#: that is spread over a bin does about half as much.
MOST_SHIFT = 0.05


@dataclass(frozen=True)
class SurvivalCounts(Statistic):
    """For each group: its objection to the bins or, once they are agreed, its counts in them."""

    duration: str
    event: str
    event_value: EventValue
    by: Grouping
    #: Those that the user asked for, from 0 on.
    edges: Sequence[float]
    #: For each group, the numbers of the edges that its curve keeps.
    cuts: Sequence[Sequence[int]]
    is_agreed: bool = False

    @property
    def needs(self) -> Sequence[str]:
        return [self.duration, self.event, *([self.by["column"]] if "column" in self.by else [])]

    def compute(self, rows: Rows) -> dict[str, Array | int]:
        size = len(self.edges)
        if not 2 <= size <= MAX_BINS + 2 or not (np.diff(self.edges) > 0).all():
            raise ProtocolError(f"a curve needs 1 to {MAX_BINS + 1} bins with rising edges")
        if any(list(cuts) != sorted({0, *cuts} & set(range(size))) for cuts in self.cuts):
            raise ProtocolError("a curve's cuts must be rising numbers of its edges, from 0 on")
        groups = list(zip(self._groups(rows), self.cuts, strict=True))
        objections = np.zeros((len(groups), size, size), np.int8)
        for number, (times, cuts) in enumerate(groups):
            if objection := times.objection(cuts):
                objections[number][objection] = 1
        if not self.is_agreed:
            return {"objections": objections}
        if objections.any():
            raise rows.limits.too_few("the curve's bins would tell of")
        counts = np.zeros((len(groups), 3, size - 1), np.int64)
        for number, (times, cuts) in enumerate(groups):
            if len(cuts) > 1:
                counts[number, :, : len(cuts) - 1] = times.counts(cuts)
        return {"counts": counts, "left out": rows.left_out}

    def _groups(self, rows: Rows) -> list[GroupTimes]:
        times = never_negative(rows, self.duration, "durations")
        is_event = events_in(rows, self.event, self.event_value)
        groups, edges = Groups(rows, self.by), np.array(self.edges, float)
        members = (groups.codes == code for code in range(len(groups.sizes)))
        own = [GroupTimes(times[each], is_event[each], edges, rows.limits) for each in members]
        if any(group.is_too_small for group in own):
            within = f" in a category of {self.by['column']!r}" if "column" in self.by else ""
            raise refusal(
                rows.limits,
                f"even with one bin, the rows or the events in {self.event!r}{within} are",
                f"{'Merge its categories, or leave' if within else 'Leave'} out the endpoint",
            )
        return [own[code] for code in groups.asked]


class Curve(NamedTuple):
    """One group's pooled counts, by bin. It has no bins if none can be shown."""

    #: The numbers of the edges that it keeps, from 0 on.
    cuts: list[int]
    events: Array
    censored: Array
    #: The most by which merging can have raised its survival at any edge.
    shift: float
    #: The endpoints that had its bins merged or dropped. None are known under masks.
    objectors: list[str]


def pool_curves(ask: Ask, asked: SurvivalCounts) -> tuple[list[Curve], int]:
    """Each group's curve in the bins that all sites allow, and the rows that were left out."""
    cuts = [list(each) for each in asked.cuts]
    objectors: list[set[str]] = [set() for _ in cuts]
    while (sums := ask(replace(asked, cuts=cuts)))["objections"].any():
        for group, objections in enumerate(sums["objections"]):
            if objections.any():
                start = int(objections.any(axis=1).argmax())
                needed = int(np.flatnonzero(objections[start])[-1])
                cuts[group] = _fewer_cuts(cuts[group], start, needed)
                objectors[group].update(sums.sites_with("objections", (group, start, needed)))
    sums = ask(replace(asked, cuts=cuts, is_agreed=True))
    curves = map(_trusted_part, cuts, sums["counts"], map(sorted, objectors))
    return list(curves), int(sums["left out"])


def _fewer_cuts(cuts: list[int], start: int, needed: int) -> list[int]:
    """The cuts after an objection to the bin that begins at `start`."""
    if start in cuts[:-1]:
        if needed == start:  # As the last bin it may yet do, for that takes in all later rows.
            return cuts[: min(cuts.index(start) + 2, len(cuts) - 1)]
        if len(fewer := [cut for cut in cuts if not start < cut < needed]) < len(cuts):
            return fewer
    raise StudyError("a site's list of bins to merge is malformed")


def _trusted_part(cuts: list[int], counts: Array, objectors: list[str]) -> Curve:
    """The curve up to where merging could have raised it by more than `MOST_SHIFT`.

    It takes censored rows to leave at the end of a merged bin. At worst they left at its start.
    """
    events, censored, within = counts[:, : len(cuts) - 1]
    at_risk = _at_risk(events, censored)
    shifts = _survival(events, at_risk) - _survival(events, at_risk - within)
    bins = int(np.append(shifts > MOST_SHIFT, True).argmax())
    if bins:
        censored[bins - 1] = at_risk[bins - 1] - events[bins - 1]
    shift = float(shifts[:bins].max(initial=0))
    return Curve(cuts[: bins + 1], events[:bins], censored[:bins], shift, objectors)


def _at_risk(events: Array, censored: Array) -> Array:
    return np.asarray((events + censored)[::-1].cumsum()[::-1])


def _survival(events: Array, at_risk: Array) -> Array:
    return np.asarray((1 - events / np.maximum(at_risk, 1)).cumprod())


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


def product_limit(curve: Curve, alpha: float) -> dict[str, Array]:
    """The curve's columns, with intervals from Greenwood's variance on the log-log scale."""
    events, at_risk = curve.events, _at_risk(curve.events, curve.censored)
    survival = _survival(events, at_risk)
    variance = (events / np.maximum(at_risk, 1) / np.maximum(at_risk - events, 1)).cumsum()
    with np.errstate(all="ignore"):  # At 0 and at 1, the interval is that one value.
        spread = np.nan_to_num(np.sqrt(variance) / -np.log(survival))
    power = np.exp(-NormalDist().inv_cdf(alpha / 2) * spread)
    counts = {"at_risk": at_risk, "events": events, "censored": curve.censored}
    bounds = {"lower": survival**power, "upper": survival ** (1 / power)}
    return {**counts, "survival": survival, **bounds}
