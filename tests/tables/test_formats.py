"""A table has the same kinds and values however it was saved."""

import datetime
import decimal
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flox.core.disclosure import withholding
from flox.core.errors import TableError
from flox.tables import excel, parquet
from flox.tables.reading import open_table, table_of
from flox.tables.table import MAX_LEVELS, Column

pytestmark = pytest.mark.filterwarnings("error:The default load_merged_cells")

FRAME = pd.DataFrame(
    {
        "Age ": [54, 61, 47, 61],
        "dose": [0.1, np.nan, 1.234, -2e-7],
        "pain": ["None", "NA", " mild ", "Zu\u0308rich"],
        "smoker": [True, False, None, True],
        "treated": ["yes", "no", "no", "yes"],
        "zip": ["02134", "10001", "10001", None],
        "card": ["9007199254740993", "9007199254740992", "1", "2"],
        "quoted": ["1", "2.5", "NA", "4"],
        "crp": [1.5, "<0.5", 3, 4],
        "seen": pd.to_datetime(["2024-01-31 00:00", None, "1969-05-01 08:30", "2024-01-31 00:00"]),
        "nothing": [None] * 4,
    }
)
EXPECTED = {
    "age": ("number", [54, 61, 47, 61]),
    "dose": ("number", [0.1, None, 1.234, -2e-7]),
    "pain": ("text", ["None", None, "mild", "Z\u00fcrich"]),
    "smoker": ("number", [1, 0, None, 1]),
    "treated": ("text", ["yes", "no", "no", "yes"]),
    "zip": ("text", ["02134", "10001", "10001", None]),
    "card": ("text", ["9007199254740993", "9007199254740992", "1", "2"]),
    "quoted": ("number", [1, 2.5, None, 4]),
    "crp": ("text", ["1.5", "<0.5", "3", "4"]),
    "seen": ("date", ["2024-01-31", None, "1969-05-01T08:30:00", "2024-01-31"]),
    "nothing": ("empty", [None] * 4),
}
SAVERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "index.csv": lambda frame, path: frame.to_csv(path),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "t.xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1),
    "t.parquet": lambda frame, path: (
        frame.astype({"crp": str}).set_axis([7, 3, 9, 1]).to_parquet(path)
    ),
}


def contents(table):
    found = {}
    for key, column in table.columns.items():
        codes, levels = table.categories(key)
        assert levels == sorted(levels)
        assert table.has_value(key).tolist() == (codes >= 0).tolist()
        found[key] = (column.kind, [levels[code] if code >= 0 else None for code in codes])
    return found


@pytest.mark.parametrize("name", [*SAVERS, "frame"])
def test_every_format_gives_the_same_table(tmp_path, name):
    if name != "frame":
        SAVERS[name](FRAME, tmp_path / name)
    table = table_of(FRAME) if name == "frame" else open_table(tmp_path / name)
    assert contents(table) == EXPECTED
    assert [key for key, column in table.columns.items() if column.is_mostly_numbers] == ["crp"]
    assert table.columns["age"] == Column("Age", "number")
    assert [type(level) for level in table.categories("quoted").levels] == [int, float, int]
    frame = table.frame(["seen", "pain", "dose"])
    assert frame["seen"].equals(FRAME["seen"].astype("datetime64[us]"))
    assert frame["pain"].fillna("?").tolist() == ["None", "?", "mild", "Z\u00fcrich"]
    assert frame["dose"].equals(FRAME["dose"])


