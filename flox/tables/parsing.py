"""Turning the cells of a source into a table."""

from __future__ import annotations

import os
from collections.abc import Collection

from flox.core.errors import TableError
from flox.tables.columns import ColumnParser
from flox.tables.source import MAX_COLUMNS, MAX_ROWS, TableSource, check_size
from flox.tables.storage import CellStore
from flox.tables.table import Table, column_key


def parse(source: TableSource, version: str = "") -> Table:
    _check_names(source)
    store = CellStore()
    parsers = {place: ColumnParser(name, store) for place, name in enumerate(source.names) if name}
    try:
        _fill(source, parsers)
        _fill(source, _settle_marks(source, parsers))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else "input or output failed"
        raise TableError(
            f"{source.label} could not be read and kept: {cause}. A large table needs 8 bytes "
            "for each cell in the folder for temporary files, which TMPDIR sets"
        ) from None
    if source.may_have_totals:
        _refuse_totals(source.label, parsers.values())
    return Table([parser.finish(source.label) for parser in parsers.values()], store, version)


def _check_names(source: TableSource) -> None:
    check_size(source.label, len(source.names), MAX_COLUMNS, "columns")
    seen = set()
    for name in filter(None, source.names):
        if (key := column_key(name)) in seen:
            raise TableError(
                f"{source.label} has two columns named {name!r}, apart from letter case and "
                "spaces. Rename one"
            )
        seen.add(key)
    if not seen:
        raise TableError(f"{source.label} has no columns")


def _fill(source: TableSource, parsers: dict[int, ColumnParser]) -> None:
    """Give the parsers their cells, and again to each that had to change how it reads them."""
    while parsers:
        rows = 0
        for batch in source.batches():
            rows += len(batch[0])
            check_size(source.label, rows, MAX_ROWS, "rows")
            for place, parser in parsers.items() if len(batch[0]) else ():
                parser.add(batch[place])
        parsers = {place: parser for place, parser in parsers.items() if parser.is_stale}
        for parser in parsers.values():
            parser.restart(parser.reading)


def _settle_marks(source: TableSource, parsers: dict[int, ColumnParser]) -> dict[int, ColumnParser]:
    """Decide columns of numbers such as 1,234 by the other columns. Returns those to read again."""
    proven = {parser.reading for parser in parsers.values() if parser.is_mark_proven}
    if source.separator == "," and "." in proven:
        proven = {"."}  # A cell such as "1,2" is no reason to doubt the usual format.
    # Files with semicolons come from where a point groups thousands.
    is_point_decimal = proven == {"."} or not (proven or source.separator == ";")
    again = {}
    for place, parser in parsers.items():
        if parser.ambiguous_marks == {","} and proven == {","}:
            parser.restart(",")
            parser.is_mark_proven = True
            again[place] = parser
        elif proven == {"."} or (parser.ambiguous_marks == {"."} and is_point_decimal):
            parser.ambiguous_marks.clear()
    return again


def _refuse_totals(label: str, parsers: Collection[ColumnParser]) -> None:
    verdicts = [parser.ends_in_its_sum() for parser in parsers]
    if verdicts.count(True) > verdicts.count(False):
        raise TableError(f"the last row of {label} holds the sums of the rows above. Delete it")
