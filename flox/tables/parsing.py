"""Turning the cells of a source into a table."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace

from flox.core.errors import TableError
from flox.tables.columns import ColumnParser
from flox.tables.source import MAX_COLUMNS, MAX_ROWS, TableSource, check_size
from flox.tables.storage import CellStore
from flox.tables.summaries import EdgeRows, refuse_summaries
from flox.tables.table import Table, column_key


def parse(source: TableSource, version: str = "") -> Table:
    _check_names(source)
    store, edges = CellStore(), EdgeRows()
    parsers = {place: ColumnParser(name, store) for place, name in enumerate(source.names) if name}
    try:
        _fill(replace(source, batches=lambda: edges.watch(source.batches())), parsers)
        _fill(source, _settle_marks(source, parsers))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else "input or output failed"
        raise TableError(
            f"{source.label} could not be read and kept: {cause}. A large table needs 8 bytes "
            "for each cell in the folder for temporary files, which TMPDIR sets"
        ) from None
    table = Table([parser.finish(source.label) for parser in parsers.values()], store, version)
    if source.may_have_totals:
        refuse_summaries(source.label, table, edges, parsers)
        _refuse_totals(source.label, parsers.values())
    return table


def _check_names(source: TableSource) -> None:
    check_size(source.label, len(source.names), MAX_COLUMNS, "columns")
    seen: dict[str, int] = {}
    for number, name in enumerate(source.names, 1):
        # The name is left out, since a policy's `columns` may hide it.
        if name and (first := seen.setdefault(column_key(name), number)) != number:
            raise TableError(
                f"columns number {first} and {number} of {source.label} have the same name, apart "
                "from letter case and spaces. Rename one"
            )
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
    # Files with semicolons come from where a point groups thousands, and a comma does not.
    is_point_decimal = proven == {"."} or not (proven or source.separator == ";")
    is_settled = {".": is_point_decimal, ",": proven == {"."} and source.separator != ";"}
    again = {}
    for place, parser in parsers.items():
        if parser.ambiguous_marks == {","} and proven == {","}:
            parser.restart(",")
            parser.is_mark_proven = True
            again[place] = parser
        elif all(is_settled[mark] for mark in parser.ambiguous_marks):
            parser.ambiguous_marks.clear()
    return again


def _refuse_totals(label: str, parsers: Collection[ColumnParser]) -> None:
    verdicts = [parser.ends_in_its_sum() for parser in parsers]
    if verdicts.count(True) > verdicts.count(False):
        raise TableError(f"the last row of {label} holds the sums of the rows above. Delete it")
