"""Row filters. A filter is data, `[column, comparison, value]`, and is never evaluated as code."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable
from datetime import date
from typing import Any, TypeAlias

import numpy as np

from flox.analysis.rows import Rows, described
from flox.core.arguments import is_finite_number
from flox.core.config import as_json
from flox.core.errors import SettingsError, TableError, suggest
from flox.core.weights import Array
from flox.tables.table import MAX_LEVELS, category_key

Filter: TypeAlias = list[Any]

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": np.isin,
    "not in": lambda cells, values: ~np.isin(cells, values),
}


def checked_filters(given: object) -> list[Filter]:
    """The config's `where`, as JSON."""
    if given is None:
        return []
    is_list = isinstance(given, list | tuple)
    if not is_list or not all(isinstance(f, list | tuple) and len(f) == 3 for f in given):  # type: ignore[attr-defined]
        raise SettingsError(
            f'where must be a list of filters such as ["age", ">=", 65], not {given!r:.80}'
        )
    return [_checked(*each) for each in given]  # type: ignore[attr-defined]


def _checked(column: object, comparison: object, value: Any) -> Filter:
    if not isinstance(column, str):
        raise SettingsError(f"a filter begins with a column's name, not {column!r:.80}")
    if not isinstance(comparison, str) or comparison not in _COMPARISONS:
        raise SettingsError(
            f"there is no comparison {comparison!r:.80}. {suggest(comparison, _COMPARISONS)}"
        )
    takes_list = comparison.endswith("in")
    is_list = isinstance(value, list | tuple | set | range | np.ndarray)
    values = [_plain(each) for each in (value if is_list else [value])]
    is_uniform = all(map(is_finite_number, values)) or all(isinstance(v, str) for v in values)
    if is_list != takes_list or not is_uniform:
        wanted = "a list of numbers or of texts" if takes_list else "a number, a text or a date"
        raise SettingsError(f"the filter on {column!r} needs {wanted}, not {value!r:.80}")
    return [column, comparison, values if takes_list else values[0]]


def _plain(value: object) -> Any:
    if isinstance(value, date):
        return value.isoformat().removesuffix("T00:00:00")
    return as_json(value, "a filter's value")


def filtered(rows: Rows, filters: list[Filter]) -> Rows:
    """The rows that pass every filter. One with no value in a filter's column does not."""
    for column, _, _ in filters:
        rows.column(column)  # It counts as used, also where the worker remembers the rows.
    if not filters:
        return rows
    kept = rows.where(
        json.dumps(filters), lambda: np.logical_and.reduce([_passes(rows, *f) for f in filters])
    )
    # The difference from the same statistic without the filter would tell of those left out.
    if rows.limits.is_small(kept.count) or rows.limits.is_small(rows.count - kept.count):
        raise rows.limits.too_few("the filters keep, or leave out,")
    return kept


def _passes(rows: Rows, name: str, comparison: str, value: Any) -> Array:
    column, compare = rows.column(name), _COMPARISONS[comparison]
    if column.kind == "empty":
        return np.zeros(rows.count, bool)
    values = value if isinstance(value, list) else [value]
    if any(isinstance(each, str) == (column.kind == "number") for each in values):
        raise TableError(
            f"the filter's value does not suit the column {name!r}: {described(column)}"
        )
    if column.kind == "number":
        return np.asarray(compare(rows.numbers(name), value) & rows.has_value(name))
    if column.kind == "date":
        try:
            moments = np.array(value, "datetime64[us]")
        except ValueError:
            raise TableError(f"the filter on {name!r} needs dates as year-month-day") from None
        cells = rows.frame([name])[name].to_numpy("datetime64[us]")
        return np.asarray(compare(cells, moments) & rows.has_value(name))
    codes, levels = rows.categories(name, most=MAX_LEVELS)
    # Sites may spell a category differently, and no other part of the call need show that.
    spellings = np.array([category_key(str(level)) for level in levels], object)
    wanted = list(map(category_key, value)) if isinstance(value, list) else category_key(value)
    return np.asarray(np.append(compare(spellings, wanted), False).astype(bool)[codes])
