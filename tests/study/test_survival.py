"""A study's Cox models and Kaplan-Meier curves, against lifelines on the pooled table."""

import sys
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.datasets import load_gbsg2, load_lung, load_rossi
from scipy.special import logsumexp

import flox
from flox.analysis.limits import Limits
from flox.analysis.models.cox import CoxLikelihood
from flox.analysis.rows import Rows
from flox.tables.reading import table_of

pytestmark = pytest.mark.filterwarnings(r"ignore:Starting with pandas version 4")
EXACT = {"min_cell_count": 1}


@pytest.fixture(scope="module")
def clinics():
    """Three sites with unlike hazards, and times in whole days. One lacks the stage "III"."""
    rng = np.random.default_rng(1)

    def clinic(rows, days, stages):
        age, stage = rng.normal(60, 10, rows), rng.choice(stages, rows)
        until = rng.exponential(days * np.exp((60 - age) / 25 - (stage == "II")))
        followed = rng.exponential(60, rows)
        time, died = np.minimum(until, followed).round(), (until <= followed) * 1
        frame = pd.DataFrame({"time": time, "died": died, "age": age, "stage": stage})
        frame.loc[:6, "age"] = frame.loc[5:12, "time"] = None
        return frame

    stages = ["I", "II", "III"]
    return [clinic(900, 40, stages), clinic(700, 90, stages), clinic(500, 60, stages[:2])]


def assert_as_lifelines(fit, frames, duration, event):
    pooled = pd.concat([f.assign(site=n) for n, f in enumerate(frames)], ignore_index=True).dropna()
    pooled = pd.get_dummies(pooled, prefix_sep="[T.", drop_first=True)
    pooled.columns = [name + "]" * ("[" in name) for name in pooled]
    tight = {"precision": 1e-12, "r_precision": 1e-16}
    expected = CoxPHFitter().fit(pooled, duration, event, strata="site", fit_options=tight)
    columns = ["coef", "se(coef)", "z", "p", "coef lower 95%", "coef upper 95%", "exp(coef)"]
    columns += ["exp(coef) lower 95%", "exp(coef) upper 95%"]
    np.testing.assert_allclose(fit.summary(), expected.summary.loc[fit.params.index, columns], 1e-7)
    np.testing.assert_allclose(fit.hazard_ratios, expected.hazard_ratios_[fit.params.index])
    assert (fit.nobs, fit.events) == (len(pooled), pooled[event].sum())
    assert fit.attrs["exchanges"] <= 10


def test_cox_equals_lifelines_with_ties_and_a_site_without_events(study_of, clinics):
    sites = [*clinics, clinics[0].assign(died=0)]
    fit = study_of(sites).cox("time", "died", ["age", "stage"])
    assert list(fit.params.index) == ["stage[T.II]", "stage[T.III]", "age"]
    assert_as_lifelines(fit, sites, "time", "died")
    assert "stratified by site" in fit._repr_html_() and fit.attrs["rows_left_out"] == 52


def test_cox_on_the_lung_data(study_of):
    lung, features = load_lung(), ["age", "sex", "ph.ecog", "wt.loss"]
    sites = [site[["time", "status", *features]] for _, site in lung.groupby(lung.inst > 11)]
    assert_as_lifelines(study_of(sites).cox("time", "status", features), sites, "time", "status")


def test_cox_takes_any_mean_and_any_two_values_for_the_event(study_of, clinics):
    sites = [site.assign(age=site.age + 1e9 - 1e9) for site in clinics]
    odd = [s.assign(age=s.age + 1e9, died=s.died.map({0: "living", 1: "dead"})) for s in sites]
    fit = study_of(odd).cox("time", "died", ["age", "stage"], event_value="dead")
    assert_as_lifelines(fit, sites, "time", "died")


