"""A site's checks that the sums of a model tell of no small group of its rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flox.analysis.limits import DisclosureError, Limits
from flox.analysis.rows import Rows, described
from flox.core.weights import Array

_ROWS_PER_PARAMETER = 3
#: Far fewer than 2**24, up to which float32 counts exactly.
_BLOCK_ROWS = 2**14


def refusal(limits: Limits, cause: str, advice: str) -> DisclosureError:
    """Like `limits.too_few`, with what the user can do about it."""
    rule, told = limits.too_few(cause).args
    return DisclosureError(rule, f"{told}. {advice}")


def check_size(rows: Rows, parameters: int) -> None:
    if 0 < rows.count < _ROWS_PER_PARAMETER * parameters:
        raise DisclosureError(
            "parameters",
            f"the model has {parameters:,} parameters, which is more than a third of the rows "
            "that have all of its columns. Use fewer features or categories",
        )


def check_levels(rows: Rows, name: str) -> dict[Any, int]:
    """The rows at each level that the column has, unless one is rare."""

    def count() -> dict[Any, int]:
        codes, levels = rows.categories(name)
        counts = np.bincount(codes, minlength=len(levels)).tolist()
        return {level: count for level, count in zip(levels, counts, strict=True) if count}

    column, counts = rows.column(name), rows.remembered(("level counts", name), count)
    if rows.limits.is_small(np.array(list(counts.values()))).any():
        why = f" ({described(column)})" * column.is_mostly_numbers
        raise refusal(
            rows.limits,
            f"the column {name!r}{why} has a category with",
            "Merge its rare categories in the table, or leave the column out",
        )
    return counts


def check_numbers(rows: Rows, name: str) -> None:
    if rows.remembered(("exposes", name), lambda: rows.limits.moments_expose(rows.numbers(name))):
        raise refusal(
            rows.limits,
            f"the column {name!r} has so few different values that its sums would single out",
            "Leave out the column or the endpoint",
        )


def check_events(rows: Rows, name: str, is_event: Array) -> None:
    events = np.count_nonzero(is_event)
    if rows.limits.is_small(np.array([events, rows.count - events])).any():
        raise refusal(
            rows.limits,
            f"the events in {name!r}, or the rows without one, are",
            "Leave out the endpoint",
        )


def check_columns(
    rows: Rows, numbers: Sequence[str], categorical: Sequence[str], events: Mapping[str, Array]
) -> None:
    """Refuse columns that, alone or in a pair, set a few rows apart.

    The sums of products of two columns of categories, or of two values, are their crosstab.
    """
    for name, is_event in events.items():
        check_events(rows, name, is_event)
    for name in categorical:
        check_levels(rows, name)
    for name in numbers:
        check_numbers(rows, name)
    if not rows.count:
        return
    coded = [(name, _narrow(rows.categories(name).codes)) for name in categorical]
    coded += [(n, codes) for n in numbers if (codes := _two_values(rows, n)) is not None]
    if pairs := _sparse_pairs([*coded, *events.items()], rows):
        told = ", ".join(f"{a!r} with {b!r}" for a, b in pairs[:10])
        raise refusal(
            rows.limits,
            f"the model would give the crosstab of {told}, where a cell has",
            "Leave out one column of each pair, or merge its categories in the table",
        )


def _narrow(codes: Array) -> Array:
    return codes.astype(np.min_scalar_type(codes.max()))


def _two_values(rows: Rows, name: str) -> Array | None:
    """Whether each row has the greater value, if the column has just two."""
    if len(np.unique(rows.numbers(name, 0, 100))) > 2:  # Most columns end here.
        return None
    values = rows.numbers(name)
    is_high = values == values.max()
    return is_high if (is_high | (values == values.min())).all() else None


def _sparse_pairs(coded: Sequence[tuple[str, Array]], rows: Rows) -> list[tuple[str, str]]:
    if len(coded) < 2:
        return []
    levels = [np.arange(int(codes.max()) + 1, dtype=np.int32)[:, None] for _, codes in coded]
    owners = np.repeat(np.arange(len(coded)), list(map(len, levels)))
    cells = np.zeros((len(owners), len(owners)))
    for start in range(0, rows.count, _BLOCK_ROWS):
        parts = zip(coded, levels, strict=True)
        indicators = [codes[start : start + _BLOCK_ROWS] == each for (_, codes), each in parts]
        block = np.concatenate(indicators, dtype=np.float32)
        cells += block @ block.T
    found = np.unique(owners[np.argwhere(np.triu(rows.limits.is_small(cells)))], axis=0)
    return [(coded[a][0], coded[b][0]) for a, b in found]


class EffectiveRows:
    """Follows the rows' weights in a sum, block by block, to tell if it rests on only a few.

    Their effective number is the square of the weights' sum over the sum of their squares.
    """

    def __init__(self, limits: Limits) -> None:
        self._least = limits.min_cell_count
        self._total = self._norm = 0.0

    def add(self, weights: Array) -> None:
        if greatest := weights.max(initial=0):  # Unscaled, tiny weights would square to zero.
            scaled = weights / greatest
            self._total += weights.sum()
            self._norm = np.hypot(self._norm, greatest * np.sqrt(scaled @ scaled))

    @property
    def are_too_few(self) -> bool:
        if self._least == 1:
            return False
        # The margin is for rounding, where just enough rows have equal weights.
        return not (self._norm and (self._total / self._norm) ** 2 > self._least - 1e-9)
