"""A parsed table, from which statistics take one column, or some rows of it, at a time."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from flox.core.weights import Array

if TYPE_CHECKING:
    import pandas as pd

#: True and false count as the numbers 1 and 0. A column with no value at all is "empty".
Kind: TypeAlias = Literal["number", "text", "date", "empty"]
#: A column with more different values than this cannot be taken as categories.
MAX_LEVELS = 10_000


class Column(NamedTuple):
    #: As this table spells it.
    name: str
    kind: Kind
    #: Whether it is text only because a few of its cells are not numbers.
    is_mostly_numbers: bool = False


class Categories(NamedTuple):
    #: For each row, its place in `levels`, or -1 if it has no value.
    codes: Array
    #: In sorted order. A whole number is an int, and a date is ISO text.
    levels: list[str] | list[float]


def column_key(name: str) -> str:
    """What the spellings of one column's name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Table:
    """Its methods take a key of `columns`."""

    def __init__(self, frame: pd.DataFrame, version: str = "") -> None:
        self._frame = frame.rename(columns=column_key)
        self.rows = len(frame)
        #: It differs once the file has changed.
        self.version = version
        self.columns = {column_key(n): Column(n, _kind(frame[n])) for n in frame.columns}
        #: For small results that are costly, and that the next task will need again.
        self.memo: dict[Any, Any] = {}

    def numbers(self, key: str, start: int = 0, stop: int | None = None) -> Array:
        """Those rows of a column of numbers, as float64 with NaN for no value. Do not change it."""
        return np.asarray(self._frame[key].iloc[start:stop], float)

    def has_value(self, key: str) -> Array:
        return np.asarray(self._frame[key].notna())

    def categories(self, key: str) -> Categories | None:
        """A column of any kind as categories. None if it has more than `MAX_LEVELS`."""
        codes, levels = self._frame[key].factorize(sort=True)
        plain: Any = [v if isinstance(v, str) or v % 1 else int(v) for v in levels.tolist()]
        return Categories(codes.astype(np.int32), plain) if len(plain) <= MAX_LEVELS else None

    def frame(self, keys: Sequence[str]) -> pd.DataFrame:
        """A new frame of these columns, under their keys."""
        return self._frame[list(keys)].copy()


def _kind(cells: pd.Series) -> Kind:
    return "empty" if cells.isna().all() else "number" if cells.dtype.kind in "biuf" else "text"
