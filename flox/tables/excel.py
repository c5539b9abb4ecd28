"""Reading a sheet of an Excel or OpenDocument workbook."""

from __future__ import annotations

import itertools
import os
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from flox.core.disclosure import confidential
from flox.core.errors import TableError
from flox.tables.cells import mixed_cells
from flox.tables.layout import HEAD_LINES, SourceLine, find_header, table_rows
from flox.tables.source import BATCH_CELLS, CellBatch, TableSource, check_size, unreadable
from flox.tables.table import column_key

#: A sheet is held in memory whole, with some 32 bytes for each cell up to its last, even if empty.
MAX_UNPACKED_BYTES = 2**29
MAX_SHEET_CELLS = 30_000_000
_LAST_CELL = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')


def excel_source(file: IO[bytes], label: str, sheet: str | None) -> TableSource:
    try:
        _check_workbook_size(file, label)
        file.seek(0)
        cells = _chosen_sheet(CalamineWorkbook.from_filelike(file), label, sheet)
    except (TableError, MemoryError):
        raise
    except Exception as error:  # A damaged archive raises errors of many kinds.
        cause = "is not a workbook that can be read. It may be damaged, or have a password"
        raise unreadable(label, cause, error) from None
    head = list(itertools.islice(_lines(cells), HEAD_LINES))
    header = find_header(label, head, len(head[0].cells) if head else 0)

    def batches() -> Iterator[CellBatch]:
        rows = (line.cells for line in _lines(cells) if line.number > header.line)
        while batch := list(itertools.islice(rows, BATCH_CELLS // len(header.names))):
            yield [_array(list(column)) for column in zip(*batch, strict=True)]

    return TableSource(
        label,
        header.names,
        lambda: table_rows(label, header.names, batches()),
        may_have_totals=True,
    )


def _check_workbook_size(file: IO[bytes], label: str) -> None:
    advice = "for a workbook. Save it as CSV or Parquet"
    check_size(label, os.fstat(file.fileno()).st_size, MAX_UNPACKED_BYTES, f"bytes {advice}")
    if not zipfile.is_zipfile(file):
        return
    with zipfile.ZipFile(file) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
        check_size(label, size, MAX_UNPACKED_BYTES, f"unpacked bytes {advice}")
        for name in archive.namelist():
            with archive.open(name) as part:
                last = _LAST_CELL.search(part.read(4096))
            if last:
                columns = sum((c - 64) * 26**power for power, c in enumerate(last[1][::-1]))
                check_size(label, columns * int(last[2]), MAX_SHEET_CELLS, f"cells {advice}")


def _chosen_sheet(book: Any, label: str, wanted: str | None) -> Any:
    sheets = [one for one in book.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
    # A sheet may be named after a patient.
    if wanted is not None:
        for one in sheets:
            if column_key(one.name) == column_key(wanted):
                return _sheet(book, one.name)
        names = confidential(f". It has {', '.join(repr(one.name) for one in sheets)}")
        raise TableError(f"{label} has no sheet named {wanted!r}{names}")
    visible = [one.name for one in sheets if one.visible == SheetVisibleEnum.Visible]
    filled = list(itertools.islice(filter(_has_cells, (_sheet(book, one) for one in visible)), 2))
    if not filled:
        raise TableError(f"{label} is empty")
    if len(filled) > 1:
        names = confidential(f" ({', '.join(map(repr, visible))})")
        raise TableError(f"{label} has several sheets{names}. Say which to read, with `sheet`")
    return filled[0]


def _sheet(book: Any, name: str) -> Any:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=False)
    except TypeError:  # Calamine's releases for Python 3.10 lack the argument.
        return book.get_sheet_by_name(name)


def _has_cells(sheet: Any) -> bool:
    return next(_lines(sheet), None) is not None


def _lines(sheet: Any) -> Iterator[SourceLine]:
    for number, cells in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        if any(not isinstance(cell, str) or cell.strip() for cell in cells):
            yield SourceLine(number, cells)


def _array(cells: list[Any]) -> Any:
    if all(type(cell) is float or cell == "" for cell in cells):
        return pa.array([None if cell == "" else cell for cell in cells], pa.float64())
    return mixed_cells(cells)
