"""A score is that of the pooled rows, however they are dealt to sites."""

import math

import numpy as np
import pytest
from sklearn import metrics

import flox
from flox.core.metrics.perplexity import token_counts
from flox.trainers import DeltaTrainer, MLPTrainer
from tests.trainers.contract import save

EVALUATE = {"evaluate": True}


class Reporting(DeltaTrainer):
    def fit(self, weights, data, config):
        given = config["scores"]
        return flox.Update(weights, 4, given["metrics"], denominators=given.get("denominators"))

    def evaluate(self, weights, data, config):
        return flox.Evaluation(4, **config["scores"])


def scored(federate, *sites, trainer=None):
    configs = {f"site-{i}": {"scores": {"metrics": {}, **site}} for i, site in enumerate(sites)}
    run = federate(trainer or Reporting(), configs, config=EVALUATE).run(1, progress=False)
    return run.rounds[-1]


def test_a_mean_over_tokens_is_pooled_by_tokens(federate):
    def site(accuracy, loss, tokens):
        return {
            "metrics": {"accuracy": accuracy, "per_row": accuracy},
            "denominators": {"accuracy": tokens},
            "counts": token_counts(loss * tokens, tokens),
        }

    row = scored(federate, site(0, 5.0, 4), site(1, 2.0, 200), site(0.3, 9.0, 0))
    assert row["eval_accuracy"] == row["train_accuracy"] == 200 / 204
    assert row["eval_per_row"] == pytest.approx(1.3 / 3)
    assert row["eval_perplexity"] == pytest.approx(math.exp(420 / 204))


def test_counts_without_summarize_appear_as_totals_and_replace_no_metric(federate):
    first = {"metrics": {"hits": 0.5}, "counts": {"alarms": 2, "hits": 2}}
    second = {"metrics": {"hits": 1.0}, "counts": {"alarms": 5, "hits": 4, "rare": 1}}
    row = scored(federate, first, second)
    assert (row["eval_alarms"], row["eval_rare"], row["eval_hits"]) == (7, 1, 0.75)


def test_a_summarize_of_the_users_sees_its_own_counts_and_loses_no_built_in_metric(federate):
    class Summarizing(Reporting):
        def summarize(self, counts):
            return {"kinds": len(counts)}

    row = scored(federate, {"counts": {"a": 1, **token_counts(2, 2)}}, trainer=Summarizing())
    assert (row["eval_kinds"], row["eval_perplexity"]) == (1, pytest.approx(math.e))


def test_a_site_whose_loss_overflows_is_not_left_out_of_the_score(federate):
    class Overflowing(DeltaTrainer):
        def evaluate(self, weights, data, config):
            return flox.Evaluation(4, {"loss": math.inf if config["endpoint"] == "a" else 1.0})

    run = federate(Overflowing(), "ab", config=EVALUATE).run(1, progress=False)
    assert run.rounds[-1]["eval_loss"] == math.inf


def test_negative_denominators_are_rejected(federate):
    good, bad = ({"metrics": {"loss": n}, "denominators": {"loss": n}} for n in (2, -1))
    with pytest.warns(flox.FloxWarning, match="site-1.*denominators"):
        assert scored(federate, good, bad)["eval_loss"] == 2


@pytest.mark.parametrize("seed", range(4))
def test_the_mlps_scores_are_scikit_learns_on_the_pooled_rows(seed, federate, tmp_path):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=300)
    x = (rng.normal(size=(300, 4)) + 0.5 * y[:, None]).astype(np.float32)
    matrix = rng.normal(size=(4, 2)).astype(np.float32) * 10**seed  # The later ones saturate.
    weights = {"layer0.weight": matrix, "layer0.bias": np.zeros(2, np.float32)}
    # Sorted by label, so that most sites have one class.
    shares = np.split(np.argsort(y), np.sort(rng.choice(np.arange(1, 300), 4, replace=False)))
    configs = {}
    for i, share in enumerate(shares):
        folder = save(save(tmp_path / str(i), x, y), x[share], y[share], "test")
        configs[str(i)] = {"path_dir": folder, "batch_size": int(rng.integers(1, 99))}
    config = {**EVALUATE, "auc": True, "learning_rate": 0}
    options = {"config": config, "initial_weights": weights, "test_data": (x, y)}
    (row,) = federate(MLPTrainer([4, 2]), configs, **options).run(1, progress=False).rounds

    logit = x.astype(float) @ (matrix[:, 1].astype(float) - matrix[:, 0])
    expected = {
        "auc": metrics.roc_auc_score(y, logit),
        "loss": np.logaddexp(0, np.where(y, -logit, logit)).mean(),
        "accuracy": metrics.accuracy_score(y, logit > 0),
        "f1": metrics.f1_score(y, logit > 0),
    }
    for source in ("eval", "test"):
        assert {name: row[f"{source}_{name}"] for name in expected} == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        (MLPTrainer([4, 3]), "auc needs two classes, but the model has 3"),
        (MLPTrainer([4, 1], task="regression"), "auc needs two classes"),
        (Reporting(), "Reporting.evaluate does not read it"),
    ],
)
def test_an_auc_that_cannot_be_given_is_refused_before_training(trainer, message, federate):
    config = {"auc": True, "scores": {"metrics": {}}}
    controller = federate(trainer, config=config, test_data=(np.zeros((2, 4)), np.arange(2)))
    with pytest.raises(flox.FloxError, match=message):
        controller.run(1, progress=False)
