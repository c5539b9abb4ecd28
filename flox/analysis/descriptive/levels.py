"""The names of a column's categories. A site names only those that enough of its rows have."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flox.analysis.base import Ask, Statistic, Sums
from flox.analysis.limits import DisclosureError
from flox.analysis.rows import Rows
from flox.core.errors import TableError
from flox.tables.table import Kind, category_key


class ColumnLevels(NamedTuple):
    kind: Kind
    #: In sorted order. None for numbers and dates that were not asked for, and for identifiers.
    levels: list[Any] | None
    #: Whether some site has a category that it did not name.
    has_rare: bool


@dataclass(frozen=True)
class CategoryNames(Statistic):
    """A key for each category that is not rare."""

    has_optional_keys = True

    #: Columns to take as categories, whatever their kind.
    categorical: Sequence[str] = ()
    #: Columns to take as categories if they are text, and do not look like identifiers.
    others: Sequence[str] = ()
    complete: Sequence[str] = ()

    @property
    def needs(self) -> Sequence[str]:
        return self.complete

    def compute(self, rows: Rows) -> dict[str, int]:
        keys: list[list[Any]] = []
        for name in (*self.categorical, *self.others):
            if name not in self.categorical and rows.column(name).kind != "text":
                continue
            try:
                codes, levels = rows.categories(name)
            except DisclosureError:
                if name in self.categorical:
                    raise
                keys.append([name, "identifiers"])
                continue
            counts = np.bincount(codes + 1, minlength=len(levels) + 1)[1:]
            common = np.flatnonzero(counts >= rows.limits.min_cell_count)
            keys += [[name, "level", levels[place]] for place in common]
            keys += [[name, "rare"]] * bool(rows.limits.is_small(counts).any())
        return dict.fromkeys(map(json.dumps, keys), 1)


def find_levels(
    ask: Ask,
    categorical: Sequence[str] = (),
    others: Sequence[str] = (),
    *,
    complete: Sequence[str] = (),
) -> dict[str, ColumnLevels]:
    """Each column's kind and categories, from the rows that have a value in all of `complete`."""
    sums = ask(CategoryNames(list(categorical), list(others), list(complete)))
    return levels_in(sums, categorical, others)


def levels_in(
    sums: Sums, categorical: Sequence[str], others: Sequence[str]
) -> dict[str, ColumnLevels]:
    """What the keys of `CategoryNames`, or keys like them, say of each column."""
    found = {}
    try:
        keys = list(map(json.loads, sums))
        for name in (*categorical, *others):
            said = [key[1:] for key in keys if key[0] == name]
            has_levels = name in categorical or sums.kind(name) == "text"
            levels = sorted(key[1] for key in said if key[0] == "level")
            is_named = has_levels and ["identifiers"] not in said
            found[name] = ColumnLevels(
                sums.kind(name), levels if is_named else None, ["rare"] in said
            )
    except (IndexError, KeyError, TypeError, ValueError):
        raise TableError("a site's list of categories is malformed") from None
    for name, column in found.items():
        _check_spellings(name, column.levels or [])
    return found


def _check_spellings(name: str, levels: list[Any]) -> None:
    first: dict[str, Any] = {}
    for level in levels:
        if (other := first.setdefault(category_key(str(level)), level)) != level:
            raise TableError(
                f"the sites spell a category of the column {name!r} both {other!r} and {level!r}. "
                "Agree on one spelling, or rename one if they differ"
            )
