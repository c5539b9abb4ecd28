"""A study's Kaplan-Meier curves, as a table that can draw itself."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import pandas as pd

from flox.analysis.base import Ask
from flox.analysis.descriptive.groups import Grouping
from flox.analysis.descriptive.levels import find_levels
from flox.analysis.models.kaplan_meier import SurvivalCounts, equal_bins, pool_times, product_limit
from flox.analysis.models.outcomes import EventValue
from flox.core.errors import MissingExtraError
from flox.display.wording import some_of
from flox.study.results import ResultFrame, left_out_note

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SurvivalTable(ResultFrame):
    """Kaplan-Meier curves: a frame with a row for the right edge of each bin, in each group.

    Its columns are `at_risk`, `events`, `censored`, `survival`, and the interval's `lower` and
    `upper`. Its `attrs` have the `edges` that were used, and the `merged` bins as pairs of edges.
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
    groups = Grouping()
    if by is not None:
        levels = find_levels(ask, [by], complete=[duration, event, by])[by].levels
        groups = Grouping(column=by, levels=levels or [])
    ends = equal_bins(ask, duration, bins) if isinstance(bins, int) else [e for e in bins if e > 0]
    times = pool_times(ask, SurvivalCounts(duration, event, event_value, groups, ends))
    index = pd.Index(times.ends, name=duration)
    if by is not None:
        index = pd.MultiIndex.from_product([groups["levels"], index], names=[by, duration])
    columns = product_limit(times, alpha)
    table = SurvivalTable({name: values.ravel() for name, values in columns.items()}, index)
    edges = [0.0, *times.ends]
    merged = [[a, b] for a, b in pairwise(edges) if any(a < end < b for end in ends)]
    notes = left_out_note(times.left_out)
    if merged:
        spans = some_of([f"from {a:.10g} to {b:.10g}" for a, b in merged], 12)
        notes.append(f"So as not to expose a few rows, the bins were merged {spans}.")
    table.attrs = {
        "notes": notes,
        "rows_left_out": times.left_out,
        "edges": edges,
        "merged": merged,
    }
    return table
