"""A model's features as a matrix of numbers, with the same columns at every site."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from flox.analysis.base import Ask, Statistic, Sums
from flox.analysis.descriptive.levels import levels_in
from flox.analysis.models.exposure import check_events, check_levels, check_numbers
from flox.analysis.models.outcomes import events_in
from flox.analysis.rows import Rows
from flox.core.errors import StudyError, TableError
from flox.core.weights import Array

#: The numbers in a block of the matrix. Four megabytes stay in the processor's cache.
_BLOCK_CELLS = 2**19
_LEAST_BLOCK_ROWS = 1024


class Feature(TypedDict):
    column: str
    #: None for numbers. The first is the reference, and each other has a column of the matrix.
    levels: list[Any] | None
    #: What is subtracted from each of its columns, so that a large mean costs no precision.
    centres: list[float]


@dataclass(frozen=True)
class ModelColumns(Statistic):
    """The sum of each column of numbers, and the rows at each level of the others."""

    has_optional_keys = True

    columns: Sequence[str]
    #: Those to take as categories, as text always is.
    categorical: Sequence[str]
    #: The one that tells of an event. Unless it is categories, it must hold 0 and 1.
    event: str | None = None
    complete: Sequence[str] = ()

    @property
    def needs(self) -> Sequence[str]:
        return [*self.columns, *self.complete]

    def compute(self, rows: Rows) -> dict[str, float]:
        found: dict[tuple[Any, ...], float] = {(None, "left out"): rows.left_out}
        for name in self.columns:
            if name in self.categorical or rows.column(name).kind == "text":
                counts = check_levels(rows, name)
                found |= {(name, "level", level): count for level, count in counts.items()}
            else:
                if name == self.event:
                    check_events(rows, name, events_in(rows, name, None))
                check_numbers(rows, name)
                found[name, "sum"] = rows.numbers(name).sum()
        return {json.dumps(key): value for key, value in found.items()}


class PooledColumns(NamedTuple):
    """What the first exchange tells of a model's columns, in the rows that have all of them."""

    sums: Sums
    levels: dict[str, list[Any] | None]

    @property
    def left_out(self) -> int:
        return int(self.sums.get(json.dumps([None, "left out"]), 0))

    def mean(self, column: str) -> float:
        return float(self.sums.get(json.dumps([column, "sum"]), 0)) / self.sums.rows

    def share(self, column: str, level: Any) -> float:
        return float(self.sums.get(json.dumps([column, "level", level]), 0)) / self.sums.rows

    def design(self, columns: Sequence[str]) -> tuple[list[Feature], list[str]]:
        """The features and the names of their coefficients, as in a formula of statsmodels."""
        features, names = [], []
        for column in sorted(columns, key=lambda column: self.levels[column] is None):
            if (levels := self.levels[column]) is None:
                centres = [self.mean(column)]
                names.append(column)
            elif len(levels) < 2:
                raise StudyError(f"the feature {column!r} is constant. Leave it out")
            else:
                centres = [self.share(column, level) for level in levels[1:]]
                term = column if self.sums.kind(column) == "text" else f"C({column})"
                names += [f"{term}[T.{level}]" for level in levels[1:]]
            features.append(Feature(column=column, levels=levels, centres=centres))
        return features, names


def pool_columns(
    ask: Ask,
    columns: Sequence[str],
    categorical: Sequence[str],
    event: str | None,
    complete: Sequence[str] = (),
) -> PooledColumns:
    sums = ask(ModelColumns(list(columns), list(categorical), event, list(complete)))
    found = levels_in(sums, categorical, columns)
    return PooledColumns(sums, {name: column.levels for name, column in found.items()})


def width_of(features: Sequence[Feature]) -> int:
    return sum(1 if each["levels"] is None else len(each["levels"]) - 1 for each in features)


def design_blocks(
    rows: Rows, features: Sequence[Feature], *, constant: bool
) -> Iterator[tuple[slice, Array]]:
    """Some rows at a time of the centred matrix, transposed. Each block overwrites the last."""
    codes = [None if each["levels"] is None else _codes(rows, each) for each in features]
    width = constant + width_of(features)
    size = max(_BLOCK_CELLS // width, _LEAST_BLOCK_ROWS)
    buffer = np.ones((width, min(size, rows.count)))
    for start in range(0, rows.count, size):
        span, block, place = slice(start, start + size), buffer[:, : rows.count - start], +constant
        for feature, coded in zip(features, codes, strict=True):
            if coded is None:
                values = rows.numbers(feature["column"], start, start + size)[None]
            else:
                values = coded[span] == np.arange(1, len(feature["levels"] or ()))[:, None]
            centres = np.reshape(feature["centres"], (len(values), 1))
            np.subtract(values, centres, out=block[place : place + len(values)])
            place += len(values)
        yield span, block


def _codes(rows: Rows, feature: Feature) -> Array:
    """Each row's place among the levels of all sites."""
    name, places = feature["column"], {v: n for n, v in enumerate(feature["levels"] or ())}
    if not check_levels(rows, name).keys() <= places.keys():
        raise TableError(f"the column {name!r} has a category that the model lacks")
    codes, levels = rows.categories(name)
    return np.array([places.get(v, 0) for v in levels], np.min_scalar_type(len(places)))[codes]
