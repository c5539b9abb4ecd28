"""Reading CSV and TSV files."""

from __future__ import annotations

import csv
import io
import itertools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import clevercsv
import pyarrow as pa
import pyarrow.csv

from flox.core.errors import TableError
from flox.tables.layout import HEAD_LINES, SourceLine, find_header, table_rows
from flox.tables.source import BATCH_CELLS, CellBatch, TableSource, check_size, unreadable

MAX_LINE_CHARACTERS = 2**20
_SEPARATORS = (",", ";", "\t", "|")
#: Python's reader takes the smaller files, which people edit: it is strict about quotes, and
#: allows a space before one. Arrow's is several times as fast.
_ARROW_FROM_BYTES = 2**22
_BLOCK_CHARACTERS = 2**23
#: The separator is found from this much at the start, and from at most this much of each line.
_SAMPLE_CHARACTERS = 2**14
_SAMPLE_LINE_CHARACTERS = 2**12
#: A block grows by at most this many lines so as not to end inside a quoted cell.
_MAX_LINES_IN_CELL = 1_000
#: While it detects, CleverCSV changes a limit that holds for the whole process.
_detecting = threading.Lock()


def delimited_source(file: IO[bytes], label: str) -> TableSource:
    reader = _DelimitedReader(file, label)
    return TableSource(
        label,
        reader.header.names,
        lambda: table_rows(label, reader.header.names, reader.batches()),
        separator=reader.separator,
        may_have_totals=True,
    )


def _separator(sample: str) -> str:
    """CleverCSV finds it. DuckDB and pandas are misled by titles and decimal commas."""
    with _detecting:
        dialect = clevercsv.Detector().detect(sample, delimiters=_SEPARATORS)
    return str(dialect.delimiter) if dialect and dialect.delimiter else ","


class _TextView(io.TextIOWrapper):
    """The text of a binary file, which is left open for its owner to close."""

    def close(self) -> None:
        pass


