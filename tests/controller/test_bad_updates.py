import numpy as np
import pytest

import flox


def spoiled(how, weights):
    good = flox.Update({name: array + 100 for name, array in weights.items()}, 5)
    changes = {
        "nan": {"bias": np.array([0, np.nan], np.float32)},
        "infinity": {"bias": np.array([0, -np.inf], np.float32)},
        "broadcastable": {"matrix": np.ones((1, 2), np.float32)},
        "dtype": {"bias": np.zeros(2)},
        "extra": {"stowaway": np.zeros(1)},
        "objects": {"bias": np.array([None, None])},
    }
    counts = {"zero": 0, "negative": -3, "fraction": 2.5, "text": "5", "true": True, "vast": 10**13}
    good.weights |= changes.get(how, {})
    good.samples_count = counts.get(how, 5)
    if how == "missing":
        del good.weights["bias"]
    if how == "bulky":
        good.extras = {"ballast": np.zeros(2**24 + 65, np.uint8)}
    if how == "metrics":
        good.metrics = {f"m{index}": index for index in range(1001)}
    return {"nothing": None, "pair": (weights, 3), "short list": [weights["bias"]]}.get(how, good)


class Spoiling(flox.Trainer):
    needs_data = False

    def initial_weights(self, seed):
        return {"matrix": np.zeros((3, 2), np.float32), "bias": np.zeros(2, np.float32)}

    def fit(self, weights, data, config):
        if "spoil" in config:
            return spoiled(config["spoil"], weights)
        return flox.Update({n: a + config["delta"] for n, a in weights.items()}, np.int64(2))


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("nan", "tensor 'bias' is not finite: it holds NaN"),
        ("infinity", "tensor 'bias' is not finite: it holds infinity"),
        ("missing", "missing tensor 'bias'"),
        ("extra", "unexpected tensor 'stowaway'"),
        ("broadcastable", "tensor 'matrix' has shape (1, 2); the model's is (3, 2)"),
        ("dtype", "tensor 'bias' has dtype float64; the model's is float32"),
        ("objects", "tensor 'bias' has dtype object"),
        ("zero", "samples_count is 0"),
        ("negative", "samples_count is -3"),
        ("fraction", "samples_count is 2.5"),
        ("text", "samples_count is '5'"),
        ("true", "samples_count is True"),
        ("vast", "samples_count is 1000000000000"),
        ("bulky", "the update has 16,777,313 bytes, and this model allows 16,777,280"),
        ("metrics", "the limit is 1,000"),
        ("nothing", "or just the weights, not NoneType"),
        ("pair", "fit must return flox.Update(weights, samples_count, metrics)"),
        ("short list", "a list of 1 tensors for a model of 2"),
    ],
)
def test_a_bad_update_is_rejected_by_name_and_the_others_are_averaged(federate, how, reason):
    configs = {"a": {"delta": 1}, "bad": {"spoil": how}, "c": {"delta": 2}}
    with pytest.warns(
        flox.FloxWarning, match=r"round 1: endpoint 'bad' gave no update \(rejected\)"
    ):
        run = federate(Spoiling(), configs).run(1)
    assert all((array == 1.5).all() for array in run.weights.values())
    (bad,) = (task for task in run.tasks if task["endpoint"] == "bad")
    assert bad["status"] == "rejected"
    assert reason in bad["error"]
    assert (run.rounds[0]["participants"], run.rounds[0]["failures"]) == (2, 1)
    assert len(bad) < 100


class Claiming(flox.trainers.DeltaTrainer):
    def evaluate(self, weights, data, config):
        rows = config["num_samples"]
        return flox.Evaluation(rows, {"score": config["delta"]}, counts={"rows": rows})

    def summarize(self, counts):
        return counts


@pytest.mark.parametrize("shares", [1, 3])
def test_max_samples_count_caps_an_endpoints_weight_in_every_mean(federate, shares):
    configs = {
        "boastful": {"delta": 4, "num_samples": 10**9, "tasks_per_endpoint": shares},
        "honest": {"delta": 0, "num_samples": 10},
    }
    options = {"max_samples_count": 30, "config": {"evaluate": True}}
    run = federate(Claiming(size=1), configs, **options).run(1)
    assert run.weights["values"] == pytest.approx([3])
    assert (run.rounds[0]["eval_score"], run.rounds[0]["eval_rows"]) == (3, 40)


def test_new_metric_names_cannot_widen_the_tables_without_end(federate):
    class Inventive(flox.trainers.DeltaTrainer):
        def fit(self, weights, data, config):
            return flox.Update(weights, 1, {f"{config['round']}-{i}": i for i in range(900)})

    with pytest.warns(flox.FloxWarning, match="has reached its limit of new columns"):
        run = federate(Inventive()).run(7)
    for name in ("rounds.csv", "tasks.csv"):
        assert (run.path / name).read_text().partition("\n")[0].count(",") + 1 == 5000
    assert run.rounds[-1]["train_7-899"] == run.tasks[-1]["train_7-899"] == 899
