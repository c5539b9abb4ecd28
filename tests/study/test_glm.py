"""A study's regressions, against statsmodels on the pooled table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import flox
from flox.analysis.models import design, newton

FAMILIES = {
    name: getattr(sm.families, name.title())() for name in ("gaussian", "binomial", "poisson")
}


def pooled_fit(formula, frames, family):
    """statsmodels takes its errors from before its last step, so it fits once more."""
    model = smf.glm(formula, pd.concat(frames, ignore_index=True), family=FAMILIES[family])
    return model.fit(model.fit(tol=1e-13, maxiter=30).params, maxiter=2)


def assert_same(fit, expected):
    assert list(fit.params.index) == list(expected.params.index)
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(fit.bse, expected.bse, rtol=2e-9)
    assert fit.nobs == expected.nobs
    assert fit.attrs["exchanges"] <= 10


def sites_of(rows=900, **columns):
    """Three sites with the normal columns a and b, and others from `function(frame, rng)`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    for name, function in columns.items():
        frame[name] = function(frame, rng)
    return [frame[start::3] for start in range(3)]


def coin(odds):
    return lambda f, rng: (odds(f) > rng.logistic(size=len(f))).astype(int)


def counts(log_mean):
    return lambda f, rng: rng.poisson(np.exp(log_mean(f)))


def flag(share):
    return lambda f, rng: (rng.random(len(f)) < share).astype(int)


@pytest.mark.parametrize(
    ("family", "target"), [("gaussian", "stay"), ("binomial", "smoker"), ("poisson", "days")]
)
def test_a_fit_equals_statsmodels(study_of, wards, monkeypatch, family, target):
    """Some values are missing, one site lacks a category, and the rows take several blocks."""
    monkeypatch.setattr(design, "_BLOCK_CELLS", 1)
    monkeypatch.setattr(design, "_LEAST_BLOCK_ROWS", 128)
    wards = [ward.assign(days=ward.stay.round(), plan=ward.index % 3 * 5) for ward in wards]
    features = ["age", "stage", "plan", "sex"]
    fit = study_of(wards).glm(target, features, family=family, categorical="PLAN")
    expected = pooled_fit(f"{target} ~ age + stage + C(plan) + sex", wards, family)
    assert_same(fit, expected)
    np.testing.assert_allclose(fit.pvalues, expected.pvalues, rtol=1e-5, atol=1e-300)
    pd.testing.assert_frame_equal(fit.conf_int(0.1), expected.conf_int(0.1), rtol=1e-7)
    pd.testing.assert_frame_equal(fit.cov_params(), expected.cov_params(), rtol=1e-7)
    assert fit.scale == pytest.approx(expected.scale, rel=1e-10)
    assert fit.attrs["rows_left_out"] == 1400 - expected.nobs > 0
    assert f"missing value: {1400 - fit.nobs} rows" in repr(fit)


def test_the_rand_experiment(study_of):
    features = ["logc", "idp", "lpi", "fmde", "physlm", "disea", "hlthg", "hlthf", "hlthp"]
    rand = pd.read_csv(Path(sm.datasets.randhie.__file__).parent / "src/randhie.csv")
    sites = [site[["mdvis", *features]] for _, site in rand.groupby("site")]
    fit = study_of(sites).glm("mdvis", features, family="poisson")
    assert_same(fit, pooled_fit("mdvis ~ " + "+".join(features), sites, "poisson"))


