"""The table that a task's config names, under the limits of the site."""

from __future__ import annotations

from pathlib import Path

from flox.analysis.filters import checked_filters, filtered
from flox.analysis.limits import limits_for
from flox.analysis.rows import Rows
from flox.client.context import task_or_idle
from flox.core.config import Config
from flox.core.errors import TableError
from flox.datasets.listing import expanded
from flox.tables.reading import open_table


def table_rows(config: Config) -> Rows:
    """The rows of the table that pass the config's filters."""
    task, name = task_or_idle(), config.get("table")
    if not isinstance(name, str) or not name:
        raise TableError("the config's key 'table' must name a file in the endpoint's path_dir")
    path = Path.cwd() / expanded(config.get("path_dir") or "") / expanded(name)
    task.admit_file(path, f"table {name[:500]}")
    table = open_table(path, sheet=config.get("sheet"))
    rows = Rows(table, limits_for(config, task.table_limits))
    return filtered(rows, checked_filters(config.get("where")))
