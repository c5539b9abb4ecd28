"""An encoding, as plain JSON, and how it turns a table's rows into features and targets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import numpy as np
import pandas as pd

from flox.analysis.rows import Rows, described
from flox.core.arguments import is_finite_number
from flox.core.errors import PolicyError, SettingsError, TableError
from flox.core.weights import Array
from flox.tables.reading import table_of
from flox.tables.table import column_key

#: The codes of a row that has no value, and of one whose category the encoding does not know.
NO_VALUE, UNKNOWN = -1, -2
_LARGEST = float(np.finfo(np.float32).max)


class ColumnEncoding(TypedDict, total=False):
    """How one column is encoded. It has either `levels`, or a `centre` and a `scale`."""

    column: str
    levels: list[Any]
    centre: float
    #: With 0, the spread is unknown, and the difference from `centre` is kept within ±1.
    scale: float
    #: Whether a further feature tells which rows have no value.
    marks_missing: bool


class TableEncoding(TypedDict):
    target: ColumnEncoding
    features: list[ColumnEncoding]
    #: The column whose value decides whether a row is for testing. None leaves it to the row.
    split_by: str | None
    #: The arguments that it was made with.
    options: dict[str, Any]


def checked_encoding(given: Any) -> TableEncoding:
    match given:
        case {
            "target": target,
            "features": [_, *_] as features,
            "split_by": str() | None,
            "options": dict(),
        } if all(map(_is_column_encoding, [target, *features])):
            return given  # type: ignore[no-any-return]
    raise SettingsError("the encoding is malformed. Get a client from study.client(target)")


def _is_column_encoding(given: object) -> bool:
    match given:
        case {"column": str(), "levels": list(levels)}:
            is_uniform = all(map(is_finite_number, levels)) or all(type(v) is str for v in levels)
            return is_uniform and len(set(levels)) == len(levels) > 0
        case {"column": str(), "centre": centre, "scale": scale}:
            return is_finite_number(centre) and is_finite_number(scale) and scale >= 0
    return False


def names_of(feature: ColumnEncoding) -> list[str]:
    """The names of the features that one column gives."""
    name = feature["column"]
    names = [f"{name}={level}" for level in feature["levels"]] if "levels" in feature else [name]
    return names + [f"{name} is missing"] * bool(feature.get("marks_missing"))


def features_of(rows: Rows, features: Sequence[ColumnEncoding]) -> Array:
    widths = [len(names_of(feature)) for feature in features]
    x = np.zeros((rows.count, sum(widths)), np.float32)
    for feature, part in zip(features, np.split(x, np.cumsum(widths)[:-1], axis=1), strict=True):
        if "levels" in feature:
            codes = codes_of(rows, feature)
            known = np.flatnonzero(codes >= 0)
            part[known, codes[known]] = 1
        else:
            part[:, 0] = _scaled(rows, feature)
        if feature.get("marks_missing"):
            part[:, -1] = ~rows.has_value(feature["column"])
    return x


def labelled_rows(rows: Rows, target: ColumnEncoding) -> Rows:
    """The rows that have a target, less those of a class that is too rare to have been named."""
    name = target["column"]
    if rows.limits.has_privacy_rule:
        _check_all_labelled(rows, target)
        return rows
    if "levels" not in target:
        return rows.complete([name])
    cells, values = cells_of(rows, target)
    codes = _codes(cells, values, target["levels"])
    if np.bincount(cells[codes == UNKNOWN], minlength=1).max() >= rows.limits.min_cell_count:
        raise TableError(
            f"the target {name!r} has a class that is not among {target['levels']!r:.200}. Spell "
            "it as the others do, or list it in `classes`"
        )
    return rows.where(("classes", column_key(name), *target["levels"]), lambda: codes >= 0)


def _check_all_labelled(rows: Rows, target: ColumnEncoding) -> None:
    """Refuse a target for which rows would be left out, since the row count would count them.

    A rare class is refused even if it is listed, or to pass would confirm a guess at its name.
    All causes get the same words.
    """
    name, wanted = target["column"], ""
    is_usable = rows.has_value(name).all()
    if "levels" in target:
        cells, values = cells_of(rows, target)
        is_usable &= (_codes(cells, values, target["levels"]) >= 0).all()
        is_usable &= not rows.limits.is_small(np.bincount(cells[cells >= 0])).any()
        wanted = (
            f", among {target['levels']!r:.200}, and each class at least "
            f"{rows.limits.min_cell_count} rows (the policy's min_cell_count)"
        )
    if not is_usable:
        raise PolicyError(
            "privacy",
            f"every row needs a value of the target {name!r}{wanted}. No row can be left out "
            "here, so the site must save a table without the others",
        )


def targets_of(rows: Rows, target: ColumnEncoding) -> Array:
    """Class numbers shaped `(n,)`, or values shaped `(n, 1)`, for rows from `labelled_rows`."""
    return codes_of(rows, target) if "levels" in target else _scaled(rows, target)[:, None]


def placeholder_targets(count: int, target: ColumnEncoding) -> Array:
    """Targets of the right shape and kind that rest on no row. The greatest class comes first."""
    if "levels" in target:
        return ~np.arange(count) % len(target["levels"])
    return np.full((count, 1), 0.5, np.float32)


def codes_of(rows: Rows, encoding: ColumnEncoding) -> Array:
    """Each row's place in the encoding's levels, or else `NO_VALUE` or `UNKNOWN`."""
    (cells, values), levels = cells_of(rows, encoding), encoding["levels"]
    # A study refuses categories that differ only in letter case, so here they are one.
    spelled = {column_key(str(level)): level for level in levels} | {v: v for v in levels}
    values = [spelled.get(v if v in spelled else column_key(str(v)), v) for v in values]
    return _codes(cells, values, levels)


def _codes(cells: Array, values: list[Any], levels: list[Any]) -> Array:
    places = {level: place for place, level in enumerate(levels)}
    return np.asarray(np.array([*(places.get(v, UNKNOWN) for v in values), NO_VALUE])[cells])


def cells_of(rows: Rows, encoding: ColumnEncoding) -> tuple[Array, list[Any]]:
    """A column of categories: each row's place in a list of values, or -1, and that list."""
    name, levels = encoding["column"], encoding["levels"]
    kind, are_texts = rows.column(name).kind, isinstance(levels[0], str)
    cells, distinct = pd.factorize(rows.frame([name])[name] if are_texts else rows.numbers(name))
    values = distinct.tolist()
    if are_texts and kind in ("number", "date"):
        values = _as_levels(values, kind, levels, rows, name)
    return cells, values


