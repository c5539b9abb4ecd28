"""Finding rows such as "Total" or "Mean" that people add above or below a table's records.

The word alone proves nothing, since Max is also a name, SD a state and Total a kind of surgery.
So it must occur only once in its column, and something else must set the row apart.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from flox.core.errors import TableError
from flox.core.weights import Array
from flox.tables.cells import as_text, plain
from flox.tables.source import CellBatch
from flox.tables.table import Table

#: Summaries are looked for in this many rows at each end. pandas' `describe` makes eight.
_SUSPECT_ROWS = 10
#: They are compared with this many rows at each end.
_SAMPLE_ROWS = 200
#: Numbers prove a summary if a record would have them at most this often.
_MAX_CHANCE = 0.05
_STATISTICS: dict[str, Callable[[Array], Any]] = {
    "(grand |sub ?)?totals?|totale|totaal|sum|summe|somme|suma|(ins)?gesamt": np.sum,
    "mean|average|avg|mittelwert|durchschnitt|moyenne|media|promedio|gemiddelde": np.mean,
    "median|m[eé]diane|mediana": np.median,
    "min|minimum": np.min,
    "max|maximum": np.max,
    "sd|std|std? ?dev|standard deviation|standardabweichung": partial(np.std, ddof=1),
    "n|count|anzahl": len,
}
#: These may stand among names or abbreviations, which no other of the words does.
_MAY_BE_NAME = re.compile(r".{1,3}|mean|media|suma|somme|count")


class EdgeRows:
    """The first and the last rows of a table, kept as its batches pass."""

    def __init__(self) -> None:
        self._first: list[CellBatch] = []
        self._last: list[CellBatch] = []

    def watch(self, batches: Iterable[CellBatch]) -> Iterator[CellBatch]:
        self._first, self._last = [], []
        for batch in batches:
            room = _SAMPLE_ROWS - _count(self._first)
            if room:
                self._first.append([cells[:room] for cells in batch])
            if len(batch[0]) > room:
                self._last.append([cells[room:][-_SAMPLE_ROWS:] for cells in batch])
            while _count(self._last[1:]) >= _SAMPLE_ROWS:
                del self._last[0]
            yield batch

    def texts(self, place: int) -> list[str]:
        """Those rows' cells in one column. A cell with no value is empty."""
        pieces = (as_text(plain(batch[place])) for batch in self._first + self._last)
        return [text or "" for piece in pieces for text in piece.to_pylist()]


def refuse_summaries(label: str, table: Table, edges: EdgeRows, places: Iterable[int]) -> None:
    """`places` has the place of each of the table's columns in the batches."""
    columns = {
        key: edges.texts(place)
        for (key, column), place in zip(table.columns.items(), places, strict=True)
        if column.kind in ("text", "date")
    }
    suspects = dict(_suspects(columns))
    for row, key in suspects.items():
        word = _word(columns[key][row])
        if _is_unlike_records(columns, row, key, suspects) or _has_statistics(
            table, row, word, suspects
        ):
            raise TableError(
                f"one of the {'last' if row < 0 else 'first'} rows of {label} looks like a total, "
                "a mean or another summary of the others. Delete such rows"
            )


def _count(batches: list[CellBatch]) -> int:
    return sum(len(batch[0]) for batch in batches)


def _word(text: str) -> str:
    """A label such as "Total (n=60):" without its remark and punctuation."""
    return " ".join(re.findall(r"\w+", text.partition("(")[0].casefold()))


def _statistic(word: str) -> Callable[[Array], Any] | None:
    return next((one for words, one in _STATISTICS.items() if re.fullmatch(words, word)), None)


def _suspects(columns: dict[str, list[str]]) -> Iterator[tuple[int, str]]:
    """Each row whose first text names a statistic, with that column. The last row is -1."""
    count = len(next(iter(columns.values()), ()))
    first, last = min(_SUSPECT_ROWS, count // 2), min(_SUSPECT_ROWS, count - count // 2)
    for row in range(-last, first):
        key = next((key for key, texts in columns.items() if texts[row]), None)
        if key is None or not _statistic(word := _word(columns[key][row])):
            continue
        if list(map(_word, columns[key])).count(word) == 1:
            yield row, key


def _is_unlike_records(
    columns: dict[str, list[str]], row: int, key: str, suspects: Iterable[int]
) -> bool:
    """Whether the row's word is out of place in its column, or it lacks what all records have."""
    records = {name: np.delete(np.array(one, object), [*suspects]) for name, one in columns.items()}
    if not (others := [text for text in records[key] if text]):
        return False
    if not any(re.search(r"[^\W\d]", text) for text in others):
        return True  # It stands among numbers or dates.
    are_ids = all(re.search(r"\d", text) for text in others)
    if len(set(others)) > max(2, len(others) / 2) and (
        are_ids or not _MAY_BE_NAME.fullmatch(_word(columns[key][row]))
    ):
        return True
    filled = [name for name, texts in records.items() if name != key and all(texts)]
    return bool(filled) and not any(columns[name][row] for name in filled)


def _has_statistics(table: Table, row: int, word: str, suspects: Iterable[int]) -> bool:
    """Whether most of the row's numbers are that statistic of the records, and not by chance."""
    statistic, agreements, chance = _statistic(word), [], 1.0
    for key in table.columns:
        try:
            values = table.numbers(key)
        except TableError:
            continue
        value, others = float(values[row]), np.delete(values, [*suspects])
        others = others[others == others]
        if statistic and value == value and len(others) > 2:
            decimals = next((count for count in range(9) if round(value, count) == value), 9)
            rounding = 0.5001 * 10.0**-decimals + 1e-9 * abs(value)
            with np.errstate(all="ignore"):
                agreements.append(bool(abs(statistic(others) - value) <= rounding))
                if agreements[-1]:
                    chance *= np.mean(abs(others - value) <= rounding)
    return sum(agreements) > len(agreements) / 2 and chance <= _MAX_CHANCE
