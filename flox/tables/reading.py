"""Reading a table from a file or a frame."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from flox.core.errors import MissingExtraError, TableError
from flox.tables.cache import TableCache
from flox.tables.source import TableSource, check_size
from flox.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd

MAX_FILE_BYTES = 2**35
_PARQUET_STARTS = (b"PAR1", b"PARE")
#: A zip archive, or Office's older container.
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

_cache = TableCache()


def open_table(path: Path, *, sheet: str | None = None) -> Table:
    """The table in that file, or a `TableError`. A worker parses it again only once it changes."""
    # The file is opened even if its table is at hand, for a site's policy and audit log to see.
    with opened(path) as file:
        version = _settled_version(file)
        key = (os.path.abspath(path), sheet)  # noqa: PTH100  (it need not touch the disk)
        return _cache.get(key, version, lambda: _parsed(file, path.name, sheet, version))


def table_of(frame: pd.DataFrame) -> Table:
    """A frame as the table that it would be if it were saved and read. It keeps all its rows."""
    with _extra_needed():
        from flox.tables.parquet import frame_source
        from flox.tables.parsing import parse

    return parse(frame_source(frame))


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A table's file. The libraries get only this, so none can take the path for a URL."""
    try:
        # A named pipe would otherwise wait for a writer.
        file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    except OSError as error:
        raise TableError(f"{path.name} cannot be opened: {error.strerror}") from None
    with file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode):
            raise TableError(f"{path.name} is not a regular file")
        check_size(path.name, found.st_size, MAX_FILE_BYTES, "bytes")
        yield file


def source_of(file: IO[bytes], label: str, sheet: str | None) -> TableSource:
    """The cells of a file. Its first bytes tell the format, since names often mislead."""
    start = os.pread(file.fileno(), 4, 0)
    with _extra_needed():
        if start in _WORKBOOK_STARTS:
            from flox.tables.excel import excel_source

            return excel_source(file, label, sheet)
        # The header of a text file may begin with the same letters.
        if start in _PARQUET_STARTS and b"\0" in os.pread(file.fileno(), 4096, 0):
            from flox.tables.parquet import parquet_source

            return parquet_source(file, label)
        from flox.tables.delimited import delimited_source

        return delimited_source(file, label)


def _parsed(file: IO[bytes], label: str, sheet: str | None, version: str) -> Table:
    with _extra_needed():
        from flox.tables.parsing import parse

    source = source_of(file, label, sheet)
    table = parse(source, version)
    if _version(os.fstat(file.fileno())) != version:
        raise TableError(f"{label} changed while it was read. Try again once it is written")
    return table


def _settled_version(file: IO[bytes]) -> str:
    """The file's version, once the file system's clock has ticked, so that any write changes it."""
    found = os.fstat(file.fileno())
    tick = 0.02 if found.st_ctime_ns % 10**9 else 2.0
    if abs(age := time.time() - found.st_ctime) < tick:
        time.sleep(tick - age)
    return _version(found)


def _version(found: os.stat_result) -> str:
    facts = (found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@contextmanager
def _extra_needed() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError("Reading a table", "tables", error) from error
