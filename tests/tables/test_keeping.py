"""Opening a table's file, and keeping the table between tasks."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

from flox.core.errors import TableError
from flox.tables import cache, parquet, parsing, reading, storage
from flox.tables.reading import open_table, table_of


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.setattr(reading, "_cache", cache.TableCache())


@pytest.fixture
def path(tmp_path):
    (tmp_path / "t.csv").write_text("x\n1\n")
    return tmp_path / "t.csv"


def test_threads_share_one_parsed_table(path):
    with ThreadPoolExecutor(8) as threads:
        tables = list(threads.map(open_table, [path] * 16))
    assert len(set(map(id, tables))) == 1


@pytest.mark.parametrize("tick_ns", [1, 10**7])
def test_each_change_is_seen_at_once(path, monkeypatch, tick_ns):
    def coarse_stat(descriptor, stat=os.fstat):
        found = stat(descriptor)
        facts = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        changed = found.st_ctime_ns // tick_ns * tick_ns + 1
        return SimpleNamespace(**facts | {"st_ctime_ns": changed, "st_ctime": changed / 1e9})

    monkeypatch.setattr(os, "fstat", coarse_stat)
    versions = set()
    for value in range(10):
        path.write_text(f"x\n{value}\n")
        os.utime(path, (0, 0))
        assert open_table(path).numbers("x").tolist() == [value]
        versions |= {open_table(path).version, open_table(path).version}
    assert len(versions) == 10


def test_a_file_that_changes_while_it_is_read_is_refused(path, monkeypatch):
    def parse_and_write(source, version, parse=parsing.parse):
        path.write_text("x\n1\n2\n")
        return parse(source, version)

    monkeypatch.setattr(parsing, "parse", parse_and_write)
    with pytest.raises(TableError, match="changed while it was read"):
        open_table(path)


@pytest.mark.parametrize(("limit", "value"), [("MAX_TABLES", 2), ("MAX_MEMORY_BYTES", 16)])
def test_the_table_used_longest_ago_is_dropped(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(cache, limit, value)
    a, b, c = paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text("x\n1\n")
    first, second, *_ = map(open_table, (a, b, a, c))
    assert open_table(a) is first
    assert open_table(b) is not second


def test_a_large_table_lies_in_a_file_with_no_name_until_it_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_BYTES_IN_MEMORY", 1_000)
    monkeypatch.setattr(parquet, "BATCH_CELLS", 8 * 70)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    values = np.random.default_rng(0).random(1_000)
    frame = pd.DataFrame({"x": values, "arm": ["a", "b"] * 500})
    table_of(frame[:1])
    open_before = psutil.Process().num_fds()
    table = table_of(frame)
    assert table.bytes_on_disk == 10_000 and not list(tmp_path.iterdir())
    assert psutil.Process().num_fds() == open_before + 1
    for start, stop in ((0, None), (69, 71), (70, 140), (333, 5_000), (1_000, 1_100), (5, 5)):
        assert table.numbers("x", start, stop).tolist() == values[start:stop].tolist()
    assert table.frame(["x", "arm"]).equals(frame)
    del table
    assert psutil.Process().num_fds() == open_before


def test_no_place_for_a_large_table_is_a_plain_error(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(TableError, match="TMPDIR") as caught:
        table_of(pd.DataFrame({"x": [1]}))
    assert "absent" not in str(caught.value)


def test_a_path_is_only_ever_one_local_file(path, tmp_path):
    (tmp_path / "[t]'; --.csv").write_text("x\n2\n")
    assert open_table(tmp_path / "[t]'; --.csv").numbers("x").tolist() == [2]
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(reading.MAX_FILE_BYTES + 1)
    causes = {"*.csv": "No such", "pipe": "not a regular", "folder": "directory", "huge": "limit"}
    for name, cause in causes.items():
        with pytest.raises(TableError, match=cause) as caught:
            open_table(tmp_path / name)
        assert str(caught.value).startswith(name) and tmp_path.name not in str(caught.value)


def test_the_file_is_opened_each_time_and_the_extra_is_needed_only_to_parse(path):
    script = """if True:
        import pathlib, sys
        from flox.core.errors import MissingExtraError
        from flox.tables.reading import open_table
        assert not {"clevercsv", "pandas", "pyarrow", "python_calamine"} & set(sys.modules)
        path, opened = pathlib.Path(sys.argv[1]), []
        sys.modules["pyarrow"] = None
        try:
            open_table(path)
        except MissingExtraError as error:
            print(error)
        del sys.modules["pyarrow"]
        table = open_table(path)
        sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
        assert open_table(path) is table and str(path) in opened
    """
    assert ".[tables]" in subprocess.check_output([sys.executable, "-c", script, path], text=True)
