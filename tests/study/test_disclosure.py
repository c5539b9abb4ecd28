"""What a study's sites keep to themselves, judged from the very bytes that they send."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import flox
from flox.analysis.descriptive.counts import CellCounts
from flox.analysis.descriptive.quantiles import RankCounts
from flox.analysis.limits import Limits
from flox.analysis.rows import Rows
from flox.tables.reading import table_of


def frame_of(counts):
    """The rows that give this crosstab of `a` and `b`."""
    cells = [(f"a{i}", f"b{j}") for (i, j), n in np.ndenumerate(counts) for _ in range(n)]
    return pd.DataFrame(cells, columns=["a", "b"])


def groups_of(**sizes):
    group = np.repeat(list(sizes), list(sizes.values()))
    return pd.DataFrame({"g": group, "x": np.random.default_rng(0).normal(50, 10, len(group))})


def test_a_small_cell_is_missing_and_not_a_lower_number(study_of, wire):
    large, small = np.full((3, 3), 100), np.array([[2, 20, 30], [40, 50, 60], [70, 80, 90]])
    result = study_of([frame_of(large), frame_of(small)]).crosstab("a", "b")
    expected = [[np.nan, np.nan, 130], [np.nan, np.nan, 160], [170, 180, 190]]
    np.testing.assert_array_equal(result, expected)
    assert not {2, 20, 40, 50} & set(wire.numbers())
    assert "withholds" in repr(result) and "withholds" in result._repr_html_()


@pytest.mark.parametrize("seed", range(40))
def test_no_total_gives_a_small_cell_away(seed):
    """Linear programming finds all that follows from the shown cells and every shown total."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 6, 2)
    counts = rng.choice(
        [0, 1, 2, 4, 5, 9, 30, 60], shape, p=[0.15, *[0.05] * 3, 0.1, 0.2, 0.2, 0.2]
    )
    rows = Rows(table_of(frame_of(counts)), Limits())
    down, across = (
        {"column": name, "levels": [f"{name}{n}" for n in range(size)]}
        for name, size in zip("ab", shape, strict=True)
    )
    cells = np.eye(counts.size).reshape(*shape, -1)
    facts = [cells.sum((0, 1))]
    for statistic, parts in [
        (CellCounts([down], across), cells),
        (CellCounts([down], {}), cells.sum(1, keepdims=True)),
        (CellCounts([across], {}), cells.sum(0)[:, None]),
    ]:
        sent = statistic.compute(rows)
        shown = parts[sent["0 hidden"] == 0]
        assert sent["0"][sent["0 hidden"] == 0].tolist() == (shown @ counts.ravel()).tolist()
        assert not sent["0"][sent["0 hidden"] == 1].any()
        facts += list(shown)
    given = {"A_eq": np.array(facts), "b_eq": np.array(facts) @ counts.ravel()}
    for group in [*cells.reshape(counts.size, -1), *cells.sum(0), *cells.sum(1)]:
        if 0 < group @ counts.ravel() < 5:
            assert -linprog(-group, **given).fun - linprog(group, **given).fun >= 0.99


def test_a_rare_category_is_not_named_and_cannot_be_asked_after(study_of, wire):
    site = groups_of(common=50, middling=20, **{"Fabry disease": 2})
    study = study_of([site, groups_of(common=30, middling=30)])
    counts = study.value_counts("g")
    study.describe(), study.describe(by="g"), study.table_one(by="g"), study.crosstab("g", "g")
    assert "Fabry" not in wire.text()
    assert counts.fillna(-1).to_dict() == {"common": 80, "middling": -1}
    guesses = {"column": "g", "levels": ["Fabry disease", "gout"]}
    sent = CellCounts([guesses], {}).compute(Rows(table_of(site), Limits()))
    assert (sent["0"].tolist(), sent["0 hidden"].tolist()) == ([[0], [0]], [[1], [1]])


def test_a_small_groups_mean_cannot_be_had_from_the_overall_one(study_of):
    sites = [groups_of(p=3, q=20, r=60), groups_of(p=40, q=40, r=40)]
    result = study_of(sites).describe("x", by="g")["x"]
    assert result.loc[["p", "q"]].isna().all(axis=None)
    pooled = pd.concat(sites)
    assert result["mean"]["r"] == pytest.approx(pooled.x[pooled.g == "r"].mean())


def test_the_values_of_a_row_in_no_group_cannot_be_had_from_the_overall_mean(study_of):
    site = groups_of(p=30, q=20, r=60)
    site.loc[0, "g"] = None
    result = study_of([site]).describe("x", by="g")["x"]
    assert result["mean"].isna().tolist() == [False, True, False]
    assert result["count"].tolist() == [29, 20, 60]
    assert result["50%"].notna().all()


