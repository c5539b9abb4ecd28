"""The rows of a site's table that a statistic is computed from."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from flox.analysis.limits import DisclosureError, Limits
from flox.core.errors import PolicyError, TableError, suggest
from flox.core.weights import Array
from flox.tables.table import Categories, Column, Table, column_key

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")

#: A column with more values than this, and one for every few rows, is taken for identifiers.
_FEW_VALUES, _ROWS_PER_VALUE = 10, 3
_MOST_REMEMBERED = 1_000
_CONTENTS = {"number": "numbers", "text": "text", "date": "dates", "empty": "nothing"}


class Rows:
    """Some rows of a table, under a site's limits. Columns are named in any letter case."""

    def __init__(self, table: Table, limits: Limits) -> None:
        self.limits = limits
        self.count = table.rows
        #: How many rows `complete` left out to give these.
        self.left_out = 0
        #: The columns that were asked for, from these rows or any that were chosen from them.
        self.used: dict[str, Column] = {}
        self._table = table
        self._listed = None if limits.columns is None else set(map(column_key, limits.columns))
        self._places: Array | None = None
        self._choices: tuple[Hashable, ...] = ()

    @property
    def version(self) -> str:
        return self._table.version

    def columns(self) -> list[Column]:
        """All that may be used."""
        listed = self._listed
        return [c for key, c in self._table.columns.items() if listed is None or key in listed]

    def column(self, name: str) -> Column:
        return self._table.columns[self._key(name)]

    def numbers(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """The column's values in those of these rows, with NaN for none. Do not change them."""
        key, stop = self._key(name), self.count if stop is None else min(stop, self.count)
        column = self._table.columns[key]
        if column.kind == "empty" or stop <= start:
            return np.full(max(stop - start, 0), np.nan)
        if column.kind != "number":
            raise TableError(f"the column {name!r} must hold numbers, but {described(column)}")
        if self._places is None:
            return self._table.numbers(key, start, stop)
        places = self._places[start:stop]
        span = self._table.numbers(key, int(places[0]), int(places[-1]) + 1)
        return np.asarray(span[places - places[0]])

    def has_value(self, name: str) -> Array:
        return self._chosen(self._table.has_value(self._key(name)))

    def categories(self, name: str, *, most: int | None = None) -> Categories:
        """The column as at most `most` categories, by default `max_categories`.

        Some of the levels may be rare, or have none of these rows, so they must not all leave.
        """
        found, most = self._table.categories(self._key(name)), most or self.limits.max_categories
        column, count = self.column(name), len(found.levels) if found else None
        has_own_values = column.kind == "text" and (count or 0) > max(
            _FEW_VALUES, self._table.rows / _ROWS_PER_VALUE
        )
        if found is None or len(found.levels) > most or has_own_values:
            why = "a value for every few rows" if has_own_values else f"over {most:,} values"
            hint = f", and {described(column)}" if column.is_mostly_numbers else ""
            raise DisclosureError(
                "max_categories",
                f"the column {name!r} has {why}{hint}. It may hold identifiers, so it cannot "
                "serve as categories",
            )
        return Categories(self._chosen(found.codes), found.levels)

    def frame(self, names: Sequence[str]) -> pd.DataFrame:
        """A new frame of these columns, under these very names."""
        frame = self._table.frame(list(map(self._key, names))).set_axis(list(names), axis=1)
        return frame if self._places is None else frame.iloc[self._places].reset_index(drop=True)

    def where(self, choice: Hashable, is_kept: Callable[[], Array]) -> Rows:
        """The rows for which `is_kept` gives true. `choice` stands for it in `remembered`."""
        bits = self.remembered(choice, lambda: np.packbits(is_kept()))
        kept = np.flatnonzero(np.unpackbits(bits, count=self.count))
        if len(kept) == self.count:
            return self
        rows = copy.copy(self)
        rows.count, rows._choices = len(kept), (*self._choices, choice)
        rows._places = kept if self._places is None else self._places[kept]
        return rows

    def complete(self, names: Iterable[str]) -> Rows:
        """The rows that have a value in each of these columns."""
        keys = tuple(map(self._key, names))

        def is_complete() -> Array:
            kept = np.ones(self.count, bool)
            for key in keys:
                kept &= self.has_value(key)
            return kept

        rows = self.where(("complete", keys), is_complete) if keys else self
        rows.left_out += self.count - rows.count
        return rows

    def remembered(self, key: Hashable, compute: Callable[[], T]) -> T:
        """A small result for these rows and limits, which the worker keeps with the table."""
        memo, full_key = self._table.memo, (self._choices, self.limits, key)
        if (found := memo.get(full_key)) is None:
            found = compute()
            if len(memo) >= _MOST_REMEMBERED:
                memo.clear()
            memo[full_key] = found
        return found

    def _chosen(self, values: Array) -> Array:
        return values if self._places is None else values[self._places]

    def _key(self, name: str) -> str:
        key = column_key(name)
        if self._listed is not None and key not in self._listed:
            raise PolicyError("columns", f"the column {name!r:.200} is not listed")
        if key not in self._table.columns:
            names = [column.name for column in self.columns()][:50]
            raise TableError(f"the table has no column {name!r:.200}. {suggest(name, names)}")
        self.used[key] = self._table.columns[key]
        return key


def described(column: Column) -> str:
    if column.is_mostly_numbers:
        return "it is text, because a few of its cells are not numbers"
    return f"it holds {_CONTENTS[column.kind]}"
