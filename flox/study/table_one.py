"""A paper's Table 1: each column's figures as text, overall and by group."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from flox.study.columns import columns_to_describe
from flox.study.descriptions import ColumnSummary, notes_for, summarize
from flox.study.results import as_result
from flox.study.sites import Inquiry
from flox.tables.table import column_key

_HIDDEN = "–"  # noqa: RUF001  (a dash, as tables in papers have)


def table_one(
    ask: Inquiry, columns: Sequence[str] | None, by: str | None, categorical: Sequence[str]
) -> pd.DataFrame:
    chosen = {column_key(name): name for name in columns_to_describe(ask, columns, by)}
    categorical = [chosen.setdefault(column_key(name), name) for name in categorical]
    columns = list(chosen.values())
    _, overall = summarize(ask, columns, None, categorical)
    parts = [("Overall", overall, 0)]
    if by is not None:
        groups, summaries = summarize(ask, columns, by, categorical)
        parts += [(f"{by} = {level}", summaries, n) for n, level in enumerate(groups["levels"])]
    table = {
        heading: dict(_cells(summaries, group, overall)) for heading, summaries, group in parts
    }
    notes = notes_for([each for _, summaries, _ in parts for each in summaries.values()])
    frame = pd.DataFrame(table, pd.MultiIndex.from_tuples(table["Overall"]))
    return as_result(frame, **notes)


def _cells(
    summaries: dict[str, ColumnSummary], group: int, overall: dict[str, ColumnSummary]
) -> Iterator[tuple[tuple[str, str], str]]:
    sizes = [s.moments.count[group] + s.moments.missing[group] for s in summaries.values()]
    yield ("rows", "n"), _text("{:,.0f}", np.fmax.reduce(sizes))
    for name, (found, moments, quartiles, counts) in summaries.items():
        if quartiles is not None:
            number = f"{{:,.{_decimals(overall[name].moments.std[0])}f}}"
            mean = _text(f"{number} ({number})", moments.mean[group], moments.std[group])
            yield (name, "mean (SD)"), mean
            median = _text(f"{number} [{number}, {number}]", *quartiles[group, [1, 0, 2]])
            yield (name, "median [IQR]"), median
        for level, count in zip(
            found.levels or (), () if counts is None else counts[:, group], strict=True
        ):
            share = count / moments.count[group] if moments.count[group] else math.nan
            yield (name, f"{level}, n (%)"), _text("{:,.0f} ({:.1%})", count, share)
        if overall[name].moments.missing[0] or (quartiles is None and counts is None):
            yield (name, "missing, n"), _text("{:,.0f}", moments.missing[group])


def _decimals(std: float) -> int:
    """Enough to show the spread with three digits."""
    return max(0, 2 - math.floor(math.log10(std))) if std > 0 else 2


def _text(form: str, *figures: float) -> str:
    return _HIDDEN if np.isnan(figures).any() else form.format(*figures)
