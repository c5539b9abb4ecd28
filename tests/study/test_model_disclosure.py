"""What the sites keep to themselves in a model or a curve, whatever the controller asks."""

import numpy as np
import pandas as pd
import pytest
from lifelines.datasets import load_gbsg2
from scipy.special import softmax

import flox
from flox.analysis.limits import DisclosureError, Limits
from flox.analysis.models import likelihood
from flox.analysis.models.cox import CoxLikelihood
from flox.analysis.models.glm import GlmLikelihood
from flox.analysis.models.kaplan_meier import SurvivalCounts
from flox.analysis.rows import Rows
from flox.tables.reading import table_of


@pytest.fixture
def site():
    rng, place = np.random.default_rng(0), np.arange(200)
    return pd.DataFrame(
        {
            "x": rng.normal(size=200),
            "time": rng.exponential(10, 200),
            "died": place % 2,
            "sex": np.where(place < 100, "f", "m"),
            "illness": np.where(place < 3, "Fabry disease", "gout"),
            "rare": (place < 4) * 1,
            "mostly_zero": np.where(place < 3, place + 0.5, 0),
            "mostly_men": (place >= 98) + 1,
            "mostly_alive": np.where((place % 4 == 0) | (place == 1), "yes", "no"),
        }
    )


def feature(site, column):
    levels = None if site[column].dtype.kind in "if" else sorted(set(site[column]))
    return {"column": column, "levels": levels, "centres": [0] * len((levels or [0, 0])[1:])}


def rows_of(frame):
    return Rows(table_of(frame), Limits())


REFUSED = [
    (["illness"], "died", "'illness' has a category with fewer than 5 rows. Merge"),
    (["rare"], "died", "'rare' has so few different values"),
    (["mostly_zero"], "died", "'mostly_zero' has so few different values"),
    (["x"], "rare", "the events in 'rare'"),
    (["sex", "mostly_men"], "died", "crosstab of 'sex' with 'mostly_men'.* Leave out one"),
    (["mostly_alive"], "died", "crosstab of 'mostly_alive' with 'died'"),
]


@pytest.mark.parametrize(("features", "event", "message"), REFUSED)
def test_a_model_that_would_expose_a_few_rows_is_refused(
    study_of, site, wire, features, event, message
):
    study = study_of([site])
    with pytest.raises(flox.FloxError, match=f"endpoint 'a' .*{message}"):
        study.glm(event, features, family="binomial")
    with pytest.raises(flox.FloxError, match=f"endpoint 'a' .*{message}"):
        study.cox("time", event, features)
    assert "Fabry" not in wire.text()
    for arrays in wire.arrays():
        assert "score" not in arrays and not {1, 2, 3, 4} & {a.sum() for a in arrays.values()}


@pytest.mark.parametrize(("features", "event", "message"), REFUSED)
def test_a_controller_gains_nothing_by_skipping_the_first_exchange(site, features, event, message):
    design = [feature(site, column) for column in features]
    for statistic in (
        GlmLikelihood(features=design, family="binomial", target=event),
        CoxLikelihood(features=design, duration="time", event=event),
    ):
        asked = {**vars(statistic), "points": [[0] * (len(design) + statistic.has_constant)]}
        with pytest.raises(DisclosureError, match=message):
            type(statistic)(**asked).compute(rows_of(site))


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_target_of_two_values_is_protected_in_every_family(study_of, site, family):
    with pytest.raises(flox.FloxError, match="crosstab of 'mostly_alive' with 'died'"):
        study_of([site]).glm("died", "mostly_alive", family=family)


def test_a_model_has_at_most_a_parameter_for_three_rows(study_of, site):
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(15, 6)), columns=list("yabcde"))
    study = study_of([wide])
    assert study.glm("y", list("abcd"), family="gaussian").nobs == 15
    with pytest.raises(flox.FloxError, match=r"endpoint 'a' .* 6 parameters, .* a third"):
        study.glm("y", list("abcde"), family="gaussian")


def test_a_rare_value_cannot_be_guessed_as_the_event(site):
    refusals = set()
    for guess in ("Fabry disease", "measles"):
        with pytest.raises(DisclosureError) as refused:
            SurvivalCounts("time", "illness", guess, {}, [0, 10], [[0, 1]]).compute(rows_of(site))
        refusals.add(str(refused.value))
    assert len(refusals) == 1


def test_cox_counts_only_the_rows_that_were_ever_at_risk(study_of, site):
    site["group"] = np.where(site.index.isin(range(0, 12, 2)), "early", "usual")
    site.loc[range(0, 10, 2), "time"] = 0
    with pytest.raises(flox.FloxError, match="'group' has a category with fewer than 5"):
        study_of([site]).cox("time", "died", ["x", "group"])