def _as_levels(
    values: list[Any], kind: Literal["number", "date"], levels: list[str], rows: Rows, name: str
) -> list[Any]:
    """A table that has only "1" and "2" of "1", "2" and "3+" reads them as numbers. Undo that."""
    alone = table_of(pd.DataFrame({f"c{place}": [level] for place, level in enumerate(levels)}))
    spellings: dict[Any, list[str]] = {}
    for level, (key, column) in zip(levels, alone.columns.items(), strict=True):
        if column.kind == kind:
            spellings.setdefault(alone.frame([key]).iloc[0, 0], []).append(level)
    if not spellings or any(len(alike) > 1 for alike in spellings.values()):
        raise TableError(
            f"the column {name!r} must hold text such as {levels[0]!r:.80}, but "
            f"{described(rows.column(name))}"
        )
    return [spellings.get(value, [value])[0] for value in values]


def _scaled(rows: Rows, encoding: ColumnEncoding) -> Array:
    """The column as float32, with 0 for no value. Only float64 can take a large centre off."""
    with np.errstate(over="ignore"):
        values = rows.numbers(encoding["column"]) - encoding["centre"]
        values = values / encoding["scale"] if encoding["scale"] else values.clip(-1, 1)
    # An error for a number that float32 cannot hold would, at chosen scales, tell the maximum.
    return np.asarray(np.nan_to_num(values).clip(-_LARGEST, _LARGEST), np.float32)


def first_difference(before: TableEncoding, after: TableEncoding) -> str | None:
    """In words, why a model that was trained under one encoding does not suit the other."""
    old, new = ([each["target"], *each["features"]] for each in (before, after))
    old_names, new_names = ([column_key(c["column"]) for c in each] for each in (old, new))
    if old_names[0] != new_names[0]:
        return f"its target was {old[0]['column']!r}"
    if old_names != new_names:
        return f"its features were {[each['column'] for each in old[1:]]!r:.300}"
    for one, other in zip(old, new, strict=True):
        if one | {"column": ""} != other | {"column": ""}:
            return f"the column {one['column']!r} had {_told(one)}, and now has {_told(other)}"
    if column_key(before["split_by"] or "") != column_key(after["split_by"] or ""):
        return f"its split_by was {before['split_by']!r}"
    return None


def _told(encoding: ColumnEncoding) -> str:
    missing = " with missing values" * bool(encoding.get("marks_missing"))
    if "levels" in encoding:
        return f"the categories {encoding['levels']!r:.200}{missing}"
    return f"the centre {encoding['centre']} and the scale {encoding['scale']}{missing}"
