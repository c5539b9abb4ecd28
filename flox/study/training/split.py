"""The fifth of a table's rows that is held out for testing.

A row's side follows from a hash of its own values, so no seed, order or other row changes it.
Stored runs rest on this: any change to the hash would let their test rows into training.
"""

from __future__ import annotations

import hashlib
import json
from typing import Any

import numpy as np
import pandas as pd

from flox.analysis.limits import MAX_CATEGORIES
from flox.analysis.rows import Rows
from flox.core.errors import PolicyError
from flox.core.weights import Array
from flox.study.training.encoding import ColumnEncoding, TableEncoding, cells_of
from flox.tables.table import column_key

_PARTS = np.uint64(5)


def rows_of_split(rows: Rows, encoding: TableEncoding, *, is_test: bool) -> Rows:
    columns, split_by = [encoding["target"], *encoding["features"]], encoding["split_by"]
    choice = ("split", is_test, json.dumps([columns, split_by]))
    return rows.where(choice, lambda: _are_held_out(rows, columns, split_by) == is_test)


def _are_held_out(rows: Rows, columns: list[ColumnEncoding], split_by: str | None) -> Array:
    hashes = np.zeros(rows.count, np.uint64)
    for column in columns:
        if "levels" in column:
            cells = _of_values(*cells_of(rows, column))
        else:
            cells = _of_numbers(rows.numbers(column["column"]))
        hashes += _mixed(cells ^ np.uint64(_of_value(column_key(column["column"]))))
    # Equal rows take turns. With few categories and no more, whole groups would go unseen.
    turns = pd.Series(hashes).groupby(hashes, sort=False).cumcount().to_numpy(np.uint64)
    parts = (_mixed(hashes) % _PARTS + turns) % _PARTS
    if split_by is not None:
        codes, values = pd.factorize(rows.frame([split_by])[split_by])
        if len(values) <= MAX_CATEGORIES and not rows.limits.allows_filters:
            raise PolicyError(
                "privacy",
                f"split_by needs a column with over {MAX_CATEGORIES} values, or the number of test "
                "rows would count a category",
            )
        parts = np.where(codes < 0, parts, _of_values(codes, values.tolist()) % _PARTS)
    return np.asarray(parts == 0)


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
