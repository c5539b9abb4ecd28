"""The cells that a site hides: the small ones, and enough others that no total shows them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flox.analysis.limits import Limits
from flox.core.weights import Array


def hidden_in_line(counts: Array, limits: Limits, already: Array | bool = False) -> Array:
    """Which of some counts to hide, given that their total is known."""
    hidden = limits.is_small(counts) | already
    return widened(hidden, counts, lambda chosen: bool(limits.is_small(counts[chosen].sum())))


def widened(hidden: Array, counts: Array, is_exposed: Callable[[Array], bool]) -> Array:
    """`hidden` and the smallest other groups, as many as keep their union from being exposed."""
    hidden = hidden.copy()
    for group in np.argsort(counts, kind="stable"):
        if counts[group] and not hidden[group]:
            if not (hidden.any() and is_exposed(hidden)):
                break
            hidden[group] = True
    return hidden


def hidden_in_table(counts: Array, limits: Limits) -> Array:
    """Which cells of a table to hide, given that the totals of its rows and columns are known.

    This is the hypercube method. Each hidden cell is a corner of a rectangle of hidden cells,
    around which rows could be moved without changing any total.
    """
    hidden, covered = limits.is_small(counts), np.zeros(counts.shape, bool)
    while (uncovered := np.argwhere(hidden & ~covered & (counts > 0))).size:
        for row, column in uncovered:
            _hide_rectangle(counts, hidden, row, column)
            covered[row, column] = True
        for lines, hidden_lines in ((counts, hidden), (counts.T, hidden.T)):
            for line, hidden_line in zip(lines, hidden_lines, strict=True):
                hidden_line |= hidden_in_line(line, limits, hidden_line)
    return hidden


def _hide_rectangle(counts: Array, hidden: Array, row: int, column: int) -> None:
    # As few further cells as can be, and of those the smallest.
    costs = np.where(hidden, 0.0, counts + float(counts.sum()))
    totals = costs + costs[row] + costs[:, [column]]
    can_move = (counts > 0) | ((counts[row] > 0) & (counts[:, [column]] > 0))
    can_move[row], can_move[:, column] = False, False
    if can_move.any():
        other = divmod(int(np.where(can_move, totals, np.inf).argmin()), counts.shape[1])
        hidden[np.ix_([row, other[0]], [column, other[1]])] = True
