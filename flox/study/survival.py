"""A study's Kaplan-Meier curves, as a table that can draw itself."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import pandas as pd

from flox.analysis.base import Ask
from flox.analysis.descriptive.groups import Grouping
from flox.analysis.descriptive.levels import find_levels
from flox.analysis.models.kaplan_meier import (
    MOST_SHIFT,
    Curve,
    SurvivalCounts,
    equal_bins,
    pool_curves,
    product_limit,
)
from flox.analysis.models.outcomes import EventValue, event_among
from flox.core.errors import MissingExtraError, StudyError
from flox.display.wording import some_of
from flox.study.results import ResultFrame, left_out_note

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SurvivalTable(ResultFrame):
    """Kaplan-Meier curves: a frame with a row for the right edge of each bin, in each group.

    Its columns are `at_risk`, `events`, `censored`, `survival`, and the interval's `lower` and
    `upper`. Its `attrs` have the `edges` that were used, and the `merged` bins as pairs of edges.
    With groups, both are dicts by group.
    """

    def plot(self) -> Figure:
        """Draw each curve with its interval."""
        try:
            importlib.import_module("matplotlib")
        except ModuleNotFoundError as error:
            raise MissingExtraError("plot", "plots", error) from error
        from flox.display.plots import figures

        *by, duration = self.index.names
        groups = self.groupby(level=0, sort=False) if by else [("", self)]
        curves = {}
        for level, table in groups:
            followed = table[table["at_risk"] > 0]
            shares = (followed[name].tolist() for name in ("survival", "lower", "upper"))
            curves[str(level)] = [followed.index.get_level_values(-1).tolist(), *shares]
        return figures.survival(curves, duration, *by)


def kaplan_meier(
    ask: Ask,
    duration: str,
    event: str,
    bins: int | Sequence[float],
    by: str | None,
    event_value: EventValue,
    alpha: float,
) -> SurvivalTable:
    groups = _checked_groups(ask, duration, event, by, event_value)
    ends = equal_bins(ask, duration, bins) if isinstance(bins, int) else [e for e in bins if e > 0]
    edges, levels = [0.0, *ends], groups.get("levels", [None])
    all_cuts = [list(range(len(edges)))] * len(levels)
    curves, left_out = pool_curves(
        ask, SurvivalCounts(duration, event, event_value, groups, edges, all_cuts)
    )
    notes, frames, kept, merged = left_out_note(left_out), [], [], []
    for level, curve in zip(levels, curves, strict=True):
        name = "curve" if by is None else f"curve for {level!r}"
        if len(curve.cuts) < 2:
            raise _no_curve(name, curve, by)
        kept.append([edges[cut] for cut in curve.cuts])
        merged.append([[edges[a], edges[b]] for a, b in pairwise(curve.cuts) if b - a > 1])
        frames.append(pd.DataFrame(product_limit(curve, alpha), kept[-1][1:]))
        notes += _changes(name, curve, edges, merged[-1])
    if by is None:
        table = SurvivalTable(frames[0].rename_axis(duration))
    else:
        table = SurvivalTable(pd.concat(frames, keys=levels, names=[by, duration]))
    table.attrs = {
        "notes": notes,
        "rows_left_out": left_out,
        "edges": kept[0] if by is None else dict(zip(levels, kept, strict=True)),
        "merged": merged[0] if by is None else dict(zip(levels, merged, strict=True)),
    }
    return table


def _checked_groups(
    ask: Ask, duration: str, event: str, by: str | None, event_value: EventValue
) -> Grouping:
    """The groups that get a curve. The same exchange shows whether the sites code events alike."""
    grouped = [] if by is None else [by]
    if not (coded := grouped + [event] * (event_value is not None)):
        return Grouping()
    found = find_levels(ask, coded, complete=[duration, event, *grouped])
    if event_value is not None and not found[event].has_rare:  # A site refuses a rare value.
        event_among(event, found[event].levels or [], event_value, least=1)
    return Grouping() if by is None else Grouping(column=by, levels=found[by].levels or [])


def _changes(name: str, curve: Curve, edges: list[float], merged: list[list[float]]) -> list[str]:
    """The notes on how a curve's bins differ from those that were asked for."""
    notes = []
    if merged:
        spans = some_of([f"from {a:.10g} to {b:.10g}" for a, b in merged], 12)
        shift = math.ceil(curve.shift * 1000) / 1000
        effect = f"raises it by at most {shift:g}" if shift else "does not move it"
        notes.append(
            f"So as not to expose a few rows{_at(curve)}, the bins of the {name} were merged "
            f"{spans}. That {effect}."
        )
    if curve.cuts[-1] < len(edges) - 1:
        notes.append(
            f"The {name} ends at {edges[curve.cuts[-1]]:.10g}. Later bins have too few rows"
            f"{_at(curve)}, even if merged as far as could raise it by {MOST_SHIFT}."
        )
    return notes


def _no_curve(name: str, curve: Curve, by: str | None) -> StudyError:
    fewer = "" if by is None else f" Or leave out by={by!r}, and compare its groups with cox."
    return StudyError(
        f"there is no {name}: its first bins have too few events or censored rows{_at(curve)}, "
        f"even if merged as far as could raise its survival by {MOST_SHIFT}. Try an earlier last "
        f"edge, for the last bin needs only enough events.{fewer} Where no policy sets it, a lower "
        "min_cell_count merges less"
    )


def _at(curve: Curve) -> str:
    names = [repr(name) for name in curve.objectors]
    return f" at endpoint{'s' * (len(names) > 1)} {some_of(names, 12)}" if names else " at a site"
