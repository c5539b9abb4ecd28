"""Cutting one table into a folder for each endpoint, with its cells as they are."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from flox.core.errors import DataError, SettingsError, TableError, suggest
from flox.core.weights import Array
from flox.datasets.partitions import partition
from flox.datasets.splitting import TEST_FOLDER, staged_split
from flox.tables.reading import open_table, opened, source_of
from flox.tables.source import CellBatch, TableSource
from flox.tables.table import MAX_LEVELS, Categories, Table, column_key

#: A process may have as few as 256 files open, so more folders than this take several passes.
_FILES_AT_ONCE = 200
#: Even with four bytes for each, a folder's name stays within the usual 255.
_MAX_NAME_CHARACTERS = 50


def split_table(
    path: Path,
    output: Path,
    *,
    by: str | None = None,
    target: str | None = None,
    sheet: str | None = None,
    **options: Any,
) -> dict[Path, int]:
    """Write each endpoint's rows, and return the new files with their numbers of rows.

    Args:
        path: The table. The new files have its name and format, but a workbook's are CSV.
        output: Where the folders go. One that holds an earlier split is refused.
        by: The column that says which site a row is from. Each value gets a folder.
        target: Without `by`, the column of classes for the methods "dirichlet" and "shards".
        sheet: The sheet of a workbook that has several.
        options: Without `by`, the arguments of `flox.datasets.split`.
    """
    table = open_table(path, sheet=sheet)
    if not table.rows:
        raise TableError(f"{path.name} has no rows")
    if by is None:
        folders, owners = _random_shares(table, target, options)
    else:
        owners, levels = _categories(table, by)
        folders = _folder_names(levels)
    with opened(path) as file:
        source = source_of(file, path.name, sheet)
        name = path.name if source.separator or source.schema else f"{path.stem}.csv"
        with staged_split(output, r"site-.+", with_test=TEST_FOLDER in folders) as staging:
            for first in range(0, len(folders), _FILES_AT_ONCE):
                files = [staging / one / name for one in folders[first : first + _FILES_AT_ONCE]]
                _write(source, files, owners - first)
            if open_table(path, sheet=sheet).version != table.version:
                raise DataError(f"{path} changed while it was split")
    sizes = np.bincount(owners).tolist()
    return {output / folder / name: rows for folder, rows in zip(folders, sizes, strict=True)}


def _categories(table: Table, name: str) -> Categories:
    if (key := column_key(name)) not in table.columns:
        raise TableError(f"the table has no column {name!r}. {suggest(key, list(table.columns))}")
    if (categories := table.categories(key)) is None:
        raise TableError(f"the column {name!r} has more than {MAX_LEVELS:,} different values")
    if missing := int((categories.codes < 0).sum()):
        raise TableError(
            f"the column {name!r} has no value in {missing:,} of {table.rows:,} rows. "
            "Give those rows a value, or delete them"
        )
    return categories


def _random_shares(
    table: Table, target: str | None, options: dict[str, Any]
) -> tuple[list[str], Array]:
    """The folders' names, and for each row the place of its folder among them."""
    if (target is None) != (options.get("method", "iid") == "iid"):
        raise SettingsError("the methods dirichlet and shards, and only they, need --target")
    labels = np.zeros(table.rows) if target is None else _categories(table, target).codes
    shares = partition(labels, **options)
    owners = np.full(table.rows, len(shares.endpoints))
    for place, rows in enumerate(shares.endpoints):
        owners[rows] = place
    folders = [f"site-{place}" for place in range(len(shares.endpoints))]
    return folders + [TEST_FOLDER] * bool(len(shares.test)), owners


def _folder_names(levels: list[str] | list[float]) -> list[str]:
    """A name for each value that is safe in a path, and differs even where case is ignored."""
    names: dict[str, str] = {}
    for level in levels:
        words = re.sub(r"[^\w-]+", "_", str(level))[:_MAX_NAME_CHARACTERS]
        name, count = f"site-{words}", 1
        while column_key(name) in names:
            count += 1
            name = f"site-{words}-{count}"
        names[column_key(name)] = name
    return list(names.values())


def _write(source: TableSource, files: list[Path], owners: Array) -> None:
    with ExitStack() as stack:
        writers = [stack.enter_context(_writer(source, file)) for file in files]
        start = 0
        for batch in source.batches():
            batch_owners, start = owners[start : start + len(batch[0])], start + len(batch[0])
            for place, write in enumerate(writers):
                if len(rows := np.flatnonzero(batch_owners == place)):
                    write([cells.take(rows) for cells in batch])


@contextmanager
def _writer(source: TableSource, path: Path) -> Iterator[Callable[[CellBatch], None]]:
    import pyarrow.parquet

    from flox.tables.cells import cell_text

    path.parent.mkdir()
    if source.schema is not None:
        with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, source.schema) as parquet:
            yield lambda batch: parquet.write(pyarrow.record_batch(batch, schema=source.schema))
        return
    with path.open("w", encoding="utf-8", newline="") as text:
        lines = csv.writer(text, delimiter=source.separator or ",")
        lines.writerow(source.names)
        yield lambda batch: lines.writerows(
            zip(*(map(cell_text, cells.to_pylist()) for cells in batch), strict=True)
        )
