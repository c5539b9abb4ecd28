"""Histograms of scores leave a site only if its policy allows them."""

import pytest

import flox
from flox.client.entry import execute
from flox.core.messages import Reply, Request
from flox.core.metrics.auc import HISTOGRAM_PREFIX
from flox.trainers import DeltaTrainer
from flox.transfer.code.program import Program

AUC = {"auc": True, "evaluate": True}


def evaluations(site):
    return [line for line in site.audit() if line["kind"] in ("evaluate", "probe")]


def test_a_check_refuses_auc_before_any_file_is_read(site):
    (row,) = site.controller(config=AUC).check().rows
    assert "site policy (allow_auc)" in row["problem"]
    assert [(line["status"], line["files"]) for line in evaluations(site)] == [("rejected", [])]
    assert site.controller(config={"auc": True}).check().ok


def test_auc_is_refused_until_the_site_allows_it(site):
    with pytest.warns(flox.FloxWarning, match="allow_auc"):
        assert site.run(config=AUC).rounds[0].get("eval_auc") is None
    site.rules("allow_auc: true")
    # Every row has the same features, and so the same score.
    assert site.run(config=AUC).rounds[0]["eval_auc"] == 0.5


def test_a_trainers_own_histogram_is_refused_too(site):
    class Binning(DeltaTrainer):
        def evaluate(self, weights, data, config):
            return flox.Evaluation(10, {}, counts={f"{HISTOGRAM_PREFIX}own/0.73": 1})

    with pytest.warns(flox.FloxWarning, match="allow_auc"):
        site.run(Binning(), config={"evaluate": True})
    assert [line["status"] for line in evaluations(site)] == ["rejected"]


def test_an_update_leaves_without_its_histogram(site):
    class Binning(DeltaTrainer):
        def fit(self, weights, data, config):
            return flox.Update(weights, 10, counts={f"{HISTOGRAM_PREFIX}own/0.73": 1, "rows": 10})

    request = Request("t", "train", {"round": 1}).encode()
    program = Program({"client": flox.Client(), "trainer": Binning()})
    reply, _ = execute(request, program, lambda: Binning().initial_weights(0))
    assert Reply.decode(reply).result["update_counts"] == {"rows": 10}
