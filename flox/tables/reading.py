"""Reading a table from a file or a frame."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from flox.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd


def open_table(path: Path, *, sheet: str | None = None) -> Table:
    """The table in that file, or a `TableError`. A worker parses it again only once it changes."""
    import pandas as pd

    with path.open("rb") as file:
        return Table(pd.read_csv(file, float_precision="round_trip"), str(path.stat().st_mtime_ns))


def table_of(frame: pd.DataFrame) -> Table:
    """A frame as the table that it would be if it were saved and read."""
    return Table(frame)