def test_the_columns_are_checked_once(study_of, site, monkeypatch):
    checks, check = [], likelihood.check_columns
    monkeypatch.setattr(likelihood, "check_columns", lambda *given: checks.append(check(*given)))
    assert study_of([site]).glm("died", ["x", "sex"], family="binomial").attrs["exchanges"] > 3
    assert len(checks) == 1


@pytest.mark.parametrize("family", ["binomial", "poisson", "cox"])
def test_coefficients_that_pick_out_a_row_get_nothing(site, family):
    site.loc[site.time.idxmax(), "x"] = 4
    site.loc[(site.x > 2) & (site.x < 4), "x"] = 2  # Ties, on which the variances could spread.
    asked = {"features": [feature(site, "x")]}
    if family == "cox":
        model, points = CoxLikelihood, [[0.5], [30], [1e300]]
        asked |= {"duration": "time", "event": "died"}
    else:
        model, points = GlmLikelihood, [[0, 0.5], [-80, 30], [-3e6, 1e6]]
        asked |= {"family": family, "target": "died"}
    sent = model(**asked, points=points).compute(rows_of(site))
    assert sent.pop("withheld").tolist() == [0, 1, 1]
    assert all(array[0].all() and not array[1:].any() for array in sent.values())
    with pytest.raises(DisclosureError, match="most of the weight on fewer than 5"):
        model(**asked, points=points[1:2], must_answer=True).compute(rows_of(site))


@pytest.mark.parametrize("intercept", [0, -500])
def test_no_slope_gives_one_row_half_of_the_weight(intercept):
    trial = load_gbsg2()
    asked = {"features": [feature(trial, "progrec")], "family": "poisson", "target": "pnodes"}
    slopes = np.linspace(0, 0.007, 8)
    points = [[intercept, slope] for slope in slopes]
    withheld = GlmLikelihood(**asked, points=points).compute(rows_of(trial))["withheld"]
    shares = softmax(np.outer(slopes, trial.progrec), axis=1).max(axis=1)
    assert withheld[shares > 0.45].all() and not withheld[shares < 0.2].any()


def test_five_rows_of_equal_weight_are_enough(study_of, site):
    assert study_of([site[:5]]).glm("x", [], family="gaussian").nobs == 5


def test_a_fit_that_rests_on_one_row_is_refused_by_name(study_of, site):
    counts = site.assign(y=np.random.default_rng(1).poisson(3, 200))
    extreme = counts.copy()
    extreme.loc[0, ["x", "y"]] = 12, 10**6
    with pytest.raises(flox.FloxError, match=r"endpoint 'b' .* most of the weight"):
        study_of([counts, extreme]).glm("y", "x", family="poisson")


@pytest.mark.parametrize("seed", range(10))
def test_a_curves_counts_leave_once_and_none_is_small(study_of, wire, seed):
    rng = np.random.default_rng(seed)
    sites = [
        {"t": rng.gamma(3, 3, rows), "died": rng.random(rows) < 0.85}
        for rows in rng.integers(300, 900, 3)
    ]
    assert study_of(sites).kaplan_meier("t", "died", bins=range(14 + seed)).attrs["merged"]
    sent = [reply["counts"][0] for reply in wire.arrays() if "counts" in reply]
    assert len(sent) == len(sites)
    for events, censored, within in sent:
        assert not {1, 2, 3, 4} & {*events, *censored, *within, *(censored - within)}


def test_a_site_does_not_count_bins_that_it_never_agreed_to(site):
    edges = [0, np.sort(site.time)[2], 99]
    with pytest.raises(DisclosureError, match="bins would tell of fewer than 5"):
        SurvivalCounts("time", "died", None, {}, edges, [[0, 1, 2]], True).compute(rows_of(site))


@pytest.mark.parametrize("bins", [[*range(1, 200), 2000], range(1100, 1300), range(0, 400, 2)])
@pytest.mark.parametrize("rows", [(0, 1), (3, 4), (-2, -1)])
def test_no_reply_for_a_curve_follows_the_time_of_one_row(study_of, wire, bins, rows):
    """Two rows move apart, which keeps their order and the mean of their block."""
    times, replies = 50.5 + 20 * np.arange(60), []
    for apart in (0, 7):
        times[list(rows)] += -apart, apart
        wire.sent.clear()
        study_of([{"t": times, "died": 1}]).kaplan_meier("t", "died", bins=bins)
        replies.append(wire.numbers())
    np.testing.assert_array_equal(*replies)


@pytest.mark.parametrize(
    ("event", "by"), [("rare", None), ("died", "illness"), ("died", "mostly_alive")]
)
def test_a_curve_is_refused_where_even_one_bin_is_too_fine(study_of, site, wire, event, by):
    with pytest.raises(flox.FloxError, match=rf"endpoint 'a' .* one bin.* '{by or event}'"):
        study_of([site]).kaplan_meier("time", event, bins=[0, 10, 99], by=by)
    assert "Fabry" not in wire.text() and not any("counts" in each for each in wire.arrays())
