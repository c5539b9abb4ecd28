"""The cells of a table as each format hands them over, and the limits that hold for all."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from flox.core.disclosure import confidential
from flox.core.errors import TableError

#: Some rows, as one Arrow array for each column.
CellBatch: TypeAlias = list[Any]

MAX_COLUMNS = 5_000
MAX_ROWS = 100_000_000
#: A batch has about this many cells: few enough for memory, and enough to outweigh the calls.
BATCH_CELLS = 2**19


@dataclass(frozen=True)
class TableSource:
    """The names and the cells of a table, before anything is known of what its columns hold."""

    #: What messages call it: the file's name, without its folder.
    label: str
    #: A column whose name is empty, such as R's row names, is no part of the table.
    names: list[str]
    #: Each call goes through the rows from the start.
    batches: Callable[[], Iterator[CellBatch]]
    #: That of a text file.
    separator: str | None = None
    #: That of a Parquet file.
    schema: Any = None
    #: Whether people may have added a row of totals, as they can to a text file or a sheet.
    may_have_totals: bool = False


def check_size(label: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise TableError(f"{label} is past the limit of {limit:,} {unit}")


def unreadable(label: str, cause: str, error: BaseException) -> TableError:
    """An error of a library's, whose own words may quote a cell and so stay at the site."""
    return TableError(f"{label} {cause}{confidential(f' ({error})')}")
