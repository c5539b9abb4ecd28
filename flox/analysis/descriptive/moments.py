"""Counts, means and standard deviations of columns, in groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from flox.analysis.base import Ask, Statistic
from flox.analysis.descriptive.counts import hidden_cells
from flox.analysis.descriptive.groups import Grouping, Groups, known
from flox.analysis.descriptive.suppression import widened
from flox.analysis.limits import has_few_values
from flox.analysis.rows import Rows
from flox.core.weights import Array


class PooledMoments(NamedTuple):
    """One column's figures for each group. Each is NaN where a site hides its part."""

    count: Array  # type: ignore[assignment]
    missing: Array
    mean: Array
    std: Array


@dataclass(frozen=True)
class Moments(Statistic):
    """The rows with a value, and for numbers the sums of their differences from `centres`."""

    columns: Sequence[str]
    by: Grouping
    #: For each column and group. With them, the squares of the differences are summed too.
    centres: Sequence[Sequence[float]] | None = None

    def compute(self, rows: Rows) -> dict[str, Array]:
        groups = Groups(rows, self.by)
        result = groups.sent("rows", groups.sizes, groups.hidden)
        for number, column in enumerate(self.columns):
            counts, hidden = groups.hidden_for(rows, column)
            result |= groups.sent(f"{number} count", counts, hidden)
            sums = np.zeros((2, len(counts)))
            if rows.column(column).kind == "number":
                numbers, centres = rows.numbers(column), np.zeros(len(counts))
                centres[groups.asked] = self.centres[number] if self.centres else 0
                for group in np.flatnonzero(counts).tolist():
                    values = groups.values(numbers, group)
                    hidden[group] |= rows.limits.moments_expose(values)
                    values = values - centres[group]
                    sums[:, group] = values.sum(), np.square(values).sum() if self.centres else 0
                # The sum over all rows, less those of the groups, is that of the rows in no group.
                ungrouped = np.count_nonzero(~np.isnan(numbers)) - counts.sum()
                if rows.limits.is_small(ungrouped) and not counts[hidden].any():
                    hidden[np.where(counts, counts, np.inf).argmin()] = True
                if self.by:
                    hidden |= _hidden_in_crosstab(rows, groups, column, numbers)
                hidden = widened(hidden, counts, partial(_union_exposed, rows, groups, numbers))
            result |= groups.sent(f"{number} sum", sums[0], hidden)
            result |= groups.sent(f"{number} squares", sums[1], hidden)
        return result


def _hidden_in_crosstab(rows: Rows, groups: Groups, column: str, numbers: Array) -> Array:
    """The sums of a column with few values give its crosstab, so they must hide what that does."""
    present = numbers[~np.isnan(numbers)]
    if not len(present) or not has_few_values(present):
        return np.zeros_like(groups.hidden)
    # Bins, since the column's categories are those of the whole table, whatever the filters keep.
    by_value = Groups(rows, Grouping(column=column, edges=[*np.unique(present), np.inf]))
    return np.asarray(hidden_cells(groups, by_value, rows)[:, by_value.asked].any(axis=1))


def _union_exposed(rows: Rows, groups: Groups, numbers: Array, hidden: Array) -> bool:
    return rows.limits.moments_expose(groups.values(numbers, hidden))


def pool_moments(ask: Ask, columns: Sequence[str], by: Grouping) -> dict[str, PooledMoments]:
    """It takes two passes, since squares about zero would lose a small spread of large values."""
    sums, places = ask(Moments(list(columns), by)), range(len(columns))
    counts = [known(sums, f"{n} count") for n in places]
    are_numbers = [sums.kind(column) == "number" for column in columns]
    with np.errstate(all="ignore"):
        centres = [np.nan_to_num(known(sums, f"{n} sum") / counts[n]) for n in places]
        if any(are_numbers):
            sums = ask(Moments(list(columns), by, [centre.tolist() for centre in centres]))
        pooled = {}
        for n, column in enumerate(columns):
            shift = known(sums, f"{n} sum") / counts[n] if are_numbers[n] else counts[n] * np.nan
            squares = np.maximum(known(sums, f"{n} squares") - counts[n] * shift**2, 0)
            missing, std = known(sums, "rows") - counts[n], np.sqrt(squares / (counts[n] - 1))
            pooled[column] = PooledMoments(counts[n], missing, centres[n] + shift, std)
    return pooled
