"""A site's rows in groups, by category or by bin, and their places in the controller's list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from flox.analysis.descriptive.suppression import hidden_in_line
from flox.analysis.rows import Rows
from flox.core.errors import ProtocolError
from flox.core.weights import Array
from flox.tables.table import column_key

MAX_BINS = 200


class Grouping(TypedDict, total=False):
    """How the controller wants rows grouped. With no column, they are all one group."""

    column: str
    #: The categories that it knows of.
    levels: Sequence[Any]
    #: Or the edges of bins, which hold their left edge. The last holds both.
    edges: Sequence[float]


class Groups:
    """The site's own groups. What it hides depends on those, and not on which are asked for."""

    def __init__(self, rows: Rows, grouping: Grouping) -> None:
        #: Puts any two groupings in one order.
        self.key = column_key(grouping.get("column", "")), list(grouping.get("edges", ()))
        if "column" not in grouping:
            self.codes, count, asked = np.zeros(rows.count, np.int8), 1, [0]
        elif "edges" in grouping:
            self.codes = _bins_of(rows.numbers(grouping["column"]), np.array(grouping["edges"]))
            count = len(grouping["edges"]) + 1  # With the rows below and above the edges.
            asked = list(range(1, count - 1))
        else:
            self.codes, levels = rows.categories(grouping["column"])
            places = {level: place for place, level in enumerate(levels)}
            count = len(levels) + 1  # With one that stands for all that the site lacks.
            asked = [places.get(level, len(levels)) for level in grouping["levels"]]
        #: For each group that the controller asked for, the site's own.
        self.asked = np.array(asked, int)
        self.sizes = np.bincount(self.codes[self.codes >= 0], minlength=count)
        #: The groups of which nothing may leave. Empty ones hide which of them are the small ones.
        self.hidden = hidden_in_line(self.sizes, rows.limits)
        self.hidden |= (self.sizes == 0) & self.hidden.any()

    def hidden_for(self, rows: Rows, column: str) -> tuple[Array, Array]:
        """Each group's rows with a value in the column, and whether those must stay hidden."""
        lacking = self.codes[~rows.has_value(column)]
        counts = self.sizes - np.bincount(lacking[lacking >= 0], minlength=len(self.sizes))
        return counts, hidden_in_line(counts, rows.limits, self.hidden)

    def values(self, numbers: Array, chosen: Array | int) -> Array:
        """The numbers, less NaN, of one group or of those that a mask has chosen."""
        is_in = np.append(chosen, False)[self.codes] if np.ndim(chosen) else self.codes == chosen
        is_in &= ~np.isnan(numbers)
        return numbers if is_in.all() else numbers[is_in]

    def sent(self, name: str, values: Array, hidden: Array) -> dict[str, Array]:
        """The values of the groups that were asked for. A hidden one has zero, and is marked."""
        shown = np.where(hidden, 0, values)
        return {name: shown[self.asked], f"{name} hidden": hidden[self.asked].astype(np.int32)}


def known(sums: dict[str, Array], name: str) -> Array:
    """The sums of what `Groups.sent` gave, with NaN wherever any site hid its part."""
    return np.where(sums[f"{name} hidden"] > 0, np.nan, sums[name])


def _bins_of(numbers: Array, edges: Array) -> Array:
    if not 2 <= len(edges) <= MAX_BINS + 1 or not (np.diff(edges) > 0).all():
        raise ProtocolError(f"a histogram needs 2 to {MAX_BINS + 1} rising edges")
    bins = np.searchsorted(edges, numbers, "right") - (numbers == edges[-1])
    return np.where(np.isnan(numbers), -1, bins)
