"""Finding the table among the lines of a text file or a sheet: its header, and where it ends.

Column names leave the site. So a line is taken as the header only if it cannot well be a record
or a title, and no message quotes a line.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flox.core.errors import TableError
from flox.tables.cells import MISSING_MARKERS, cell_text
from flox.tables.source import MAX_COLUMNS, CellBatch, check_size

#: The header is looked for in, and judged by, this many lines that are not empty.
HEAD_LINES = 200
#: With this many rows, a table in which nothing is a number and nothing repeats is suspect.
_ROWS_TO_JUDGE = 10
#: A number, a date, a time or a truth value, however it is written.
_VALUE = re.compile(r"[\W\d]*\d([eT][\W\d]+)?[\W\d]*Z?|true|false", re.IGNORECASE)


class SourceLine(NamedTuple):
    """A line of a text file, or a row of a sheet, that is not empty."""

    #: Counted from 1, as an editor shows it.
    number: int
    cells: list[Any]


class TableHeader(NamedTuple):
    line: int
    #: One for each column. It is empty where the column has no name.
    names: list[str]


def find_header(label: str, head: Sequence[SourceLine], width: int) -> TableHeader:
    """The first of these lines that names every column. Those above it must be titles."""
    if not head:
        raise TableError(f"{label} is empty")
    check_size(label, width, MAX_COLUMNS, "columns")
    rows = [[cell_text(cell).strip() for cell in line.cells[:width]] for line in head]
    rows = [row + [""] * (width - len(row)) for row in rows]
    filled = [sum(map(bool, row)) for row in rows]
    most = max(filled)
    first = next((place for place in range(width) if any(row[place] for row in rows[1:])), 0)
    # R and pandas leave the column of row names without a name.
    index = next(i for i, row in enumerate(rows) if filled[i] + (not row[first]) >= most)
    for above in reversed(range(index)):
        if head[above + 1].number > head[above].number + 1:
            break  # An empty line sets the rest apart.
        if filled[above] > max(1, most / 2):
            raise TableError(
                f"line {head[above].number} of {label} does not name every column that has "
                "values. Give each a name, or put an empty line between a title and the header"
            )
    names, below, line = rows[index], rows[index + 1 :], head[index].number
    if not below:
        raise TableError(f"{label} has no rows below its header, or has no header")
    # Records whose cells only spaces divide come as one column.
    needs_proof = index > 0 or len(below) >= _ROWS_TO_JUDGE or bool(re.search(r" \d", names[0]))
    if not _is_header(names, below, needs_proof=needs_proof):
        if index > 0 and most == 2:  # What passed for a title may be the only column's name.
            raise TableError(
                f"{label} has one cell in line {head[index - 1].number}, but two values in line "
                f"{line}. If it is a CSV file of one column with decimal commas, put quotes around "
                "each value, or use decimal points. Otherwise put both names above the rows"
            )
        raise TableError(
            f"{label} has no header: line {line} looks like a row of values. Put a line of "
            "column names above the rows. A name should have a letter in it"
        )
    if _is_second_header(below, is_set_apart=head[index + 1].number > line + 1):
        raise TableError(
            f"lines {line} and {head[index + 1].number} of {label} both look like a header, a "
            "title or units. Keep one line of column names"
        )
    return TableHeader(line, names)


def table_rows(label: str, names: list[str], batches: Iterable[CellBatch]) -> Iterator[CellBatch]:
    """The batches without their empty rows. Values with no column, and footers, are refused."""
    first_named = next(place for place, name in enumerate(names) if name)
    unnamed = [place for place, name in enumerate(names) if not name and place != first_named - 1]
    last_row: CellBatch = []
    starts: list[Any] = []
    for batch in batches:
        is_empty = np.full(len(batch[0]), len(names) > 1)
        for cells in batch:
            if is_empty.any():
                is_empty &= _is_blank(cells)
        if is_empty.any():
            batch = [cells.filter(pa.array(~is_empty)) for cells in batch]
        for place in unnamed:
            if not _is_blank(batch[place]).all():
                raise TableError(f"column number {place + 1} of {label} has values but no name")
        if len(batch[0]):
            last_row = [cells[-1:] for cells in batch[first_named:]]
            starts = [*starts, *batch[first_named][-HEAD_LINES:].to_pylist()][-HEAD_LINES:]
            yield batch
    if last_row and _is_footer(last_row, starts):
        raise TableError(f"the last row of {label} looks like a note. Delete it")


def _values(rows: Sequence[list[str]], place: int) -> list[str]:
    return [row[place] for row in rows if row[place] not in MISSING_MARKERS]


def _are_numbers(values: list[str]) -> bool:
    return sum(bool(_VALUE.fullmatch(value)) for value in values) > len(values) / 2


def _shape(text: str) -> str:
    return re.sub(r"\d+", "0", text)


def _is_header(names: list[str], below: Sequence[list[str]], *, needs_proof: bool) -> bool:
    """Whether the line is unlike the rows below it. A word above numbers is the best sign."""
    words_above_numbers = numbers = like_values = unlike_categories = 0
    for place, name in enumerate(names):
        values = _values(below, place)
        if name in MISSING_MARKERS:
            continue
        if _VALUE.fullmatch(name):
            numbers += 1
        elif _shape(name) in map(_shape, values):
            like_values += 1
        elif _are_numbers(values):
            words_above_numbers += 1
        else:
            unlike_categories += len(set(map(_shape, values))) <= len(values) / 2
    if numbers:
        return words_above_numbers > numbers + like_values
    if words_above_numbers or like_values:
        return words_above_numbers > like_values
    return unlike_categories > 0 or not needs_proof


def _is_second_header(rows: Sequence[list[str]], *, is_set_apart: bool) -> bool:
    """Whether the first of these rows has only words, and none that its column has again."""
    above_numbers = False
    for place, cell in enumerate(rows[0]):
        if cell not in MISSING_MARKERS:
            values = _values(rows[1:], place)
            if _VALUE.fullmatch(cell) or _shape(cell) in map(_shape, values):
                return False
            above_numbers |= _are_numbers(values)
    return above_numbers or (is_set_apart and _is_header(rows[0], rows[1:], needs_proof=True))


def _is_blank(cells: Any) -> Any:
    if cells.type == "string":
        cells = pc.equal(pc.utf8_trim_whitespace(cells), "").fill_null(True)
        return np.asarray(cells)
    return np.asarray(cells.is_null())


def _is_footer(row: CellBatch, starts: list[Any]) -> bool:
    """Whether the last row is a remark. `starts` has the last rows' first cells."""
    *above, start = (cell_text(cell).strip() for cell in starts)
    if start in above or not above:
        return False
    is_alone = len(row) > 1 and all(_is_blank(cells)[0] for cells in row[1:])
    return is_alone and start.count(" ") > max(text.count(" ") for text in above)