HARD = {
    "large means": ("poisson", {"y": counts(lambda f: 13 + 1.5 * f.a - f.b)}),
    "a small group with far larger counts": (
        "poisson",
        {"a": flag(0.04), "y": counts(lambda f: 7 * f.a + f.b / 2)},
    ),
    "a skewed feature": (
        "poisson",
        {"a": lambda f, _: np.exp(f.a), "y": counts(lambda f: 1 + np.log(f.a))},
    ),
    "a rare outcome": ("binomial", {"rows": 15_000, "y": coin(lambda f: -7 + 2 * f.a)}),
    "strong effects": ("binomial", {"y": coin(lambda f: 8 * f.a - 5 * f.b)}),
    "almost collinear": (
        "binomial",
        {"y": coin(lambda f: f.a + f.b), "b": lambda f, _: f.a + 2e-5 * f.b},
    ),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_data_takes_at_most_ten_exchanges(study_of, case):
    family, columns = HARD[case]
    sites = sites_of(**columns)
    fit = study_of(sites).glm("y", ["a", "b"], family=family)
    assert_same(fit, pooled_fit("y ~ a + b", sites, family))


@pytest.mark.parametrize("family", FAMILIES)
def test_neither_a_large_mean_nor_a_scale_costs_precision(study_of, family):
    """statsmodels gets the columns in a form that it can fit, which differs from them exactly."""
    shift = 1e9 * (family == "gaussian")
    plain = sites_of(y=coin(lambda f: f.a - f.b), a=lambda f, _: 1e9 + f.a / 100 - 1e9)
    odd = [f.assign(a=f.a + 1e9, b=f.b * 2.0**-40, y=f.y + shift) for f in plain]
    fit = study_of(odd).glm("y", ["a", "b"], family=family)
    expected = pooled_fit("y ~ a + b", plain, family)
    change = np.array([[1, -1e9, 0], [0, 1, 0], [0, 0, 2.0**40]])
    np.testing.assert_allclose(fit.params, change @ expected.params + [shift, 0, 0], rtol=1e-9)
    variances = np.diag(change @ expected.cov_params().to_numpy() @ change.T)
    np.testing.assert_allclose(fit.bse, np.sqrt(variances), rtol=1e-9)
    assert fit.attrs["exchanges"] <= 10


@pytest.mark.parametrize(
    ("values", "given", "sign", "said"),
    [
        ([False, True], None, 1, "of y."),
        (["no", "yes"], None, 1, "of y being 'yes'"),
        (["no", "yes"], "no", -1, "of y being 'no'"),
        ([1, 2], np.int64(2), 1, "of y being 2"),
        ([False, True], False, -1, "of y being 0"),
    ],
)
def test_a_binomial_target_has_any_two_values(study_of, values, given, sign, said):
    sites = sites_of(y=coin(lambda f: f.a))
    sites[2] = sites[2].assign(y=0)
    named = [site.assign(y=np.array(values)[site.y]) for site in sites]
    fit = study_of(named).glm("y", "a", family="binomial", event_value=given)
    np.testing.assert_allclose(sign * fit.params, pooled_fit("y ~ a", sites, "binomial").params)
    assert said in repr(fit)


def test_a_filter_may_leave_a_site_no_rows_and_a_model_may_have_no_features(study_of, wards):
    fit = study_of(wards).where("stage", "==", "III").glm("smoker", [], family="binomial")
    assert_same(fit, pooled_fit("smoker ~ 1", [w[w.stage == "III"] for w in wards], "binomial"))
    assert fit.attrs["rows_by_site"]["c"] == 0


def test_a_perfect_linear_fit_is_no_error(study_of):
    study = study_of(sites_of(y=lambda f, _: 3 + 2 * f.a, same=lambda *_: 7.5))
    for target, params in [("y", [3, 2, 0]), ("same", [7.5, 0, 0])]:
        fit = study.glm(target, ["a", "b"], family="gaussian")
        np.testing.assert_allclose([fit.params, fit.bse], [params, [0, 0, 0]], atol=1e-12)


SEPARATED = {
    "complete": ("binomial", {"y": lambda f, _: (f.a > 0.2) * 1}),
    "complete in few rows": ("binomial", {"rows": 90, "y": lambda f, _: (f.a > 0) * 1}),
    "by a copy": ("binomial", {"a": flag(0.5), "y": lambda f, _: f.a}),
    "a group without events": ("binomial", {"a": flag(0.1), "y": coin(lambda f: f.b - 99 * f.a)}),
    "but for ties": (
        "binomial",
        {"a": lambda f, _: (2 * f.a).round(), "y": coin(lambda f: 99 * f.a)},
    ),
    "a group of zeros": ("poisson", {"a": flag(0.1), "y": counts(lambda f: f.b - 99 * f.a)}),
}


@pytest.mark.parametrize("least", [1, 5])
@pytest.mark.parametrize("case", SEPARATED)
def test_separation_is_named(study_of, case, least):
    family, columns = SEPARATED[case]
    study = study_of(sites_of(**columns), config={"min_cell_count": least})
    with pytest.raises(flox.FloxError, match="there is separation by 'a'"):
        study.glm("y", ["a", "b"], family=family)


@pytest.mark.parametrize(
    ("target", "features", "options", "message"),
    [
        ("a", ["b", "count", "flag", "total"], {}, "collinear: 'total' follows from 'b', 'flag'"),
        ("a", ["flag", "word"], {}, r"collinear: 'flag' follows from 'word\[T.yes\]'"),
        ("a", ["b", "same"], {}, "'same' is constant"),
        ("a", ["b", "zero"], {}, "'zero' is constant"),
        ("a", ["b", "same"], {"categorical": "same"}, "'same' is constant"),
        ("a", ["b", "huge"], {}, "overflow"),
        ("a", ["day"], {}, "'day' must hold numbers, but it holds dates"),
        ("a", ["bb"], {}, "no column 'bb'"),
        ("word", ["b"], {}, "'word' of a gaussian model must hold numbers"),
        ("count", ["b"], {"family": "binomial"}, "'count' must hold only 0 and 1"),
        ("zero", ["b"], {"family": "binomial"}, "'zero' has the same value in every row"),
        ("three", ["b"], {"family": "binomial"}, "'three' must have two values"),
        ("word", ["b"], {"family": "binomial", "event_value": "Yes"}, "which has 'no', 'yes'"),
        ("total", ["a"], {"family": "poisson"}, "'total' must hold counts, but has a negative"),
        ("zero", ["a"], {"family": "poisson"}, "not all zero"),
        ("a", ["b"], {"family": "logit"}, "family must be one of"),
        ("a", ["b"], {"event_value": 1}, "event_value is for a binomial target"),
        ("a", ["b", "A"], {}, "has the column 'a' twice"),
        ("a", ["b"], {"categorical": "flag"}, "not among the features"),
        ("a", ["Intercept"], {}, "name of a model's constant"),
    ],
)
def test_bad_input_gets_a_plain_message(study_of, target, features, options, message):
    sites = sites_of(
        count=counts(lambda f: 1 + 0 * f.a),
        flag=flag(0.5),
        word=lambda f, _: f.flag.map({0: "no", 1: "yes"}),
        three=lambda f, rng: rng.choice(list("pqr"), len(f)),
        total=lambda f, _: f.b + 3 * f.flag,
        same=lambda *_: 0.1,
        zero=lambda *_: 0,
        huge=lambda f, _: f.b * 1e200,
        day=lambda *_: "2024-05-01",
    )
    with pytest.raises(flox.FloxError, match=message):
        study_of(sites).glm(target, features, **{"family": "gaussian", **options})


def test_a_fit_that_has_not_converged_is_no_result(study_of, monkeypatch):
    monkeypatch.setattr(newton, "MAX_STEPS", 2)
    with pytest.raises(flox.FloxError, match="did not converge in 2 steps"):
        study_of(sites_of(y=coin(lambda f: f.a))).glm("y", "a", family="binomial")


def test_a_result_is_shown_safely_and_saved(study_of, tmp_path):
    levels = ["$a$", "<script>\x1b[2J"]
    sites = sites_of(g=lambda f, rng: rng.choice(levels, len(f)), b=lambda f, _: f.b * 1e9)
    fit = study_of(sites, output_dir=tmp_path / "out").glm("a", ["g", "b"], family="gaussian")
    for shown in (fit, fit.summary()):
        assert "900 rows at 3 sites" in repr(shown) and "\x1b" not in repr(shown)
        assert f"{fit.params['b']:.4g}" in repr(shown)
        assert "&lt;script&gt;" in (page := shown._repr_html_()) and "<script" not in page
        assert "Linear regression of a" in page
    saved = pd.read_csv(tmp_path / "out/001-glm.csv", index_col="term")
    np.testing.assert_allclose(saved[["coef", "std err"]].T, [fit.params, fit.bse], rtol=1e-12)
    call = json.loads((tmp_path / "out/study.jsonl").read_text())
    assert (call["arguments"]["features"], call["rows"]) == (["g", "b"], 900)