def test_parquets_own_types(tmp_path):
    noon = datetime.datetime(2024, 1, 1, 12, tzinfo=datetime.timezone.utc)
    columns = {
        "price": [decimal.Decimal("0.10"), decimal.Decimal("1234.57")],
        "arm": pa.DictionaryArray.from_arrays([2, 0], ["a", "unused", "b"]),
        "id": pa.array([2**63 + 1, 2**63], pa.uint64()),
        "single": pa.array([0.1, float("nan")], pa.float32()),
        "day": [datetime.date(9999, 12, 31), None],
        "time": pa.array([noon, noon], pa.timestamp("ns", "Asia/Tokyo")),
        "list": [[1], None],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert contents(open_table(tmp_path / "t.parquet")) == {
        "price": ("number", [0.1, 1234.57]),
        "arm": ("text", ["b", "a"]),
        "id": ("text", [str(2**63 + 1), str(2**63)]),
        "single": ("number", [0.1, None]),
        "day": ("date", ["9999-12-31", None]),
        "time": ("date", ["2024-01-01T12:00:00"] * 2),
        "list": ("text", ["[1]", None]),
    }


@pytest.mark.parametrize("index", [pd.Index([5, 3], name="id"), pd.RangeIndex(5, 1, -2, name="id")])
def test_an_index_with_a_name_is_a_column(tmp_path, index):
    frame = pd.DataFrame({"x": [1, 2]}, index=index)
    frame.to_parquet(tmp_path / "t.parquet")
    expected = {"id": ("number", [5, 3]), "x": ("number", [1, 2])}
    assert contents(open_table(tmp_path / "t.parquet")) == contents(table_of(frame)) == expected


def test_a_frame_keeps_its_rows_and_takes_pandas_own_types():
    frame = pd.DataFrame(
        {
            "band": pd.cut([1, np.nan], [0, 2]),
            "n": pd.array([3, None]),
            7: pd.Categorical([2, None]),
        }
    )
    assert contents(table_of(frame)) == {
        "band": ("text", ["(0, 2]", None]),
        "n": ("number", [3, None]),
        "7": ("number", [2, None]),
    }
    assert contents(table_of(frame[:0])) == dict.fromkeys(["band", "n", "7"], ("empty", []))


def test_a_late_cell_changes_how_the_whole_column_is_read(monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_CELLS", 16)
    cells = {
        "text": ["1.50", "2", "3", "4", "high"],
        "comma": ["1.234", "2", "3", "4", "0,5"],
        "truth": ["0", "1", "NA", "1", "true"],
        "date": ["", "", "", "", "2024/01/31"],
        "neither": ["2", "3", "true", "true", "true"],
    }
    assert contents(table_of(pd.DataFrame(cells))) == {
        "text": ("text", cells["text"]),
        "comma": ("number", [1234, 2, 3, 4, 0.5]),
        "truth": ("number", [0, 1, None, 1, 1]),
        "date": ("date", [None] * 4 + ["2024-01-31"]),
        "neither": ("text", cells["neither"]),
    }


@pytest.mark.parametrize("count", [MAX_LEVELS, MAX_LEVELS + 1, 2 * MAX_LEVELS])
def test_too_many_values_are_no_categories_but_are_all_kept(monkeypatch, count):
    monkeypatch.setattr(parquet, "BATCH_CELLS", 8 * 3_000)
    frame = pd.DataFrame({"id": [f"P{i}" for i in range(count)] + [None], "x": [*range(count), 0]})
    table = table_of(frame)
    assert [table.categories(key) is None for key in frame] == [count > MAX_LEVELS] * 2
    assert table.frame(["id"])["id"].fillna("").tolist() == frame["id"].fillna("").tolist()
    assert table.has_value("id").tolist() == frame["id"].notna().tolist()


def test_an_infinite_number_stops_only_its_own_column():
    table = table_of(pd.DataFrame({"log": [1, -np.inf], "x": [1, 2]}))
    assert table.numbers("x").tolist() == [1, 2]
    for use in (table.numbers, table.categories, lambda key: table.frame([key])):
        with pytest.raises(TableError, match=r"'log' of the frame holds an infinite number"):
            use("log")


@pytest.mark.parametrize("stray", ["Male", "male.", "\uff4dale"])
def test_two_spellings_of_a_category_are_not_counted_apart(stray):
    table = table_of(pd.DataFrame({"sex": ["male", "female"] * 4 + [stray]}))
    with pytest.raises(TableError, match=r"'sex' .* differ only in letter case"):
        table.categories("sex")
    assert table.frame(["sex"])["sex"].iloc[-1] == stray


def workbook(path, **sheets):
    book = openpyxl.Workbook()  # Its own first sheet stays empty.
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = workbook(tmp_path / "t.xlsx", Smith=[["x"], [1]], Jones=[["x"], [2]])
    assert open_table(path, sheet="jones").numbers("x").tolist() == [2]
    assert open_table(path, sheet="Smith").numbers("x").tolist() == [1]
    for sheet, cause in ((None, "has several sheets"), ("Other", "has no sheet named 'Other'")):
        with withholding(), pytest.raises(TableError, match=cause) as caught:
            open_table(path, sheet=sheet)
        assert "Smith" not in str(caught.value)
    path = workbook(tmp_path / "u.xlsx", hidden=[["x"], [1]], data=[["x"], [2]])
    assert open_table(path).numbers("x").tolist() == [2]


def test_a_sheets_own_numbers_are_never_taken_for_thousands(tmp_path):
    rows = [["Title"], [], ["a", "b", "c"], [1.234, "1,5", 1.234], [], ["NA", "2,5", "#DIV/0!"]]
    assert contents(open_table(workbook(tmp_path / "t.xlsx", data=rows))) == {
        "a": ("number", [1.234, None]),
        "b": ("number", [1.5, 2.5]),
        "c": ("number", [1.234, None]),
    }


def test_an_error_names_the_row_as_the_sheet_numbers_it(tmp_path):
    path = workbook(tmp_path / "t.xlsx", data=[[], [], [None, "Ann", 54], [None, "Bob", 61]])
    with pytest.raises(TableError, match=r"t\.xlsx has no header: line 3 "):
        open_table(path)


def test_a_workbook_past_a_limit_is_not_loaded(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD5000"] = "x"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(TableError, match="limit of 30,000,000 cells"):
        open_table(tmp_path / "t.xlsx")
    monkeypatch.setattr(excel, "MAX_UNPACKED_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "u.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet", " " * 20_000)
    with pytest.raises(TableError, match="limit of 10,000 unpacked bytes"):
        open_table(tmp_path / "u.xlsx")


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    SAVERS[name](FRAME, path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(TableError, match=rf"^{name} .*damaged"):
        open_table(path)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_narrow_floats_equal_the_decimals_that_they_were_made_from(tmp_path, dtype):
    doses = [0.1, 0.2, np.nan, -37.6, 0.1]
    frame = pd.DataFrame({"dose": np.array(doses, dtype)})
    frame.to_parquet(tmp_path / "t.parquet")
    tables = [open_table(tmp_path / "t.parquet"), table_of(frame)]
    if dtype == "float32":  # pandas has no categories of float16.
        tables.append(table_of(frame.astype("category")))
    for table in tables:
        np.testing.assert_array_equal(table.numbers("dose"), doses)
