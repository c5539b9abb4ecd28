"""A study under masks gives what a plain one does."""

import numpy as np
import pandas as pd
import pytest

import flox

ROW = pd.DataFrame({"age": [50], "stay": [3], "stamp": [1e9], "smoker": [1], "stage": ["II"]})


@pytest.mark.parametrize(
    "call",
    [
        lambda study: study.describe(),
        lambda study: study.describe(["stamp", "stage"], by="sex"),
        lambda study: study.where("age", ">", 50).crosstab("stage", "smoker"),
        lambda study: study.histogram("age", range(0, 120, 10), by="sex"),
        lambda study: study.columns(),
        lambda study: study.glm("stay", ["stamp", "stage"], family="gaussian").to_frame(),
        lambda study: study.glm("sex", ["age", "stay", "stamp"], family="binomial").to_frame(),
        lambda study: study.glm("stay", ["age", "sex"], family="poisson").to_frame(),
        lambda study: study.cox("stay", "smoker", ["age", "stage"]).to_frame(),
        lambda study: study.kaplan_meier("stay", "smoker", bins=[2, 3, 5, 20, 50], by="sex"),
        lambda study: pd.DataFrame(study.client("sex").transform(ROW)),
    ],
)
def test_the_statistics_are_the_same(study_of, wards, call):
    plain, masked = (call(study_of(wards, secure=secure)) for secure in (False, True))
    pd.testing.assert_frame_equal(masked, plain, rtol=1e-9, atol=0)


def test_own_sums_of_any_size_and_type_are_exact(study_of, wards, wire):
    def parts(frame, config):
        is_first = config["endpoint"] == "a"
        return {
            "tiny": np.full(2, 1e-20),
            "huge": -1e30,
            "mixed": 1 if is_first else 0.5,
            "n": 2**55 + 1,
        }

    sums = study_of(wards, secure=True).sum(parts)
    assert sums["tiny"].tolist() == [3 * 1e-20] * 2
    assert (sums["huge"], sums["mixed"], int(sums["n"])) == (3 * -1e30, 2, 3 * (2**55 + 1))
    assert sums.attrs["rows"] == 1400 and sums.attrs["rows_by_site"] is None


def test_no_site_shows_its_rows_or_its_categories(study_of, wards, wire):
    counts = study_of(wards, secure=True).value_counts("stage")
    assert "1,400 rows at 3 sites: a, b, c." in repr(counts) and "III" in counts
    assert "III" not in wire.text() and "samples_count" not in wire.text()
    assert np.abs(wire.numbers()).min() > 2**32


def test_the_keys_of_ones_own_sums_are_masked(study_of, wards, wire):
    sums = study_of(wards, secure=True).sum(
        lambda f, c: {"Fabry": f.sex.value_counts().sort_index()}
    )
    assert sums["Fabry"].sum() == 1400 and "Fabry" not in wire.text()


def test_a_fit_of_small_numbers_is_the_same(study_of, wards):
    small = [ward.assign(stay=ward.stay / 1e6) for ward in wards]
    plain, masked = (
        study_of(small, secure=secure).glm("stay", ["age"], family="poisson")
        for secure in (False, True)
    )
    pd.testing.assert_series_equal(masked.params, plain.params, rtol=1e-9)


def test_many_long_category_names_find_room(study_of):
    labels = [f"{'a very long label, ' * 20}{n}" for n in range(40)]
    sites = [{"g": np.repeat(labels[start : start + 20], 6)} for start in (0, 10, 20)]
    counts = study_of(sites, secure=True).value_counts("g")
    assert counts.to_dict() == pd.concat(map(pd.DataFrame, sites)).g.value_counts().to_dict()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda f, c: {"n": np.ones(f.stage.nunique())}, "'c' .* has other keys or shapes"),
        (lambda f, c: {f"n{c['endpoint'] == 'c'}": 1}, "only 5 of 6 sites have 'nFalse'"),
        (lambda f, c: {"n": f.age.to_numpy().sum()}, "'n' has a value that is NaN"),
        (lambda f, c: {"n": 1 / (c["endpoint"] != "b")}, r"'b' \(error\): ZeroDivisionError"),
    ],
)
def test_no_sum_covers_fewer_sites(study_of, wards, function, cause):
    with pytest.raises(flox.FloxError, match=cause):
        study_of([*wards, *wards[:1] * 3], secure=True).sum(function)


def test_two_sites_are_too_few(study_of, wards):
    with pytest.raises(flox.FloxError, match="needs 3 to 200 sites"):
        study_of(wards[:2], secure=True)
