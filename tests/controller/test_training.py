"""What a run computes."""

import random
import time

import numpy as np
import pytest
import safetensors.numpy

import flox
from flox.datasets import split
from flox.datasets.digits import load_digits
from flox.strategies import RandomSelector
from flox.trainers import DeltaTrainer, MLPTrainer


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folders = split(
        *load_digits(), tmp_path_factory.mktemp("digits"), endpoints=5, method="dirichlet"
    )
    return {folder.name: {"path_dir": folder} for folder in folders}


class Dawdling(flox.Client):
    def on_model_receive(self):
        time.sleep(random.SystemRandom().uniform(0, 0.05))


class Telling(DeltaTrainer):
    """Reports its config as metrics."""

    def fit(self, weights, data, config):
        return flox.Update(weights, 1, {k: v for k, v in config.items() if k != "weights"})


def test_one_and_thirty_two_samples_average_to_32_33(federate):
    configs = {"few": {"delta": 0, "num_samples": 1}, "many": {"delta": 1, "num_samples": 32}}
    weights = federate(DeltaTrainer(size=3), configs).run(1).weights
    np.testing.assert_allclose(weights["values"], 32 / 33, rtol=1e-7)


def test_a_round_of_full_batches_is_one_centralized_gradient_step(federate, sites):
    trainer, (x, y) = MLPTrainer([64, 10]), load_digits()
    run = federate(trainer, sites, config={"batch_size": 10_000, "learning_rate": 0.5}).run(1)
    assert len({task["samples_count"] for task in run.tasks}) == 5

    matrix, bias = (array.astype(float) for array in trainer.initial_weights(0).values())
    odds = np.exp(x @ matrix + bias)
    error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[y]) / len(x)
    np.testing.assert_allclose(run.weights["layer0.weight"], matrix - 0.5 * x.T @ error, atol=1e-6)
    np.testing.assert_allclose(run.weights["layer0.bias"], bias - 0.5 * error.sum(0), atol=1e-6)


def test_a_seed_gives_the_same_bits_with_any_workers_and_delays(federate, sites):
    def train(folder, workers, seed):
        backend, selector = flox.LocalBackend(workers), RandomSelector(4)
        options = {"client": Dawdling(), "selector": selector, "seed": seed, "folder": folder}
        run = federate(MLPTrainer([64, 16, 10]), sites, backend=backend, **options).run(4)
        return (run.path / "model.safetensors").read_bytes()

    assert train("one", 1, seed=7) == train("two", 2, seed=7) != train("other", 2, seed=8)


def test_the_order_of_the_endpoint_list_does_not_change_the_bits(federate, sites):
    forward = federate(MLPTrainer([64, 10]), sites).run(2)
    backward = federate(MLPTrainer([64, 10]), dict(reversed(sites.items())), folder="b").run(2)
    assert forward.weights["layer0.weight"].tobytes() == backward.weights["layer0.weight"].tobytes()


def test_random_selection_varies_by_round_and_reaches_everyone(federate):
    run = federate(DeltaTrainer(), "abcde", selector=RandomSelector(2)).run(20)
    assert [row["participants"] for row in run.rounds] == [2] * 20
    assert {task["endpoint"] for task in run.tasks} == set("abcde")


def test_a_selector_larger_than_the_federation_takes_everyone(federate):
    run = federate(DeltaTrainer(), "ab", selector=RandomSelector(5)).run(1)
    assert run.rounds[0]["participants"] == 2


def test_config_is_layered_and_may_depend_on_the_round(federate):
    controller = federate(
        Telling(),
        {"a": None, "b": {"epochs": 5}},
        config=lambda round: {"epochs": 1, "learning_rate": 1 / round},
    )
    seen = {(task["round"], task["endpoint"]): task for task in controller.run(2).tasks}
    keys = ["epochs", "learning_rate", "endpoint", "endpoint_index", "endpoint_count", "round"]
    assert [seen[1, "a"][f"train_{key}"] for key in keys] == [1, 1.0, "a", 0, 2, 1]
    assert [seen[2, "b"][f"train_{key}"] for key in keys] == [5, 0.5, "b", 1, 2, 2]
    assert (seen[1, "a"]["train_total_rounds"], seen[1, "a"]["train_split"]) == (2, "train")
    assert len({task["train_seed"] for task in seen.values()}) == 4


