"""Quantiles of the pooled rows, found by summing ever finer histograms.

A site first replaces its sorted values by the means of small blocks of them. Whatever is then
asked, and however often, the answers depend on those means alone, and so on no single row.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from flox.analysis.base import Ask, Statistic
from flox.analysis.descriptive.groups import Grouping, Groups
from flox.analysis.rows import Rows
from flox.core.weights import Array

#: Each exchange settles so many bits of a quantile, so there are at most seven.
_BITS = 10
#: A search may end once its range has this share of the rows, and is 20 bits of mantissa narrow.
_CLOSE_SHARE, _CLOSE_WIDTH = 0.001, 34
#: A large table has larger blocks, so that a worker can keep them between exchanges.
_MOST_BLOCKS = 10_000
_SIGN = np.uint64(2**63)


@dataclass(frozen=True)
class RankCounts(Statistic):
    """For each range: the rows in each of its equal parts, and those below and at its guess."""

    by: Grouping
    #: Each has a column, a group, its first ordinal, the log of its width, and a guess.
    ranges: Sequence[tuple[str, int, int, int, float]]

    def compute(self, rows: Rows) -> dict[str, Array]:
        parts = np.zeros((len(self.ranges), 2**_BITS), np.int32)
        at_guess, hidden = np.zeros((len(parts), 2), np.int64), np.zeros(len(parts), np.int32)
        for number, (column, group, first, width, guess) in enumerate(self.ranges):
            rows.column(column)
            key = "blocks", column, json.dumps(self.by)
            blocks = rows.remembered(key, partial(_blocks_by_group, rows, column, self.by))[group]
            if blocks is None:
                hidden[number] = 1
                continue
            means, sizes = blocks
            ordinals, step = _ordinals(means), np.uint64(max(width - _BITS, 0))
            inside = (ordinals >= np.uint64(first)) & (ordinals <= np.uint64(first + 2**width - 1))
            part = ((ordinals[inside] - np.uint64(first)) >> step).astype(int)
            np.add.at(parts[number], part, sizes[inside])
            at_guess[number] = sizes[means < guess].sum(), sizes[means == guess].sum()
        return {"parts": parts, "at guess": at_guess, "hidden": hidden}


def _blocks_by_group(rows: Rows, column: str, by: Grouping) -> list[tuple[Array, Array] | None]:
    groups, numbers = Groups(rows, by), rows.numbers(column)
    _, hidden = groups.hidden_for(rows, column)
    least = rows.limits.min_cell_count
    return [
        None if hidden[group] else _blocks(np.sort(groups.values(numbers, group)), least)
        for group in groups.asked
    ]


def _blocks(values: Array, least: int) -> tuple[Array, Array]:
    """The values and sizes of equal blocks of at least `least` of these sorted values.

    A block that has a value which so many rows share takes that value, and any other its mean. So
    the rows with one value are counted only in whole blocks, which keeps a hidden count hidden.
    """
    size = max(least, len(values) // _MOST_BLOCKS)
    edges = np.linspace(0, len(values), len(values) // size + 1).round().astype(int)
    starts, sizes = edges[:-1], np.diff(edges)
    chosen = np.add.reduceat(values, starts) / sizes if len(values) else values
    for place in (starts + sizes - 1, starts, starts + sizes // 2):  # The middle has the last word.
        value = values[place]
        rows = np.searchsorted(values, value, "right") - np.searchsorted(values, value)
        chosen = np.where(rows >= size, value, chosen)
    return chosen + 0.0, sizes  # Adding zero turns -0.0 into 0.0.


@dataclass
class _Search:
    """The range of floats that holds one quantile."""

    column: str
    group: int
    quantile: float
    first: int = 0
    width: int = 64
    #: The rows in all, and those below the range.
    rows: int = 0
    below: int = 0
    found: float | None = None

    @property
    def range(self) -> tuple[str, int, int, int, float]:
        return self.column, self.group, self.first, self.width, self._roundest()

    def narrow(self, parts: Array, at_guess: Array, hidden: int) -> None:
        self.rows = self.rows or int(parts.sum())
        if hidden or not self.rows:
            self.found = np.nan
            return
        rank = round(self.quantile * (self.rows - 1))
        if at_guess[0] <= rank < at_guess.sum():
            self.found = self._roundest()
            return
        part = int(np.searchsorted(np.cumsum(parts[:-1]), rank - self.below, "right"))
        self.below += int(parts[:part].sum())
        self.width = max(self.width - _BITS, 0)
        self.first += part << self.width
        is_close = parts[part] <= _CLOSE_SHARE * self.rows and self.width <= _CLOSE_WIDTH
        if is_close or not self.width:
            self.found = self._roundest()

    def _roundest(self) -> float:
        """The number in the range that has the fewest digits. Tied values are mostly such."""
        low, high = _floats(np.array([self.first, self.first + 2**self.width - 1], np.uint64))
        if not (low > 0 or high < 0):
            return 0.0
        rounded = (float(f"{low / 2 + high / 2:.{digits}g}") for digits in range(1, 18))
        return next((number for number in rounded if low <= number <= high), float(low))


def pool_quantiles(
    ask: Ask, columns: Sequence[str], quantiles: Sequence[float], by: Grouping
) -> dict[str, Array]:
    """For each column, an array by group and quantile. It is NaN where a site hides a group."""
    groups = len(by["levels"]) if by else 1
    searches = [_Search(c, g, q) for c in columns for g in range(groups) for q in quantiles]
    while open_searches := [search for search in searches if search.found is None]:
        ranges = {each: n for n, each in enumerate(dict.fromkeys(s.range for s in open_searches))}
        sums = ask(RankCounts(by, list(ranges)))
        for search in open_searches:
            number = ranges[search.range]
            search.narrow(sums["parts"][number], sums["at guess"][number], sums["hidden"][number])
    found = np.array([search.found for search in searches], float)
    return dict(zip(columns, found.reshape(len(columns), groups, len(quantiles)), strict=True))


def _ordinals(floats: Array) -> Array:
    """Whole numbers that are in the same order as the floats."""
    bits = floats.view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _floats(ordinals: Array) -> Array:
    return np.where(ordinals & _SIGN, ordinals ^ _SIGN, ~ordinals).view(np.float64)
