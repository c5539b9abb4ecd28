"""`flox split` for tables."""

import pandas as pd
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from flox.cli.main import commands
from flox.tables import splitting
from flox.tables.reading import open_table
from tests.rigs.processes import flox_command

FRAME = pd.DataFrame(
    {"id": range(40), "site": pd.Categorical(["a", "b"] * 20), "ill": [0] * 20 + [1] * 20}
)


@pytest.fixture
def split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("t.csv", index=False)
    return lambda line: CliRunner().invoke(commands, ["split", *line.split()])


def test_each_value_gets_a_folder_with_its_cells_as_they_were(tmp_path):
    rows = ["007;1,50;Oslo", 'NA;"a;b";Bergen', " 9;;Oslo "]
    (tmp_path / "t.csv").write_text("\n".join(["Title", "", "Zip;Dose;Site", *rows, ";;"]))
    done = flox_command("split", "t.csv", "--by", "site", cwd=tmp_path)
    assert done.stdout == "data/site-Bergen/t.csv: 1 row\ndata/site-Oslo/t.csv: 2 rows\n"
    for site, own in (("Oslo", rows[::2]), ("Bergen", rows[1:2])):
        lines = (tmp_path / f"data/site-{site}/t.csv").read_text().splitlines()
        assert lines == ["Zip;Dose;Site", *own]


def test_folder_names_are_safe_and_differ(split, tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "_FILES_AT_ONCE", 3)
    sites = ["../up", "/", "A", "a", "a b", "a/b", "x" * 300, "Zürich"]
    pd.DataFrame({"site": sites, "n": range(8)}).to_csv("t.csv", index=False)
    assert split("t.csv --by site").exit_code == 0
    found = {path.parent.name: pd.read_csv(path).site.item() for path in tmp_path.glob("data/*/*")}
    names = ["_up", "_", "A", "a-2", "a_b", "a_b-2", "x" * 50, "Zürich"]
    assert found == {f"site-{name}": site for name, site in zip(names, sites, strict=True)}


def test_parquet_keeps_its_types(split):
    FRAME.set_index("id").to_parquet("t.parquet")
    FRAME.to_parquet("u.parquet")
    assert split("u.parquet --by ill").exit_code == 0
    assert pq.read_schema("data/site-1/u.parquet") == pq.read_schema("u.parquet")
    assert pd.read_parquet("data/site-1/u.parquet").equals(FRAME[20:].reset_index(drop=True))
    assert split("t.parquet --by site --output-dir other").exit_code == 0
    assert pq.read_table("other/site-b/t.parquet")["id"].to_pylist() == list(range(1, 40, 2))


def test_a_sheet_becomes_csv(split, tmp_path):
    with pd.ExcelWriter("t.xlsx") as book:
        FRAME[:2].to_excel(book, sheet_name="pilot")
        FRAME.assign(dose=1.234).to_excel(book, sheet_name="all", startcol=2)
    assert split("t.xlsx --by site --sheet all").exit_code == 0
    table = open_table(tmp_path / "data/site-a/t.csv")
    assert table.numbers("id").tolist() == list(range(0, 40, 2))
    assert table.numbers("dose").tolist() == [1.234] * 20


def test_the_random_methods_use_each_row_once(split):
    assert split("t.csv --endpoints 3 --test-fraction 0.25").exit_code == 0
    parts = [pd.read_csv(f"data/{name}/t.csv") for name in ("site-0", "site-1", "site-2", "test")]
    assert [len(part) for part in parts] == [10] * 4
    assert sorted(pd.concat(parts).id) == list(range(40))
    split("t.csv --endpoints 2 --method shards --shards-per-endpoint 1 --target ill --output-dir s")
    assert {pd.read_csv(f"s/site-{n}/t.csv").ill.mean() for n in (0, 1)} == {0, 1}


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("t.csv", "Missing option '--endpoints', or '--by'"),
        ("t.csv --by site --seed 0", "leave out --seed"),
        ("t.csv --by sites", "no column 'sites'. Did you mean 'site'"),
        ("t.csv --endpoints 2 --method dirichlet", "need --target"),
        ("gaps.csv --by site", "no value in 1 of 2 rows"),
        ("x.npy --by site", "only a table has columns"),
        ("t.csv --by site --output-dir old", "already holds site-Oslo"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(split, tmp_path, line, phrase):
    (tmp_path / "gaps.csv").write_text("n,site\n1,a\n2,\n")
    (tmp_path / "old/site-Oslo").mkdir(parents=True)
    before = set(tmp_path.rglob("*"))
    result = split(line)
    assert result.exit_code and phrase in result.output + str(result.exception)
    assert set(tmp_path.rglob("*")) == before