def test_hazards_that_differ_beyond_any_float_do_not_overflow():
    rng = np.random.default_rng(0)
    time, died = np.arange(60), rng.integers(0, 2, 60)
    x = -40.0 * time + rng.normal(0, 60, 60)
    rows = Rows(table_of(pd.DataFrame({"time": time, "died": died, "x": x})), Limits(**EXACT))
    features = [{"column": "x", "levels": None, "centres": [0]}]
    sent = CoxLikelihood(features=features, duration="time", event="died", points=[[1]]).compute(
        rows
    )
    expected = np.zeros(3)
    for row in np.flatnonzero(died):
        shares = np.exp(x[row:] - logsumexp(x[row:]))
        mean = shares @ x[row:]
        expected += logsumexp(x[row:]) - x[row], x[row] - mean, shares @ (x[row:] - mean) ** 2
    found = [sent[name].item() for name in ("loss", "score", "information")]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (("time", "died", ["age", "site"]), "'site' is constant within each site"),
        (("time", "died", ["age", "months"]), "collinear: 'months' follows from 'age'"),
        (("time", "died", ["age", "spared"]), "separation by 'spared'"),
        (("time", "died", ["age", "copy"]), "separation by 'copy'"),
        (("early", "died", ["age"]), "'early' must hold durations, but has a negative"),
        (("time", "coded", ["age"]), "'coded' must hold only 0 and 1"),
        (("time", "word", ["age"]), "event_value must be .* which has 'dead', 'living'"),
        (("time", "never", ["age"]), "no event at any site"),
        (("time", "died", []), "at least one feature"),
    ],
)
def test_cox_says_what_is_wrong(study_of, clinics, columns, message):
    sites = [
        f.assign(site=n * 0.1, months=f.age * 12, spared=(1 - f.died) * (f.index % 2), copy=f.time)
        .assign(early=f.time - 5, coded=f.died + 1, never=0)
        .assign(word=f.died.map({0: "living", 1: "dead"}))
        for n, f in enumerate(clinics)
    ]
    with pytest.raises(flox.FloxError, match=message):
        study_of(sites).cox(*columns)


def assert_curve(curve, frame, alpha=0.05):
    """It is that of lifelines once each time is moved to the right edge of its bin."""
    frame, ends = frame.dropna(subset="time"), list(curve.index)
    times = [next((end for end in ends if time <= end), ends[-1]) for time in frame.time]
    expected = KaplanMeierFitter(alpha).fit(
        times, frame.died * (frame.time <= ends[-1]), timeline=ends
    )
    np.testing.assert_allclose(curve["survival"], expected.survival_function_.iloc[:, 0], 1e-12)
    np.testing.assert_allclose(curve[["lower", "upper"]], expected.confidence_interval_, 1e-9)
    table = expected.event_table.reindex(ends, fill_value=0)
    np.testing.assert_array_equal(curve[["events", "censored"]], table[["observed", "censored"]])
    assert curve["at_risk"].tolist() == [sum(time >= end for time in times) for end in ends]


@pytest.mark.parametrize("edges", [[0, 10, 20, 40], [10, 20, 40]])
def test_a_curve_equals_lifelines_in_two_exchanges(study_of, clinics, edges):
    """Some times are zero, some lie on an edge, and some beyond the last."""
    curve = study_of(clinics).kaplan_meier("time", "died", bins=edges, alpha=0.1)
    assert (list(curve.index), curve.attrs["exchanges"]) == ([10, 20, 40], 2)
    assert (curve.attrs["merged"], curve.attrs["rows_left_out"]) == ([], 24)
    assert_curve(curve, pd.concat(clinics), 0.1)


def test_a_curve_may_start_at_one_end_at_zero_and_outlast_its_rows(study_of):
    site = pd.DataFrame({"time": [2, 2, 3, 4, 4], "died": [0, 1, 0, 1, 1]})
    assert_curve(study_of([site], config=EXACT).kaplan_meier("time", "died", bins=range(7)), site)


def test_each_group_has_its_own_merged_bins(study_of, clinics, tmp_path):
    study = study_of(clinics, output_dir=tmp_path / "out")
    curves = study.kaplan_meier("time", "died", bins=range(0, 300, 5), by="stage")
    assert len({tuple(edges) for edges in curves.attrs["edges"].values()}) == 3
    for stage, frame in pd.concat(clinics).groupby("stage"):
        edges = curves.attrs["edges"][stage]
        assert len(edges) > 3 and list(curves.loc[stage].index) == edges[1:]
        assert_curve(curves.loc[stage], frame)
        wide = [[a, b] for a, b in pairwise(edges) if b - a > 5]
        assert curves.attrs["merged"][stage] == wide
        assert "for {!r} were merged from {:g} to {:g}".format(stage, *wide[0]) in repr(curves)
        assert f"for {stage!r} ends at {edges[-1]:g}" in repr(curves)
    saved = pd.read_csv(tmp_path / "out/001-kaplan_meier.csv", index_col=["stage", "time"])
    np.testing.assert_allclose(saved, curves)


def four_sites(frame, seed=0):
    site = np.random.default_rng(seed).choice(4, len(frame), p=[0.35, 0.25, 0.2, 0.2])
    return [rows for _, rows in frame.groupby(site)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("width", "last", "by"), [(90, 2520, None), (365, 730, "horTh")])
def test_merging_moves_no_curve_by_more_than_its_limit(study_of, seed, width, last, by):
    trial = load_gbsg2().rename(columns={"cens": "died"})
    study = study_of(four_sites(trial, seed))
    curves = study.kaplan_meier("time", "died", bins=range(0, last + 1, width), by=by)
    for level, frame in trial.groupby(by) if by else [(slice(None), trial)]:
        assert_curve(curve := curves.loc[level], frame)
        unmerged = KaplanMeierFitter().fit(np.ceil(frame.time / width) * width, frame.died)
        assert (curve["survival"] - unmerged.predict(curve.index)).abs().max() < 0.05