class _DelimitedReader:
    def __init__(self, file: IO[bytes], label: str) -> None:
        self._label = label
        self._text = _TextView(file, "utf-8-sig", newline="")
        with self._from_start():
            sample = "".join(self._sample_lines())
        if "\0" in sample:
            raise self._not_text()
        self.separator = _separator(sample)
        self._has_spaced_quotes = f'{self.separator} "' in sample
        self._is_large = os.fstat(file.fileno()).st_size >= _ARROW_FROM_BYTES
        with self._from_start():
            filled = (line for line in self._lines() if line.cells != [""])
            head = list(itertools.islice(filled, HEAD_LINES))
        lengths = Counter(len(line.cells) for line in head[len(head) // 2 :])
        self._width = max(lengths, key=lambda length: (lengths[length], length), default=0)
        if (self.separator == "\t" or sample.startswith('"')) and self._has_row_names(head):
            head[0].cells.insert(0, "")
        self.header = find_header(label, head, self._width)
        names = next(line for line in head if line.number == self.header.line)
        if any(map(str.strip, names.cells[self._width :])):
            raise TableError(
                f"the header in line {names.number} of {label} has more cells than the rows"
            )

    def batches(self) -> Iterator[CellBatch]:
        with self._from_start():
            lines = self._lines()
            next(line for line in lines if line.number == self.header.line)
            if self._is_large and self._width > 1 and not self._has_spaced_quotes:
                yield from self._arrow_batches()
                return
            if self._width > 1:
                lines = (line for line in lines if line.cells != [""])
            rows = map(self._checked_cells, lines)
            while batch := list(itertools.islice(rows, BATCH_CELLS // self._width)):
                yield [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]

    @contextmanager
    def _from_start(self) -> Iterator[None]:
        self._text.seek(0)
        try:
            yield
        except UnicodeDecodeError:
            raise self._not_text() from None

    def _next_line(self) -> str:
        line = self._text.readline(MAX_LINE_CHARACTERS + 1)
        check_size(self._label, len(line), MAX_LINE_CHARACTERS, "characters in a line")
        return line

    def _sample_lines(self) -> Iterator[str]:
        length = 0
        for count, line in enumerate(iter(self._next_line, "")):
            yield (
                line
                if len(line) <= _SAMPLE_LINE_CHARACTERS
                else line[:_SAMPLE_LINE_CHARACTERS] + "\n"
            )
            length += len(line)
            if length > _SAMPLE_CHARACTERS and count >= 5:
                return

    def _lines(self) -> Iterator[SourceLine]:
        reader = csv.reader(
            iter(self._next_line, ""),
            delimiter=self.separator,
            skipinitialspace=self._has_spaced_quotes,
            strict=True,
        )
        number = 1
        try:
            for cells in reader:
                # A pair of quotes alone is how a file of one column says that a value is missing.
                if any(map(str.strip, cells)) or cells == [""]:
                    yield SourceLine(number, cells)
                number = reader.line_num + 1
        except csv.Error as error:
            cause = f"has a stray or unclosed quote, or an overlong cell, from line {number}"
            raise unreadable(self._label, cause, error) from None

    def _has_row_names(self, head: list[SourceLine]) -> bool:
        """Whether the header lacks the first cell, as R's `write.table` leaves it."""
        rows = [line.cells for line in head[1:]]
        return (
            self._width > 2
            and len(head) > 1
            and len(head[0].cells) == self._width - 1
            and len({cells[0] for cells in rows}) == len(rows)
            and any(cells[-1].strip() for cells in rows)
        )

    def _checked_cells(self, line: SourceLine) -> list[Any]:
        if len(line.cells) != self._width:
            raise self._ragged(line.number, len(line.cells))
        return line.cells

    def _arrow_batches(self) -> Iterator[CellBatch]:
        line = self.header.line + 1
        while block := self._text.read(_BLOCK_CHARACTERS):
            pieces = [block, self._next_line()]
            quotes = block.count('"') + pieces[-1].count('"')
            while quotes % 2 and pieces[-1] and len(pieces) < _MAX_LINES_IN_CELL:
                pieces.append(self._next_line())
                quotes += pieces[-1].count('"')
            yield self._parse_block(pieces, line)
            line += sum(piece.count("\n") for piece in pieces)

    def _parse_block(self, pieces: list[str], first_line: int) -> CellBatch:
        ragged: list[TableError] = []

        def on_ragged_row(row: Any) -> str:
            if not row.text.replace(self.separator, "").strip():
                return "skip"
            ragged.append(self._ragged(first_line + row.number - 1, row.actual_columns))
            return "error"

        # An unclosed quote would silently take in all that follows, and so this empty row too.
        content = "".join([*pieces, "\n", self.separator * (self._width - 1), "\n"]).encode()
        names = [str(place) for place in range(self._width)]
        try:
            block = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_ragged_row,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            cause = f"cannot be parsed after line {first_line}"
            raise (ragged[0] if ragged else unreadable(self._label, cause, error)) from None
        if block[-1][-1].is_valid:
            line = first_line + len(block) - 1
            raise TableError(f"{self._label} has a stray or unclosed quote, from line {line}")
        # With the empty rows at the end, each column would have to be copied without them.
        rows = len(block) - 1
        rows -= not any(cells[rows - 1].is_valid for cells in block.columns)
        return [cells.combine_chunks()[:rows] for cells in block.columns]

    def _ragged(self, line: int, cells: int) -> TableError:
        return TableError(
            f"line {line} of {self._label} does not have as many cells as the other rows: "
            f"{cells}, and not {self._width}. Delete notes below the table, and put quotes around "
            "a cell that holds the separator"
            + ", such as a number with a decimal comma"
            * (self.separator == ",")
        )

    def _not_text(self) -> TableError:
        return TableError(
            f"{self._label} is not UTF-8 text, Parquet or Excel. Another encoding cannot be told "
            'for sure, so save it as "CSV UTF-8" or as a workbook'
        )