def test_a_group_with_few_values_is_as_small_as_one_with_few_rows(study_of):
    site = groups_of(p=30, q=20, r=60)
    site.loc[2:29, "x"] = None
    result = study_of([site]).describe("x", by="g")["x"]
    assert result[["count", "mean", "50%"]].isna().all(axis=1).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "values",
    [[0] * 97 + [1] * 3, [0] * 50 + [1] * 48 + [2] * 2, [8.5, 1.5, 70, 3] + [0] * 96],
    ids=["a rare flag", "three values", "nearly all zero"],
)
def test_a_mean_that_would_count_a_small_group_stays(study_of, wire, values):
    result = study_of([{"x": values}]).describe()["x"]
    assert (result["count"], result["25%"]) == (100, 0)
    assert result[["mean", "std"]].isna().all()
    assert not {2, 3, 4, sum(values)} & set(wire.numbers())


def test_no_single_value_can_be_found_by_asking_for_ranks(study_of):
    values = np.random.default_rng(0).lognormal(3, 1, 103)
    found = study_of([{"x": values}]).quantiles("x", np.linspace(1e-9, 1 - 1e-9, 300))
    assert found.nunique() == 20
    assert not np.isclose(found.to_numpy()[:, None], values, rtol=1e-6, atol=0).any()
    rows = Rows(table_of(pd.DataFrame({"x": values})), Limits())
    sent = RankCounts({}, [("x", 0, 0, 64, float(value)) for value in values]).compute(rows)
    assert np.diff(np.unique(sent["at guess"][:, 0])).min() >= 5


def test_quantiles_do_not_count_the_rows_that_a_hidden_mean_would():
    found = set()
    for ones in range(23, 28):
        rows = Rows(table_of(pd.DataFrame({"x": [0] * (50 - ones) + [1] * ones})), Limits())
        found.add(RankCounts({}, [("x", 0, 0, 64, 1.0)]).compute(rows)["at guess"].tobytes())
    assert len(found) == 1


def test_a_crosstab_its_transpose_and_the_means_hide_the_same(study_of):
    rng = np.random.default_rng(0)
    tables = [[[27, 1, 18], [1, 22, 11], [20, 3, 5]], *rng.choice([2, 6, 9, 30, 40], (12, 4, 2))]
    for counts in tables:
        frame = frame_of(np.array(counts))
        study = study_of([frame.assign(b=frame.b.str[1].astype(int))])
        table = study.crosstab("a", "b")
        pd.testing.assert_frame_equal(pd.DataFrame(study.crosstab("b", "a").T), pd.DataFrame(table))
        means = study.describe("b", by="a")["b"]["mean"]
        assert means[table.isna().any(axis=1)].isna().all()


def test_a_histogram_does_not_show_where_the_greatest_value_lies(study_of):
    values = [*np.linspace(0, 29.9, 300), 75]
    counts = study_of([{"x": values}]).histogram("x", range(0, 101, 10))
    assert counts.iloc[3:].isna().all()
    assert counts.iloc[:3].fillna(-1).sort_values().tolist() == [-1, 100, 100]


def test_the_rows_outside_a_histogram_are_a_group_too(study_of):
    counts = study_of([{"x": [*np.linspace(0, 29.9, 300), 75]}]).histogram("x", [0, 10, 20, 30])
    assert counts.isna().sum() == 1


@pytest.mark.parametrize("names", [range(60), np.repeat(range(50), 6)], ids=["once", "six times"])
def test_identifiers_are_no_categories(study_of, wire, names):
    study = study_of([{"id": [f"patient {n}" for n in names], "x": range(len(names))}])
    for call in (study.value_counts, lambda by: study.describe("x", by=by)):
        with pytest.raises(flox.FloxError, match=r"'a' \(rejected\).* 'id' .* identifiers"):
            call("id")
    assert study.describe()["id"].dropna().to_dict() == {"count": len(names), "missing": 0}
    assert "patient " not in wire.text()


@pytest.mark.parametrize("bound", [3, 97])
def test_a_filter_may_neither_keep_nor_leave_out_a_few_rows(study_of, bound):
    with pytest.raises(flox.FloxError, match=r"endpoint 'a' .* keep, or leave out, fewer than 5"):
        study_of([{"x": range(100)}]).where("x", "<", bound).describe()


def test_a_site_with_a_few_rows_refuses_all(study_of, wards, wire):
    study = study_of([wards[0], wards[1][:4]])
    for call in (study.columns, study.describe, lambda: study.sum(lambda *_: {})):
        with pytest.raises(flox.FloxError, match=r"endpoint 'b' .* table has fewer than 5 rows"):
            call()


def test_a_function_may_not_return_the_rows(study_of, wards, wire):
    with pytest.raises(flox.FloxError, match="has an entry for each row"):
        study_of(wards).sum(lambda frame, config: {"stay": frame["stay"].fillna(0)})
    assert not wire.arrays()


def test_a_config_sets_the_limit_where_there_is_no_policy(study_of):
    site = frame_of(np.array([[1, 7], [9, 30]]))
    exact = study_of([site], config={"min_cell_count": 1}).crosstab("a", "b")
    assert exact.to_numpy().tolist() == [[1, 7], [9, 30]]
    assert study_of([site], config={"min_cell_count": 9}).value_counts("a").isna().all()
