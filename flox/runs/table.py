"""A CSV file that grows by rows and by columns, and survives a crash in mid-write."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

from flox.core.atomic import write_atomically, write_file
from flox.core.errors import RunDirectoryError, warn
from flox.runs.cells import TEXT_COLUMNS, Row, from_cell, to_cell

#: Or an endpoint could widen a table without end, by naming its metrics anew in each round.
MAX_COLUMNS = 5_000


class Table:
    """Each row is one line, so a last line with no ending is a torn row, and is ignored."""

    def __init__(self, path: Path, first_columns: Sequence[str]) -> None:
        self.path = path
        self._columns = dict.fromkeys(first_columns)
        self._warned = False

    def rows(self) -> Iterator[Row]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from parse(file)

    def cut_after(self, last_round: int) -> None:
        """Open the table for appending, less any rows of later rounds. Rows start with theirs."""
        if not self.path.exists() or not self.path.stat().st_size:
            self.rewrite([])
        with self.path.open("r+b") as file:
            header = file.readline()
            self._columns, whole = dict.fromkeys(_header(_cells([header]))), len(header)
            if next(iter(self._columns), None) != "round":
                raise self._altered()
            for line in takewhile(_is_whole, file):
                number = line.partition(b",")[0].strip(b'"\r\n')
                if number and not number.isdigit():
                    raise self._altered()
                if int(number or 0) > last_round:
                    break
                whole += len(line)
            file.truncate(whole)

    def rewrite(self, rows: Iterable[Row]) -> None:
        """Replace the content. `rows` may come from this table, and may bring no new column."""
        write_atomically(self.path, self._lines(rows, header=True), durable=True)

    def append(self, rows: Sequence[Row]) -> None:
        """Add rows, and any columns that they bring. Call `cut_after` once before."""
        self._widen(rows)
        write_file(self.path, self._lines(rows), append=True, durable=True)

    def replace_last(self, row: Row) -> None:
        self._widen([row])
        self.rewrite([*list(self.rows())[:-1], row])

    def _altered(self) -> RunDirectoryError:
        return RunDirectoryError(
            f"{self.path} is not as flox wrote it; was it saved by another program? Restore it, "
            "or move it away to go on without its rows"
        )

    def _widen(self, rows: Sequence[Row]) -> None:
        new = {column: None for row in rows for column in row if column not in self._columns}
        room = max(0, MAX_COLUMNS - len(self._columns))
        if len(new) > room and not self._warned:
            self._warned = True
            warn(f"{self.path} has reached {MAX_COLUMNS:,} columns: further ones are left out")
        if new and room:
            self._columns |= dict.fromkeys(islice(new, room))
            self.rewrite(self.rows())

    def _lines(self, rows: Iterable[Row], *, header: bool = False) -> Iterator[bytes]:
        if header:
            yield _line([to_cell(column, text_column=True) for column in self._columns])
        columns = [(column, column in TEXT_COLUMNS) for column in self._columns]
        for row in rows:
            yield _line([to_cell(row.get(column), text_column=text) for column, text in columns])


def write_table(path: Path, rows: Sequence[Row]) -> None:
    Table(path, [column for row in rows for column in row]).rewrite(rows)


def numbered_rows(path: Path) -> list[Row]:
    """The rows of a table that name their round."""
    return [row for row in Table(path, []).rows() if type(row.get("round")) is int]


def parse(lines: Iterable[bytes]) -> Iterator[Row]:
    """Typed rows, each with every column."""
    records = _cells(lines)
    columns = [(column, column in TEXT_COLUMNS) for column in _header(records)]
    for cells in records:
        cells += [""] * (len(columns) - len(cells))
        yield {
            column: from_cell(cell, text_column=text)
            for (column, text), cell in zip(columns, cells, strict=False)
        }


def _header(records: Iterator[list[str]]) -> list[str]:
    return [str(from_cell(cell, text_column=True)) for cell in next(records, [])]


def _cells(lines: Iterable[bytes]) -> Iterator[list[str]]:
    whole = (line.decode("utf-8-sig", "replace") for line in takewhile(_is_whole, lines))
    return filter(any, csv.reader(whole))


def _is_whole(line: bytes) -> bool:
    return line.endswith(b"\n") and b"\0" not in line  # A power cut may leave zeros.


def _line(cells: list[str]) -> bytes:
    line = ",".join(cells)
    if line and '"' not in line and line.count(",") < len(cells):  # Nothing needs quotes.
        return f"{line}\n".encode()
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue().encode()
