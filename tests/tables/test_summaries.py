"""A row of totals or other statistics is refused, and a record with such a word is not."""

import numpy as np
import pandas as pd
import pytest

from flox.core.errors import TableError
from flox.tables import delimited
from flox.tables.reading import open_table

RNG = np.random.default_rng(0)
NUMBERS = pd.DataFrame({"age": RNG.integers(30, 90, 450), "kg": RNG.normal(70, 9, 450).round(1)})
LABELS = {
    "ids": [f"P{number}" for number in range(450)],
    "names": ["".join(RNG.choice(list("abcdefgh"), 6)) for _ in range(450)],
    "categories": ["Partial", "Radical"] * 225,
}
STATISTICS = {"Total": "sum", "n": "count", "SD": "std", "Median": "median", "Max": "max"}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_CELLS", 3 * 64)


def records(labels):
    return NUMBERS.assign(who=LABELS[labels])[["who", "age", "kg"]]


def summary(word):
    return pd.DataFrame([{"who": word, **NUMBERS.agg(STATISTICS.get(word, "mean")).round(1)}])


def rows_read(folder, *frames):
    pd.concat(frames).to_csv(folder / "t.csv", index=False)
    return open_table(folder / "t.csv").rows


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("words", ["Total n", "Mean SD", "Median", "Max", "Avg", "Mittelwert"])
def test_summaries_are_refused_at_either_end(tmp_path, labels, words):
    added = [summary(word) for word in words.split()]
    with pytest.raises(TableError, match=r"last rows of t\.csv looks like a total"):
        rows_read(tmp_path, records(labels), *added)
    with pytest.raises(TableError, match=r"first rows of t\.csv looks like a total"):
        rows_read(tmp_path, *added, records(labels))


@pytest.mark.parametrize(("labels", "word"), [("ids", "Max"), ("names", "Total (n=9):")])
def test_a_summary_that_is_out_of_date_is_refused(tmp_path, labels, word):
    with pytest.raises(TableError, match="looks like a total"):
        rows_read(tmp_path, records(labels), pd.DataFrame([{"who": word, "age": 1, "kg": 2}]))


def test_summaries_below_an_empty_row_of_a_sheet_are_refused(tmp_path):
    parts = [records("names"), pd.DataFrame([{}]), summary("Mean"), summary("SD")]
    pd.concat(parts).to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(TableError, match="looks like a total"):
        open_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("labels", "word"),
    [("names", "Max"), ("names", "Min"), ("names", "SD"), ("categories", "Total")],
)
def test_a_name_or_a_rare_category_is_a_record(tmp_path, labels, word):
    record = pd.DataFrame([{"who": word, "age": NUMBERS.age.max(), "kg": 71.5}])
    assert rows_read(tmp_path, records(labels), record) == 451
    assert rows_read(tmp_path, record, records(labels)) == 451


def test_a_category_that_recurs_is_a_record_whatever_its_numbers(tmp_path):
    assert rows_read(tmp_path, records("categories"), summary("Average"), summary("Average")) == 452
