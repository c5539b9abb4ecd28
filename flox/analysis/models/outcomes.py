"""The columns that a model explains: events, counts and durations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from flox.analysis.models.exposure import check_levels
from flox.analysis.rows import Rows, described
from flox.core.errors import StudyError, TableError
from flox.core.weights import Array

#: The value that marks an event. None where the column holds 0 and 1.
EventValue: TypeAlias = str | float | None


def events_in(rows: Rows, column: str, event_value: EventValue) -> Array:
    """Whether each row had the event."""
    found = rows.column(column)
    if not rows.count:
        return np.zeros(0, bool)
    if isinstance(event_value, str) != (found.kind == "text"):
        raise TableError(
            f"event_value must be the value that marks an event in the column {column!r}, where "
            f"{described(found)}"
        )
    if event_value is not None:
        check_levels(rows, column)  # Or the answer would confirm a guess at a rare value.
    if isinstance(event_value, str):
        values, levels = rows.categories(column)
        is_event = values == (levels.index(event_value) if event_value in levels else -1)  # type: ignore[arg-type]
    else:
        values = rows.numbers(column)
        is_event = values == (1 if event_value is None else event_value)
    others = values[~is_event]
    if event_value is None and others.any():
        raise TableError(
            f"the column {column!r} must hold only 0 and 1, or true and false. If it has two other "
            "values, give the one that marks an event as event_value"
        )
    if (others != others[:1]).any():
        raise TableError(f"the column {column!r} has more than one value besides {event_value!r}")
    return np.asarray(is_event)


def event_among(column: str, levels: Sequence[Any], given: Any, least: int = 2) -> Any:
    """The one of the column's `least` to two `levels`, at all sites together, that is `given`."""
    listed = f"{', '.join(map(repr, levels)):.200}"
    if not least <= len(levels) <= 2:
        raise StudyError(f"the column {column!r} must have two values, but has {listed}")
    if given not in levels:
        raise StudyError(
            f"event_value must be the value that marks an event in the column {column!r}, "
            f"which has {listed}"
        )
    return levels[levels.index(given)]


def never_negative(rows: Rows, column: str, what: str) -> Array:
    """The column's numbers, which are `what`, such as "durations"."""
    if ((values := rows.numbers(column)) < 0).any():
        raise TableError(f"the column {column!r} must hold {what}, but has a negative number")
    return values
