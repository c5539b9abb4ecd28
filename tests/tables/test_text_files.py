"""A CSV file as people save it gives the clean file's result, or an error without a cell."""

import numpy as np
import pandas as pd
import pytest

from flox.core.disclosure import withholding
from flox.core.errors import TableError
from flox.tables import delimited
from flox.tables.reading import open_table

CLEAN = pd.DataFrame(
    {
        "name": [f"Secret{letter}" for letter in "ABCDEFGH"],
        "age": [54.0, 61, 47, 70, 33, 58, 49, 66],
        "cost": [1234.5, 20.25, np.nan, -7.5, 99000.75, 3.5, 12, 0.125],
        "city": ["Zürich", "Washington, DC"] * 4,
    }
)
TEXT = CLEAN.to_csv(index=False)
HEADER, *ROWS = TEXT.splitlines(keepends=True)
BODY = "".join(ROWS)
GERMAN = CLEAN.to_csv(index=False, sep=";", decimal=",")


@pytest.fixture(params=["small", "large"])
def read(request, tmp_path, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(delimited, "_ARROW_FROM_BYTES", 0)
        monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 100)

    def read(text):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        table = open_table(tmp_path / "t.csv")
        return table.frame(list(table.columns))

    return read


SAME = {
    "clean": TEXT,
    "byte order mark": "\ufeff" + TEXT,
    "Windows line ends": TEXT.replace("\n", "\r\n"),
    "old Mac line ends": TEXT.replace("\n", "\r"),
    "mixed line ends": TEXT.replace("\n", "\r\n", 3),
    "no last line end": TEXT.rstrip(),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234").replace("99000", "99.000"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234"),
    "thousands commas": TEXT.replace("1234.5", '"1,234.5"'),
    "typographic minus": TEXT.replace("-", "\u2212"),
    "all in quotes": CLEAN.to_csv(index=False, quoting=1),
    "spaces after commas": TEXT.replace(",", ", ").replace(",  ", ", "),
    "spaces around cells": CLEAN.to_csv(index=False, sep=";").replace(";", " ; "),
    "capitals": HEADER.upper() + BODY,
    "NA": CLEAN.to_csv(index=False, na_rep="NA"),
    "title": "Our patients\n" + TEXT,
    "title with commas": "Patients, ward 3, 2024\n\n" + TEXT,
    "title above decimal commas": "Patients, 2024\n\n" + GERMAN,
    "title above tabs": "Patients, ward 3; 2024\n" + CLEAN.to_csv(index=False, sep="\t"),
    "title from a sheet": "Our patients,,,\n,,,\n" + TEXT,
    "names of groups": "Person,,Stay,\n" + TEXT,
    "line that names the separator": "sep=;\n" + GERMAN,
    "empty rows": "\n" + HEADER + "\n" + ROWS[0] + "  \n,,,\n" + "".join(ROWS[1:]) + ",,,\n\n",
    "separator after each line": TEXT.replace("\n", ",\n"),
    "separator after each row": HEADER + BODY.replace("\n", ",\n"),
    "row names": CLEAN.to_csv(),
    "row names of write.table": CLEAN.to_csv(sep="\t", index_label=False),
}


@pytest.mark.parametrize("name", SAME)
def test_it_gives_the_clean_table(read, name):
    pd.testing.assert_frame_equal(read(SAME[name]), CLEAN, check_exact=True)