def test_training_metrics_are_weighted_by_samples_and_skip_nan(federate):
    class Scoring(DeltaTrainer):
        def fit(self, weights, data, config):
            return flox.Update(weights, config["n"], {"loss": config["loss"], "note": "text"})

    configs = {"a": {"n": 1, "loss": 4}, "b": {"n": 3, "loss": 8}, "c": {"n": 9, "loss": np.nan}}
    (row,) = federate(Scoring(), configs).run(1).rounds
    assert (row["train_loss"], row["samples_count"]) == (7, 13)
    assert "train_note" not in row


@pytest.mark.parametrize("form", ["dict", "run", "file", "folder", "library's file"])
def test_initial_weights_are_taken_in_every_form(federate, sites, tmp_path, form):
    trainer = MLPTrainer([64, 8, 10])
    first = federate(trainer, sites, folder="first").run(1)
    safetensors.numpy.save_file(first.weights, tmp_path / "theirs.safetensors")
    given = {
        "dict": dict(reversed(first.weights.items())),
        "run": first,
        "file": str(first.path / "model.safetensors"),
        "folder": first.path,
        "library's file": tmp_path / "theirs.safetensors",
    }[form]
    start = federate(trainer, sites, initial_weights=given).run(1).weights_at(0)
    assert [(n, a.tobytes()) for n, a in start.items()] == [
        (n, a.tobytes()) for n, a in first.weights.items()
    ]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([np.zeros((1, 2), "f4"), np.zeros(3, "f4")], r"shape \(3,\); the trainer's is \(2,\)"),
        ([np.zeros((1, 2), "f4"), np.full(2, np.nan, "f4")], "holds NaN"),
        ("nowhere.safetensors", "nowhere.safetensors: No such file"),
        (__file__, "not in the safetensors format"),
    ],
    ids=["shape", "nan", "missing", "format"],
)
def test_unusable_initial_weights_are_refused(federate, given, cause):
    with pytest.raises(flox.FloxError, match=f"initial_weights: .*{cause}"):
        federate(MLPTrainer([1, 2]), initial_weights=given).run(1)


def test_test_data_is_scored_before_and_after(federate, sites):
    trainer, (x, y) = MLPTrainer([64, 10]), load_digits()
    run = federate(trainer, sites, test_data=(x, y)).run(5, rounds_per_eval=2)
    predicted = (x @ run.weights["layer0.weight"] + run.weights["layer0.bias"]).argmax(axis=1)
    assert run.rounds[-1]["test_accuracy"] == pytest.approx((predicted == y).mean())
    assert [row["round"] for row in run.rounds if row["test_loss"] is not None] == [2, 4, 5]
    assert run.record["initial_scores"]["test_loss"] > run.rounds[-1]["test_loss"]


def test_counts_are_summarized_and_evaluate_fn_adds_its_own(federate):
    class Counting(DeltaTrainer):
        def evaluate(self, weights, data, config):
            weights["values"] += 100
            return flox.Evaluation(4, {"loss": np.float32(0.5)}, counts={"hits": 3})

        def summarize(self, counts):
            return {"recall": counts["hits"] / 4}

    def first_value(weights, round):
        return {"first": weights["values"][0] * round}

    row = federate(Counting(), test_data="anything", evaluate_fn=first_value).run(3).rounds[-1]
    assert (row["test_loss"], row["test_recall"], row["test_first"]) == (0.5, 0.75, 9)


def test_bad_test_data_is_named_before_any_training(federate, sites, tmp_path):
    with pytest.raises(flox.FloxError, match=r"test_data: x: .*5.*64"):
        federate(MLPTrainer([64, 10]), sites, test_data=(np.zeros((3, 5)), np.zeros(3))).run(1)
    assert not (tmp_path / "run" / "tasks.csv").exists()


def test_a_callback_sees_each_round_and_can_stop_the_run(federate):
    events = []

    def watch(event):
        events.append(event)
        if event.row["round"] == 3:
            event.stop()

    controller = federate(DeltaTrainer(size=1), evaluate_fn=lambda weights, round: {"r": round})
    run = controller.run(10, rounds_per_eval=5, callbacks=[watch])
    assert [event.weights["values"].tolist() for event in events] == [[1], [2], [3]]
    assert [row["test_r"] for row in run.rounds] == [None, None, 3]
    with pytest.raises(ValueError, match="read-only"):
        events[0].weights["values"][0] = 9


def test_the_trainer_is_asked_for_its_buffers_once_in_a_run(federate, monkeypatch):
    asked = []
    monkeypatch.setattr(flox.Trainer, "buffer_names", lambda self: asked.append(self) or set())
    federate(flox.trainers.DeltaTrainer()).run(3)
    assert len(asked) == 1
