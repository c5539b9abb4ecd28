"""Which bins of time a site can count for a curve, without telling of a few rows or of one time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from flox.analysis.limits import Limits
from flox.core.weights import Array


class _Times:
    """The times of a group's events, or of its censored rows, up to the last edge."""

    def __init__(self, times: Array, edges: Array, least: int) -> None:
        counts = np.bincount(_bins_of(times, edges), minlength=len(edges) - 1)
        self._least = least
        #: For each edge, the rows up to it.
        self.up_to = np.append(0, counts.cumsum())
        # The first edge with enough rows would give away the time of the last of them. So a bin
        # is extended only to the edges around a block's mean, or around a bin with enough rows.
        is_marked = counts >= least
        is_marked[_bins_of(_block_means(times, least).clip(max=edges[-1]), edges)] = True
        self._cuts = np.flatnonzero(np.append(is_marked, True) | np.append(False, is_marked))

    def allow(self, start: int, end: int) -> bool:
        """Whether the rows between two edges may be counted.

        Empty bins that lead up to a small one may not, for they would show where its rows lie.
        """
        if count := self.up_to[end] - self.up_to[start]:
            return bool(count >= self._least)
        later = self.up_to[end:] - self.up_to[end]
        return not 0 < later[(later > 0).argmax()] < self._least

    def next_cut(self, start: int, end: int) -> int | None:
        """The edge to which a bin that is not allowed must be extended, if there is one."""
        has_enough = self.up_to[self._cuts] - self.up_to[start] >= self._least
        return next((int(cut) for cut in self._cuts[has_enough] if cut > end), None)


class GroupTimes:
    """One group's rows at a site, among the edges that the user asked for.

    A curve's `cuts` are the numbers of the edges that it keeps, from 0 on. Its last bin counts all
    rows that outlast it as censored.
    """

    def __init__(self, times: Array, is_event: Array, edges: Array, limits: Limits) -> None:
        self._rows, self._limits, least = len(times), limits, limits.min_cell_count
        self._events = _Times(times[is_event & (times <= edges[-1])], edges, least)
        self._censored = _Times(times[~is_event & (times < edges[-1])], edges, least)

    @property
    def is_too_small(self) -> bool:
        """Whether no choice of bins could help."""
        return bool(self._limits.is_small(np.array([self._rows, self._events.up_to[-1]])).any())

    def objection(self, cuts: Sequence[int]) -> tuple[int, int] | None:
        """The start of the first bin that cannot be counted, and the edge that it must reach.

        The two are the same if no edge will do, so that the curve cannot go on.
        """
        for number, (start, end) in enumerate(pairwise(cuts)):
            needed = self._needed_end(start, end, cuts[-1])
            ends_with_few = self._limits.is_small(self._last_censored(start, cuts[-1]))
            if needed == cuts[-1] and ends_with_few:
                return start, start
            if needed == start and number and not (ends_with_few or self._censored.up_to[-1]):
                # With no censoring, the bin before can take in the rest and lose no accuracy.
                return cuts[number - 1], cuts[-1]
            if needed != end:
                return start, needed
        return None

    def counts(self, cuts: Sequence[int]) -> Array:
        """By bin: the events, the censored rows, and at most how many of those left within it."""
        events, censored = (np.diff(each.up_to[cuts]) for each in (self._events, self._censored))
        within = censored.copy()
        censored[-1] = self._last_censored(cuts[-2], cuts[-1])
        # Rounded up, so that neither these rows nor those that outlast the bin can be a few.
        within[-1] = max(within[-1], self._limits.min_cell_count) if within[-1] else 0
        if censored[-1] - within[-1] < self._limits.min_cell_count:
            within[-1] = censored[-1]
        return np.stack([events, censored, within * (np.diff(cuts) > 1)])

    def _needed_end(self, start: int, end: int, last: int) -> int:
        """The nearest end that suits both kinds of rows, or else the events, or else `start`."""
        if not self._events.allow(start, end):
            cut = self._events.next_cut(start, end)
            if cut is None or cut > last:
                return start
            return max(cut, self._needed_end(start, cut, last))
        if end == last or self._censored.allow(start, end):
            return end
        cut = self._censored.next_cut(start, end)
        return start if cut is None or cut > last else self._needed_end(start, cut, last)

    def _last_censored(self, start: int, end: int) -> int:
        return int(self._rows - self._events.up_to[end] - self._censored.up_to[start])


def _bins_of(times: Array, edges: Array) -> Array:
    return np.searchsorted(edges[1:], times)


def _block_means(times: Array, least: int) -> Array:
    """The means of the sorted times, in blocks of at least `least`."""
    if not (blocks := len(times) // least):
        return np.zeros(0)
    bounds = np.arange(blocks + 1) * len(times) // blocks
    return np.asarray(np.add.reduceat(np.sort(times), bounds[:-1]) / np.diff(bounds))
