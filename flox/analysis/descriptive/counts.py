"""Counts of rows by one or two groupings: value counts, histograms and crosstabs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flox.analysis.base import Ask, Statistic
from flox.analysis.descriptive.groups import Grouping, Groups, known
from flox.analysis.descriptive.suppression import hidden_in_table
from flox.analysis.rows import Rows
from flox.core.weights import Array


@dataclass(frozen=True)
class CellCounts(Statistic):
    """A table for each of `down`, whose columns are the groups of `across`."""

    down: Sequence[Grouping]
    across: Grouping

    def compute(self, rows: Rows) -> dict[str, Array]:
        across, result = Groups(rows, self.across), {}
        for number, grouping in enumerate(self.down):
            down = Groups(rows, grouping)
            counts, asked = _table(down, across), np.ix_(down.asked, across.asked)
            hidden = hidden_cells(down, across, rows)
            result[str(number)] = np.where(hidden, 0, counts)[asked]
            result[f"{number} hidden"] = hidden[asked].astype(np.int32)
        return result


def count_cells(ask: Ask, down: Sequence[Grouping], across: Grouping) -> list[Array]:
    """The pooled tables, with NaN for each cell that any site hides."""
    sums = ask(CellCounts(list(down), across))
    return [known(sums, str(number)) for number in range(len(down))]


def _table(down: Groups, across: Groups) -> Array:
    shape = len(down.sizes), len(across.sizes)
    has_both = (down.codes >= 0) & (across.codes >= 0)
    cells = down.codes[has_both].astype(np.int64) * shape[1] + across.codes[has_both]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def hidden_cells(down: Groups, across: Groups, rows: Rows) -> Array:
    """A group whose size is hidden shows no cell. The totals still give the sums of such groups."""
    if down.key > across.key:  # A table and its transpose must hide the same cells.
        return hidden_cells(across, down, rows).T
    counts = _table(down, across)
    lines = [np.where(g.hidden, len(g.hidden), np.arange(len(g.hidden))) for g in (down, across)]
    merged = np.zeros((counts.shape[0] + 1, counts.shape[1] + 1), np.int64)
    np.add.at(merged, np.ix_(*lines), counts)
    hidden = hidden_in_table(merged, rows.limits)[np.ix_(*lines)]
    return np.asarray(hidden | down.hidden[:, None] | across.hidden)
