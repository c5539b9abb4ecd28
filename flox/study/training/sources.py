"""Where a client's rows come from: an endpoint's table, or a frame or file on this machine."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import numpy as np
import pandas as pd

from flox.analysis.filters import checked_filters
from flox.analysis.limits import Limits
from flox.analysis.rows import Rows
from flox.core.arguments import check_kind
from flox.core.config import Config
from flox.core.errors import SettingsError
from flox.study.training.encoding import ColumnEncoding
from flox.tables.reading import open_table, table_of
from flox.tables.table import MAX_LEVELS, column_key

FrameOrPath: TypeAlias = "pd.DataFrame | str | os.PathLike[str]"

_KEYS = ("table", "sheet", "where", "min_cell_count", "max_categories")
#: The user's own table has nothing to hide from the user.
_NO_LIMITS = Limits(min_cell_count=1, max_categories=MAX_LEVELS)


class TableConfigs(TypedDict):
    """The config keys that choose a study's rows."""

    shared: Config
    #: All those keys, for each endpoint that differs.
    by_endpoint: dict[str, Config]


def table_configs(shared: Config, by_endpoint: Mapping[str, Config]) -> TableConfigs:
    def kept(config: Config) -> Config:
        return {key: config[key] for key in _KEYS if config.get(key) not in (None, [])}

    own = {name: kept(config) for name, config in by_endpoint.items()}
    differing = {name: config for name, config in own.items() if config != kept(shared)}
    return TableConfigs(shared=kept(shared), by_endpoint=differing)


def checked_table_configs(given: Any) -> TableConfigs:
    match given:
        case None:
            return table_configs({}, {})
        case {"shared": dict(shared), "by_endpoint": dict(own)} if all(
            isinstance(config, dict) for config in own.values()
        ):
            return table_configs(shared, own)
    raise SettingsError("tables is malformed. Get a client from study.client(target)")


def config_with(tables: TableConfigs, config: Config) -> Config:
    """The study's keys under those of a task's config. The filters of both apply."""
    study = tables["by_endpoint"].get(config.get("endpoint", ""), tables["shared"])
    given = {key: config[key] for key in (*_KEYS, "path_dir") if config.get(key) is not None}
    filters = checked_filters(study.get("where")) + checked_filters(given.get("where"))
    return study | given | {"where": filters}


def local_rows(
    table: FrameOrPath, sheet: str | None = None, columns: Sequence[ColumnEncoding] = ()
) -> Rows:
    """All rows of a frame or a file. A frame is cut to `columns`, if there are any."""
    kinds = pd.DataFrame | str | os.PathLike
    check_kind("table", table, kinds, "a pandas frame or a file's path", optional=False)
    if not isinstance(table, pd.DataFrame):
        return Rows(open_table(Path(table).expanduser(), sheet=sheet), _NO_LIMITS)
    return _frame_rows(table, columns) if columns else Rows(table_of(table), _NO_LIMITS)


def _frame_rows(frame: pd.DataFrame, columns: Sequence[ColumnEncoding]) -> Rows:
    """A further row keeps a column of text from being read as numbers, whatever rows it has."""
    by_key, count = {column_key(each["column"]): each for each in columns}, len(frame)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    keys = [column_key(str(name)) for name in frame.columns]
    if by_key.keys() <= set(keys):  # Otherwise the error suggests one of the others.
        frame = frame.loc[:, [key in by_key for key in keys]]
    frame = frame.reset_index(drop=True).reindex(range(count + 1))
    for place, (name, cells) in enumerate(list(frame.items())):
        wanted = by_key.get(column_key(str(name)), {}).get("levels", [0])
        if isinstance(wanted[0], str) and any(isinstance(cell, str) for cell in cells):
            frame.isetitem(place, pd.Series([*cells.iloc[:count], "text"], dtype=object))
    return Rows(table_of(frame), _NO_LIMITS).where("given", lambda: np.arange(count + 1) < count)
