"""The table that a task's config names, under the limits of the site."""

from __future__ import annotations

from pathlib import Path

from flox.analysis.filters import checked_filters, filtered
from flox.analysis.limits import limits_for
from flox.analysis.rows import Rows
from flox.client.context import task_or_idle
from flox.core.config import Config
from flox.core.errors import PolicyError, TableError
from flox.datasets.listing import expanded
from flox.tables.reading import open_table


def table_rows(config: Config) -> Rows:
    """The rows of the table that pass the config's filters."""
    task, name = task_or_idle(), config.get("table")
    if not isinstance(name, str) or not name:
        raise TableError("the config's key 'table' must name a file in the endpoint's path_dir")
    path = Path.cwd() / expanded(config.get("path_dir") or "") / expanded(name)
    task.admit_file(path, f"table {name[:500]}")
    limits, filters = limits_for(config, task.table_limits), checked_filters(config.get("where"))
    if limits.suffixes and path.suffix.lower() not in limits.suffixes:
        raise PolicyError("data_roots", f"a table's name must end in {', '.join(limits.suffixes)}")
    if filters and limits.has_privacy_rule:
        raise PolicyError("privacy", "the number of rows that pass a filter would leave exactly")
    if limits.masks_counts and not task.is_in_masked_sum:
        filters = []  # No result leaves, but a refusal would tell of the rows that pass.
    rows = Rows(open_table(path, sheet=config.get("sheet")), limits)
    if limits.is_small(rows.count):
        raise limits.too_few("the table has")
    return filtered(rows, filters)
