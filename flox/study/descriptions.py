"""The descriptive statistics of a study, laid out as pandas lays out its own."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from flox.analysis.base import Ask
from flox.analysis.descriptive.counts import count_cells
from flox.analysis.descriptive.groups import Grouping
from flox.analysis.descriptive.levels import ColumnLevels, find_levels
from flox.analysis.descriptive.moments import PooledMoments, pool_moments
from flox.analysis.descriptive.quantiles import pool_quantiles
from flox.core.errors import StudyError
from flox.core.weights import Array
from flox.study.columns import columns_to_describe
from flox.study.results import as_result
from flox.study.sites import Inquiry

QUARTILES = {"25%": 0.25, "50%": 0.5, "75%": 0.75}
_ORDER = ["count", "missing", "unique", "top", "freq", "mean", "std", *QUARTILES]
#: Where a histogram's bins are only counted, they divide the range between these quantiles.
_OUTER_QUANTILES = (0.01, 0.99)


class ColumnSummary(NamedTuple):
    """All that is found of one column. Each array has an entry for each group."""

    found: ColumnLevels
    moments: PooledMoments
    #: By group and quartile, for numbers.
    quartiles: Array | None
    #: By level and group, for categories.
    counts: Array | None


def summarize(
    ask: Ask, columns: Sequence[str], by: str | None, categorical: Sequence[str] = ()
) -> tuple[Grouping, dict[str, ColumnSummary]]:
    found = find_levels(ask, [*categorical, *filter(None, [by])], columns)
    groups = _grouping(by, found)
    moments = pool_moments(ask, columns, groups)
    named = [name for name in columns if found[name].levels is not None]
    tables = count_cells(ask, [_grouping(n, found) for n in named], groups) if named else []
    numeric = [n for n in columns if found[n].kind == "number" and n not in named]
    quartiles = pool_quantiles(ask, numeric, list(QUARTILES.values()), groups)
    counts = dict(zip(named, tables, strict=True))
    return groups, {
        name: ColumnSummary(found[name], moments[name], quartiles.get(name), counts.get(name))
        for name in columns
    }


def describe(ask: Inquiry, columns: Sequence[str] | None, by: str | None) -> pd.DataFrame:
    columns = columns_to_describe(ask, columns, by)
    groups, summaries = summarize(ask, columns, by)
    figures = {name: _figures(summary) for name, summary in summaries.items()}
    notes = notes_for(summaries.values())
    if by is not None:
        cells = {
            (name, row): values for name, each in figures.items() for row, values in each.items()
        }
        return as_result(pd.DataFrame(cells, _index(groups)), **notes)
    rows = [row for row in _ORDER if any(row in each for each in figures.values())]
    table = {n: [each.get(row, [np.nan])[0] for row in rows] for n, each in figures.items()}
    return as_result(pd.DataFrame(table, rows), **notes)


def notes_for(summaries: Collection[ColumnSummary]) -> dict[str, bool]:
    """The arguments for `as_result`."""
    return {
        "is_suppressed": any(map(_is_partly_hidden, summaries)),
        "has_quantiles": any(summary.quartiles is not None for summary in summaries),
    }


def _is_partly_hidden(summary: ColumnSummary) -> bool:
    moments = summary.moments
    lacks_mean = (
        summary.quartiles is not None and (np.isnan(moments.mean) & (moments.count > 0)).any()
    )
    lacks_count = summary.counts is not None and np.isnan(summary.counts).any()
    return bool(
        summary.found.has_rare or lacks_mean or lacks_count or np.isnan(moments.count).any()
    )


def _figures(summary: ColumnSummary) -> dict[str, Any]:
    moments = summary.moments
    figures: dict[str, Any] = {"count": moments.count, "missing": moments.missing}
    if summary.quartiles is not None:
        quartiles = dict(zip(QUARTILES, summary.quartiles.T, strict=True))
        return figures | {"mean": moments.mean, "std": moments.std, **quartiles}
    if summary.counts is not None:
        levels = summary.found.levels or []
        of_groups = [
            _commonest(levels, *each) for each in zip(summary.counts.T, moments.count, strict=True)
        ]
        figures |= {row: [each[n] for each in of_groups] for n, row in enumerate(_ORDER[2:5])}
    return figures


def _commonest(levels: list[Any], counts: Array, total: float) -> tuple[float, Any, float]:
    """The number of categories, the commonest and its rows, as far as hidden cells allow."""
    hidden, most = total - np.nansum(counts), np.nanmax(counts, initial=0)
    unique = float(np.count_nonzero(counts > 0)) if hidden == 0 else np.nan
    if not most or not hidden < most:
        return unique, np.nan, np.nan
    return unique, levels[int(np.nanargmax(counts))], most


def quantiles(
    ask: Ask, column: str, q: Sequence[float], by: str | None
) -> pd.Series | pd.DataFrame:
    groups = _grouping(by, find_levels(ask, [by])) if by else Grouping()
    found = pool_quantiles(ask, [column], q, groups)[column]
    table = pd.DataFrame(found, _index(groups), q) if by else pd.Series(found[0], q, name=column)
    return as_result(table, is_suppressed=bool(np.isnan(found).any()), has_quantiles=True)


def value_counts(ask: Ask, column: str) -> pd.Series:
    down = _grouping(column, found := find_levels(ask, [column]))
    (counts,) = count_cells(ask, [down], Grouping())
    return _counts(pd.Series(counts[:, 0], _index(down), name="count"), found)


def crosstab(ask: Ask, a: str, b: str) -> pd.DataFrame:
    found = find_levels(ask, [a, b])
    down, across = _grouping(a, found), _grouping(b, found)
    (counts,) = count_cells(ask, [down], across)
    return _counts(pd.DataFrame(counts, _index(down), _index(across)), found)


def histogram(
    ask: Ask, column: str, bins: int | list[float], by: str | None
) -> pd.Series | pd.DataFrame:
    found = find_levels(ask, [by]) if by else {}
    across = _grouping(by, found)
    edges = _chosen_edges(ask, column, bins) if isinstance(bins, int) else bins
    (counts,) = count_cells(ask, [Grouping(column=column, edges=edges)], across)
    index = pd.IntervalIndex.from_breaks(edges, closed="left", name=column)
    table = (
        pd.DataFrame(counts, index, _index(across))
        if by
        else pd.Series(counts[:, 0], index, name="count")
    )
    return _counts(table, found)


def _chosen_edges(ask: Ask, column: str, bins: int) -> list[float]:
    """Equal bins with open ends, since the least and the greatest value never leave a site."""
    low, high = pool_quantiles(ask, [column], _OUTER_QUANTILES, Grouping())[column][0]
    if math.isnan(low):
        raise StudyError(
            f"a site has too few values in {column!r} to choose bins. Give their edges"
        )
    inner = np.linspace(low, high, bins + 1)[1:-1]
    if high > low:
        inner = inner.round(1 - math.floor(math.log10((high - low) / bins)))
    return [-math.inf, *np.unique(inner).tolist(), math.inf]


def _counts(table: Any, found: dict[str, ColumnLevels]) -> Any:
    has_gaps = bool(np.isnan(table.to_numpy()).any())
    has_rare = any(each.has_rare for each in found.values())
    return as_result(
        table if has_gaps else table.astype(np.int64), is_suppressed=has_gaps or has_rare
    )


def _grouping(column: str | None, found: dict[str, ColumnLevels]) -> Grouping:
    return Grouping(column=column, levels=found[column].levels or []) if column else Grouping()


def _index(groups: Grouping) -> pd.Index:
    return pd.Index(groups.get("levels", ["all"]), name=groups.get("column"))