@pytest.mark.parametrize(("secure", "where"), [(False, "endpoint 'b'"), (True, "a site")])
def test_a_curve_that_merging_would_distort_is_refused(study_of, secure, where):
    """One site's events all come late, and the others lose half of their rows before that."""
    usual = pd.DataFrame({"time": np.repeat([1, 2, 3], 40), "died": [0, 0, 0, 1] * 20 + [1] * 40})
    odd = pd.DataFrame({"time": [1, 2, *[3] * 10], "died": 1})
    with pytest.raises(flox.FloxError, match=f"no curve: .* at {where}, .* by 0.05"):
        study_of([usual, odd, usual], secure=secure).kaplan_meier("time", "died", bins=range(4))


def test_without_censoring_a_curve_keeps_its_last_edge(study_of):
    rossi = load_rossi().rename(columns={"week": "time", "arrest": "died"})
    curve = study_of(four_sites(rossi)).kaplan_meier("time", "died", bins=range(0, 53, 4))
    exact = KaplanMeierFitter().fit(rossi.time, rossi.died).predict(curve.index)
    np.testing.assert_allclose(curve["survival"], exact)
    assert len(curve) > 1 and curve.index[-1] == 52 and "does not move it" in repr(curve)


def test_sites_that_code_events_differently_get_no_curve(study_of, clinics):
    study = study_of([clinics[0], clinics[1].assign(died=clinics[1].died + 1)])
    with pytest.raises(flox.FloxError, match="'died' must have two values, but has 0, 1, 2"):
        study.kaplan_meier("time", "died", bins=[0, 20, 40], event_value=1)


def test_a_number_of_bins_does_not_follow_the_longest_time(study_of, clinics):
    site = clinics[0].copy()
    curve = study_of([site]).kaplan_meier("time", "died", bins=4)
    assert_curve(curve, site)
    assert site.time.quantile(0.98) < curve.index[-1] < site.time.quantile(0.998)
    site.loc[site.time.idxmax(), "time"] = 1e6
    assert study_of([site]).kaplan_meier("time", "died", bins=4).equals(curve)


@pytest.mark.parametrize(
    ("duration", "event", "options", "message"),
    [
        ("early", "died", {}, "'early' must hold durations, but has a negative"),
        ("stage", "died", {}, "'stage' must hold numbers"),
        ("time", "word", {}, "event_value must be the value that marks an event"),
        ("time", "word", {"event_value": "Dead"}, "which has 'dead', 'living'"),
        ("time", "died", {"event_value": "dead"}, "which has 0, 1"),
        ("time", "died", {"bins": [-1, 5]}, "finite and not negative"),
        ("time", "died", {"bins": [0, np.inf]}, "finite and not negative"),
        ("time", "died", {"alpha": 95}, "alpha"),
    ],
)
def test_a_curve_says_what_is_wrong(study_of, clinics, duration, event, options, message):
    site = clinics[0].assign(early=lambda f: f.time - 5)
    site["word"] = site.died.map({0: "living", 1: "dead"})
    with pytest.raises(flox.FloxError, match=message):
        study_of([site]).kaplan_meier(duration, event, **{"bins": [0, 50], **options})


def test_the_plot_has_a_line_for_each_group(study_of, clinics):
    names = {"I": "_first", "II": r"$\oops$", "III": "<b>"}
    study = study_of([site.assign(stage=site.stage.map(names)) for site in clinics])
    curves = study.kaplan_meier("time", "died", bins=[0, 15, 40], by="stage")
    (chart,) = (figure := curves.plot()).axes
    assert figure._repr_png_().startswith(b"\x89PNG") and "<b>" not in curves._repr_html_()
    assert [text.get_text() for text in chart.get_legend().texts] == [r"\$\oops\$", "<b>", "_first"]
    assert list(chart.lines[2].get_ydata()) == [1, *curves.loc["_first"]["survival"]]
    (chart,) = study.kaplan_meier("time", "died", bins=[0, 15, 40]).plot().axes
    assert list(chart.lines[0].get_xdata()) == [0, 15, 40]


def test_a_group_name_cannot_steer_a_terminal(study_of, clinics):
    study = study_of([site.assign(stage=site.stage + "\x1b[2J") for site in clinics])
    shown = repr(study.kaplan_meier("time", "died", bins=[0, 40], by="stage"))
    assert "III" in shown and "\x1b" not in shown


def test_the_plot_names_its_extra(study_of, clinics, monkeypatch):
    curve = study_of(clinics).kaplan_meier("time", "died", bins=[0, 40])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(flox.FloxError, match=r"\[plots\]"):
        curve.plot()
