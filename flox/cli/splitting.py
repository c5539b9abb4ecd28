"""`flox split`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from flox.core.errors import ArrayError, DataError
from flox.datasets import split
from flox.datasets.formats import file_format
from flox.datasets.listing import not_a_file
from flox.datasets.reading import LoadedData, load_arrays
from flox.display.wording import counted
from flox.tables.splitting import split_table

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods")
_TABLE_OPTIONS = {"by", "target", "sheet"}


def split_files(x: Path, y: Path | None, output_dir: Path, **options: Any) -> Iterator[str]:
    """Split the data, and tell what each folder got. `options` has those that the user gave."""
    if "by" in options and (others := sorted(options.keys() - {"by", "sheet"})):
        flag = others[0].replace("_", "-")
        raise click.UsageError(f"--by says where each row goes, so leave out --{flag}.")
    if not options.keys() & {"by", "endpoints"}:
        raise click.UsageError("Missing option '--endpoints', or '--by' for a table.")
    if x.suffix.lower() not in _TABLE_SUFFIXES and not options.keys() & _TABLE_OPTIONS:
        yield from _split_arrays(x, y, output_dir, options)
        return
    if y is not None or x.suffix.lower() in (".npy", ".npz"):
        raise DataError("a table is split from one file, and only a table has columns or sheets")
    for file, rows in split_table(x.expanduser(), output_dir.expanduser(), **options).items():
        yield f"{file}: {counted(rows, 'row')}"


def _split_arrays(
    x: Path, y: Path | None, output_dir: Path, options: dict[str, Any]
) -> Iterator[str]:
    data = _load(x.expanduser(), y and y.expanduser())
    try:
        folders = split(data.x, data.y, output_dir, **options)
    except ArrayError as error:
        raise DataError(error.describe(data.sources[error.part])) from None
    left = len(data.y)
    for folder in folders:
        rows = len(_load(folder, None).y)
        left -= rows
        yield f"{folder}: {counted(rows, 'row')}"
    if left:
        yield f"{output_dir / 'test'}: {counted(left, 'row')}"


def _load(x: Path, y: Path | None) -> LoadedData:
    if x.is_dir() and y is None:
        return load_arrays(x, "x_train.npy", "y_train.npy", split="train")
    if y is None and x.is_file() and file_format(x) == "npy":
        raise DataError(f"{x} holds one array. Name the file of labels after it")
    for path in (x, y or x):
        if not path.is_file():
            raise not_a_file(path.absolute(), "")
    return load_arrays(".", x, y or x, split="train")