REFUSED = {
    "no header": (BODY, "has no header: line 1 "),
    "a title for a header": ("Secret patients\n" + BODY, "has no header: line 2 "),
    "no header above words": ("Secret,f\nBob,m\nCy,f\n", "has no header"),
    "no header above codes": ("Secret1,a\nSecret2,b\n", "has no header"),
    "no header above names": ("\n".join("Secret" + c for c in "abcdefghijkl"), "has no header"),
    "no header, and a word for a number": ("Secret,refused,f\nBob,61,m\nCy,54,f\n", "no header"),
    "no header, and only spaces": ("Secret 54 f\nBob 61 m\nCy 33 m\n", "has no header"),
    "one record": ("Secret,Boston\n", "has no rows"),
    "a title above one column": ("Secret\n\nsex\nf\nm\nf\nm\n", "lines 1 and 3 .* both look"),
    "a title as wide as the table": ("Secret,ward\nage,bmi\n1,2\n3,4\n", "lines 1 and 2 "),
    "units": (HEADER + ",years,EUR,\n" + BODY, "lines 1 and 2 .* units"),
    "a name left out": ("name,,cost,city\n" + BODY, "line 1 .* does not name every column"),
    "a repeated name": ("name,Secret,Secret ,city\n" + BODY, "columns number 2 and 3 .* same name"),
    "a short row": (TEXT + "Secret,1\n" + BODY, "line 10 .* cells .* 2, and not 4"),
    "a long row": (TEXT + "Secret,1,2,Washington, DC\n" + BODY, "line 10 .* 5, and not 4"),
    "a name too many": ("name,age,cost,city,ward\n" + BODY, "line 1 .* more cells than the rows"),
    "bare decimal commas": ("id,bmi\n1,27,5\n2,30,1\n", "line 1 .* does not name every column"),
    "one column of decimal commas": ("bmi\n27,5\n30,1\n", "in line 1, .* line 2.* decimal commas"),
    "a few decimal commas": ("bmi\n" + "25\n" * 200 + "27,5\n", "decimal comma"),
    "an unclosed quote": (TEXT + 'Secret,1,2,"x\n' + "a,1,2,y\n" * 3, "quote.* line 10"),
    "a footer": (TEXT + "Source: Secret\n", "line 10 "),
    "a footer from a sheet": (TEXT + "Source: Secret,,,\n", "last row .* a note"),
    "a total": (TEXT + "Total,1,2,\n", "last rows .* a total"),
    "a total in any language": (TEXT + "Yhteensä,438,100263.625,\n", "last row .* the sums"),
    "empty": ("", "is empty"),
    "Windows' encoding": (TEXT.encode("cp1252"), "not UTF-8"),
    "a late foreign byte": ((TEXT + BODY * 99).encode() + b"Secret\xe9,1,2,x\n", "not UTF-8"),
    "UTF-16": (TEXT.encode("utf-16"), "not UTF-8"),
    "infinity": (TEXT.replace("20.25", "Inf"), "'cost' .* infinite"),
    "a comma or thousands": ('n,x\n1,"1,234"\n2,567\n', "'x' .* decimals or thousands"),
    "a point or thousands": ("n;x\n1;1.234\n2;567\n", "'x' .* decimals or thousands"),
    "a point among commas": ("n;x\n1,5;1.234\n2;567\n", "'x' .* decimals or thousands"),
    "a comma among semicolons": ("n;x\n250.1;1,056\n2;1,067\n", "'x' .* decimals or thousands"),
    "an endless line": ("x" * 2**21, "limit of 1,048,576 characters in a line"),
    "too many columns": (("a," * 5_000 + "a\n") * 2, "limit of 5,000 columns"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_without_a_cell_or_a_path(read, tmp_path, name):
    text, cause = REFUSED[name]
    with withholding(), pytest.raises(TableError, match=cause) as caught:
        read(text)
    message = str(caught.value)
    assert "t.csv" in message and "Secret" not in message and tmp_path.name not in message


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("n,x\n1,1.234\n2,567\n", [1.234, 567]),
        ("n;x\n1,5;1,234\n2;567\n", [1.234, 567]),
        ('n,x\n1.5,"1,234"\n2,567\n', [1234, 567]),
        ("n;x\n1;1,234\n2;0,567\n", [1.234, 0.567]),
        ("n;x\n1;1.234\n2;1.234.567\n", [1234, 1234567]),
        ('x\n1\n""\n\n3\n', [1, np.nan, 3]),
        ("x\nvery good\nbad\n", ["very good", "bad"]),
        ("n,x\n1,'t Hart\n2,Jones'\n#3,5\" nail\n", ["'t Hart", "Jones'", '5" nail']),
        ("n,x\n" + '1,"a\n""b"",\nc"\n' * 30, ['a\n"b",\nc'] * 30),
        ("x,y\nf,no\nm,yes\nf,no\n", ["f", "m", "f"]),
        ("x,n\nTotal,1\nPartial,2\nTotal,3\n", ["Total", "Partial", "Total"]),
        ("x,age,smoker,2024\n1,2,no,3\n", [1]),
        ("age,bmi,x\n1,2,x\n2,3,non-x\n", ["x", "non-x"]),
        ("Title\nn;x\n1,5;2,5\n3,5;4,5\n", [2.5, 4.5]),
        ("PAR1,x\n1,2\n", [2]),
    ],
)
def test_a_column_has_these_values(read, text, values):
    np.testing.assert_array_equal(read(text)["x"].tolist(), values)


@pytest.mark.filterwarnings(
    "error::ResourceWarning", "error::pytest.PytestUnraisableExceptionWarning"
)
def test_reading_leaves_nothing_unclosed(read):
    assert len(read(TEXT)) == len(CLEAN)


def test_floats_are_read_exactly(read):
    rng = np.random.default_rng(0)
    values = rng.normal(size=200) * 10.0 ** rng.integers(-300, 300, 200)
    frame = pd.DataFrame({"x": values, "y": 1e9 + rng.random(200)})
    assert read(frame.to_csv(index=False)).equals(frame)
    assert read(frame.to_csv(index=False, sep=";", decimal=",")).equals(frame)


def test_a_word_after_many_numbers_makes_the_column_text(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "1.50,2.123456\n" * 700_000 + "high,3\n")
    table = open_table(tmp_path / "t.csv")
    assert table.columns["x"] == ("x", "text", True)
    codes, levels = table.categories("x")
    assert (levels, np.bincount(codes).tolist()) == (["1.50", "high"], [700_000, 1])
    assert table.numbers("y", 699_999).tolist() == [2.123456, 3]
