"""What the sites keep to themselves in a model or a curve, whatever the controller asks."""

import numpy as np
import pandas as pd
import pytest

import flox
from flox.analysis.limits import DisclosureError, Limits
from flox.analysis.models import likelihood
from flox.analysis.models.cox import CoxLikelihood
from flox.analysis.models.glm import GlmLikelihood
from flox.analysis.models.kaplan_meier import SurvivalCounts, pool_times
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
            SurvivalCounts("time", "illness", guess, {}, [10]).compute(rows_of(site))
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
    with pytest.raises(DisclosureError, match="nearly all of the weight on fewer than 5"):
        model(**asked, points=points[1:2], must_answer=True).compute(rows_of(site))


def test_a_fit_that_rests_on_one_row_is_refused_by_name(study_of, site):
    counts = site.assign(y=np.random.default_rng(1).poisson(3, 200))
    extreme = counts.copy()
    extreme.loc[0, ["x", "y"]] = 12, 10**6
    with pytest.raises(flox.FloxError, match=r"endpoint 'b' .* nearly all of the weight"):
        study_of([counts, extreme]).glm("y", "x", family="poisson")


def test_no_small_count_leaves_for_a_curve(study_of, site, wire):
    study = study_of([site, site[:120].assign(time=lambda f: f.time * 2)])
    curves = study.kaplan_meier("time", "died", bins=range(0, 90, 2))
    assert len(curves) > 4 and curves.attrs["merged"]
    replies = wire.arrays()
    for first, second in zip(replies[::2], replies[1::2], strict=True):
        assert {k: a.shape for k, a in first.items()} == {k: a.shape for k, a in second.items()}
    for reply in replies:
        assert not {1, 2, 3, 4} & set(reply["counts"].ravel())
        assert reply["merge"].sum() == (not reply["counts"].any())


@pytest.mark.parametrize("seed", range(10))
def test_each_merged_bin_is_as_short_as_all_sites_allow(seed):
    rng, ends = np.random.default_rng(seed), list(range(1, 25))
    sites = [
        pd.DataFrame({"t": rng.gamma(3, 3, rows), "died": rng.random(rows) < 0.7})
        for rows in rng.integers(60, 400, 3)
    ]

    def is_allowed(start, end):
        """Whether all may tell of this bin. The last has the rows that outlast it, as censored."""
        inside = (f[(f.t > start) & (f.t <= (end if end < 24 else np.inf))] for f in sites)
        return all((f.died & (f.t <= 24)).value_counts().ge(5).all() for f in inside)

    expected = [0]
    for end in ends:
        if is_allowed(expected[-1], end) and (end == 24 or is_allowed(end, 24)):
            expected.append(end)

    def ask(statistic):
        parts = [statistic.compute(rows_of(frame)) for frame in sites]
        return {name: sum(part[name] for part in parts) for name in parts[0]}

    assert pool_times(ask, SurvivalCounts("t", "died", None, {}, ends)).ends == expected[1:]


@pytest.mark.parametrize(
    ("event", "by"), [("rare", None), ("died", "illness"), ("died", "mostly_alive")]
)
def test_a_curve_is_refused_where_even_one_bin_is_too_fine(study_of, site, wire, event, by):
    with pytest.raises(flox.FloxError, match=rf"endpoint 'a' .* one bin.* '{by or event}'"):
        study_of([site]).kaplan_meier("time", event, bins=[0, 10, 99], by=by)
    assert "Fabry" not in wire.text() and not any("counts" in each for each in wire.arrays())
