import csv
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flox
from flox.runs.cells import from_cell, one_line, to_cell
from flox.runs.table import CsvTable

LOOK_ALIKES = st.sampled_from(["007", "1e3", "nan", "True", "-1", "'", "''x", " =1", "@a"])
VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | LOOK_ALIKES


@pytest.fixture
def table(tmp_path):
    table = CsvTable(tmp_path / "t.csv", ["round", "endpoint"])
    table.cut_after(0)
    return table


@given(VALUES | st.text(min_size=1).map(one_line), st.booleans())
def test_a_value_comes_back_with_its_type(value, text_column):
    text_column = text_column and isinstance(value, str)
    back = from_cell(to_cell(value, text_column=text_column), text_column=text_column)
    assert (type(back), back) == (type(value), value)


def test_awkward_values_stay_on_one_line(table):
    table.append(
        [{"round": 1, "error": 'a,"b"\r\nc\x1b[0m\udc80', "list": [1, "é"], "x": math.nan}]
    )
    (row,) = table.rows()
    assert (row["error"], row["list"]) == ('a,"b" c [0m\\udc80', '[1, "é"]')
    assert math.isnan(row["x"])
    assert len(table.path.read_bytes().splitlines()) == 2


@pytest.mark.parametrize("text", ["=cmd|' /C calc'!A0", "+1+1", "-1+1", "@SUM(A1)", "\t=1"])
def test_text_is_never_a_formula(table, text):
    table.append([{"round": 1, "endpoint": text, one_line(text): text, "change": -1.5}])
    header, cells = csv.reader(table.path.read_text().splitlines())
    assert [cell[0] for cell in (header[2], cells[1], cells[2])] == ["'"] * 3
    assert cells[3] == "-1.5"
    assert list(next(table.rows()).items())[2] == (one_line(text), one_line(text))


def test_a_late_column_is_added_to_the_earlier_rows(table):
    table.append([{"round": 1, "endpoint": "007"}])
    table.append([{"round": 2, "f1": 0.5}])
    assert list(table.rows()) == [
        {"round": 1, "endpoint": "007", "f1": None},
        {"round": 2, "endpoint": None, "f1": 0.5},
    ]


@pytest.mark.parametrize("torn", [b"2", b'2,"a', b"\0\0\0\n"])
def test_a_torn_last_row_is_ignored_and_cut_off(table, torn):
    table.append([{"round": 1, "endpoint": "a"}])
    table.path.write_bytes(table.path.read_bytes() + torn)
    assert len(list(table.rows())) == 1
    table.cut_after(5)
    table.append([{"round": 2, "endpoint": "b"}])
    assert table.path.read_text() == "round,endpoint\n1,a\n2,b\n"


def test_a_table_saved_by_a_spreadsheet_goes_on(table):
    table.path.write_bytes(b"\xef\xbb\xbfround,endpoint,x\r\n1,a,5\r\n,,\r\n2,b,6\r\n")
    table.cut_after(1)
    table.append([{"round": 2, "x": 7}])
    assert [row["x"] for row in table.rows()] == [5, 7]


def test_a_table_that_was_rearranged_is_left_alone(table):
    table.path.write_text("round;endpoint\n1;a\n")
    with pytest.raises(flox.FloxError, match=r"t\.csv is not as flox wrote it"):
        table.cut_after(0)
    assert table.path.read_text() == "round;endpoint\n1;a\n"
