"""The fifth of a table's rows that is held out for testing.

A row's side follows from a hash of its own values, so no seed, order or other row changes it.
Stored runs rest on this: any change to the hash would let their test rows into training.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from flox.analysis.rows import Rows
from flox.core.errors import PolicyError, TableError
from flox.core.weights import Array
from flox.study.training.encoding import ColumnEncoding, TableEncoding, cells_of
from flox.tables.table import column_key

_PARTS = np.uint64(5)


def rows_of_split(rows: Rows, encoding: TableEncoding, *, is_test: bool) -> Rows:
    columns, split_by = [encoding["target"], *encoding["features"]], encoding["split_by"]
    if not rows.limits.has_privacy_rule:
        choice = ("split", is_test, json.dumps([columns, split_by]))
        return rows.where(choice, lambda: _are_held_out(rows, columns, split_by) == is_test)
    # The size of each part leaves, so nothing in the encoding may change it.
    if split_by is not None:
        raise PolicyError("privacy", "split_by would make the number of test rows a statistic")
    return rows.where(("split", is_test), lambda: (_parts(rows, _all_cells(rows)) == 0) == is_test)


def _are_held_out(rows: Rows, columns: list[ColumnEncoding], split_by: str | None) -> Array:
    parts = _parts(rows, _encoded_cells(rows, columns))
    if split_by is not None:
        parts = np.where(rows.has_value(split_by), _of_column(rows, split_by) % _PARTS, parts)
    return np.asarray(parts == 0)


def _parts(rows: Rows, columns: Iterable[tuple[str, Array]]) -> Array:
    """Each row's fifth, from the columns' names and the bits of their cells."""
    hashes = np.zeros(rows.count, np.uint64)
    for name, cells in columns:
        hashes += _mixed(cells ^ np.uint64(_of_value(column_key(name))))
    # Equal rows take turns. With few categories and no more, whole groups would go unseen.
    turns = pd.Series(hashes).groupby(hashes, sort=False).cumcount().to_numpy(np.uint64)
    return np.asarray((_mixed(hashes) % _PARTS + turns) % _PARTS)


def _encoded_cells(rows: Rows, columns: list[ColumnEncoding]) -> Iterator[tuple[str, Array]]:
    for column in columns:
        name = column["column"]
        if "levels" in column:
            yield name, _of_values(*cells_of(rows, column))
        else:
            yield name, _of_numbers(rows.numbers(name))


def _all_cells(rows: Rows) -> Iterator[tuple[str, Array]]:
    """Every column that the policy allows and that can be read."""
    for name, kind, _ in rows.columns():
        try:
            cells = _of_numbers(rows.numbers(name)) if kind == "number" else _of_column(rows, name)
        except TableError:
            continue
        yield name, cells


def _of_column(rows: Rows, name: str) -> Array:
    codes, values = pd.factorize(rows.frame([name])[name])
    return _of_values(codes, values.tolist())


def _of_numbers(numbers: Array) -> Array:
    """The bits of each number. Zero and NaN have several forms, and get one."""
    return np.asarray(np.where(np.isnan(numbers), np.inf, numbers + 0.0).view(np.uint64))


def _of_values(codes: Array, values: list[Any]) -> Array:
    return np.asarray(np.array([*map(_of_value, values), 0], np.uint64)[codes])


def _of_value(value: object) -> int:
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _mixed(bits: Array) -> Array:
    """The last step of the SplitMix64 generator, in which each bit changes half of the others."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))
