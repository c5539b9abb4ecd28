"""`Controller.evaluate` and `flox evaluate`."""

import gc
import json
import shutil

import numpy as np
import pytest

import flox
from flox.cli.demo import prepare
from flox.strategies.server_step import ServerStep
from flox.trainers import DeltaTrainer, MLPTrainer
from tests.rigs.processes import flox_command


class Visited(DeltaTrainer):
    """Counts its visits in the endpoint's state, and would count evaluations too."""

    fits_any_model = False

    def fit(self, weights, data, config):
        self.visit()
        return super().fit(weights, data, config)

    def evaluate(self, weights, data, config):
        if config.get("fails"):
            raise ValueError("no test rows")
        metrics = {"value": float(weights["values"][0]), "visits": self.visit()}
        return flox.Evaluation(config.get("rows", 1), metrics)

    def visit(self):
        state = flox.current_task().state
        state["visits"] = state.get("visits", np.array(0)) + 1
        return int(state["visits"])


def files_in(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and "lock" not in p.name}


@pytest.fixture
def digits(tmp_path, shared_workers):
    prepare(tmp_path / "demo")
    folders = sorted((tmp_path / "demo" / "data").glob("site-*"))
    endpoints = [flox.Endpoint(f.name, backend=shared_workers, path_dir=f) for f in folders]
    x, y = (np.concatenate([np.load(f / f"{part}_test.npy") for f in folders]) for part in "xy")
    return flox.Controller(endpoints, MLPTrainer([64, 10]), output_dir=tmp_path / "run"), x, y


def accuracy(weights, x, y):
    matrix, bias = weights.values()
    return np.mean((x.reshape(len(x), -1) @ matrix.reshape(64, 10) + bias).argmax(axis=1) == y)


def test_the_scores_are_those_of_the_pooled_rows_and_the_run_is_untouched(digits):
    controller, x, y = digits
    run = controller.run(2)
    before = files_in(run.path)
    for given in (None, run, run.path, str(run.path / "model.safetensors"), run.weights):
        scores = controller.evaluate(given)
        assert scores["eval_accuracy"] == pytest.approx(accuracy(run.weights, x, y))
        assert (scores["eval_participants"], scores["eval_samples_count"]) == (4, len(y))
    first = run.weights_at(0)
    assert controller.evaluate(first)["eval_accuracy"] == pytest.approx(accuracy(first, x, y))
    assert files_in(run.path) == before


def test_it_equals_the_last_rounds_columns_and_leaves_the_state(federate):
    controller = federate(Visited(size=1), {"a": {}, "b": {"rows": 3}}, config={"evaluate": True})
    row = controller.run(2).rounds[-1]
    for _ in range(2):
        assert controller.evaluate() == {k: v for k, v in row.items() if k.startswith("eval_")}
    assert [r["eval_visits"] for r in controller.run(3).rounds] == [2, 3, 4]


def test_a_model_is_scored_with_the_state_that_goes_with_it(federate, tmp_path):
    def visits(weights, folder="run"):  # With the evaluation's own.
        return federate(Visited(size=1), folder=folder).evaluate(weights)["eval_visits"] - 1

    run = federate(Visited(size=1)).run(3)
    assert flox_command("fork", run.path, "fork", "--round", 1, cwd=tmp_path).returncode == 0
    fork = federate(Visited(size=1, delta=10), folder="fork").run(5)
    second = run.path / "checkpoints" / "round-000002"
    assert [visits(run.weights_at(2)), visits(fork), visits(fork.path)] == [2, 5, 5]
    assert [visits(second / "model.safetensors", "none"), visits(run, "none")] == [2, 3]
    assert visits({"values": np.full(1, 0.5, "f4")}) == 3


def test_a_callback_can_score_its_rounds_model(federate):
    controller, seen = federate(Visited(size=1)), []
    controller.run(2, callbacks=[lambda event: seen.append(controller.evaluate(event.weights))])
    assert [(row["eval_value"], row["eval_visits"]) for row in seen] == [(1, 2), (2, 3)]


def test_given_weights_need_no_run_and_make_no_folder(federate, tmp_path):
    controller = federate(Visited(size=1), {"a": {"evaluate": False}, "b": {}})
    scores = controller.evaluate({"values": np.array([7], "f4")})
    assert (scores["eval_value"], scores["eval_visits"], scores["eval_participants"]) == (7, 1, 2)
    with pytest.raises(flox.FloxError, match="holds no run: train first, or give the weights"):
        controller.evaluate()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({"values": np.zeros(2, "f4")}, "weights: tensor 'values' has shape"),
        ({"values": np.full(1, np.nan, "f4")}, "weights: .* NaN"),
        ("nowhere", "^weights: nowhere: No such file"),
    ],
)
def test_weights_that_do_not_fit_are_refused(federate, weights, cause):
    with pytest.raises(flox.FloxError, match=cause):
        federate(Visited(size=1)).evaluate(weights)


def test_an_endpoint_that_fails_is_named(federate):
    weights, configs = {"values": np.ones(1, "f4")}, {"a": {}, "b": {"fails": True}}
    cause = r"endpoint 'b' gave no scores \(error\): ValueError: no test rows"
    with pytest.warns(flox.FloxWarning, match=cause):
        assert federate(Visited(size=1), configs).evaluate(weights)["eval_participants"] == 1
    strict = federate(Visited(size=1), configs, schedule=flox.Synchronous(min_endpoints=2))
    with pytest.raises(flox.FloxError, match=f"1 of 2 endpoints .* needs 2: {cause}"):
        strict.evaluate(weights)


def test_the_runs_model_is_not_scored_by_another_trainer(federate):
    federate(Visited(size=1)).run(1)
    with pytest.raises(flox.FloxError, match=r"trainer.delta was 1.0 and is 2.0"):
        federate(Visited(size=1, delta=2.0)).evaluate()


def test_the_command_prints_the_scores(digits, tmp_path):
    controller, x, y = digits
    run, file = controller.run(1), tmp_path / "demo" / "federation.yaml"
    options = ["--set", "trainer.layers=[64, 10]"]
    given = flox_command("evaluate", file, "--weights", run.path, "--json", *options, cwd=tmp_path)
    assert json.loads(given.stdout)["eval_accuracy"] == pytest.approx(accuracy(run.weights, x, y))
    latest = flox_command("evaluate", file, "--output-dir", run.path, *options, cwd=tmp_path)
    printed = dict(line.split() for line in latest.stdout.splitlines())
    assert float(printed["eval_accuracy"]) == pytest.approx(accuracy(run.weights, x, y), abs=1e-6)
    missing = flox_command("evaluate", file, "--output-dir", "none", cwd=tmp_path)
    assert missing.returncode == 1 and "holds no run" in missing.stderr


def test_state_that_was_given_up_is_not_asked_for(federate, tmp_path, monkeypatch):
    monkeypatch.delenv("FLOX_STATE_DIR")
    run = federate(Visited(size=1), backend=None).run(2)
    shutil.rmtree(run.path / "state")
    with pytest.raises(flox.FloxError, match="discard_state_until: 2"):
        federate(Visited(size=1), backend=None).evaluate()
    controller = federate(Visited(size=1), {"a": {"discard_state_until": 2}}, backend=None)
    assert [controller.evaluate(w)["eval_visits"] for w in (None, run.weights_at(1))] == [1, 1]


def test_a_rounds_sums_are_freed_before_it_is_scored(federate):
    def count_steps(weights, round):
        return {"steps": sum(type(one) is ServerStep for one in gc.get_objects())}

    gc.collect()
    before = count_steps({}, 0)["steps"]
    assert (
        federate(DeltaTrainer(), evaluate_fn=count_steps).run(1).rounds[0]["test_steps"] == before
    )
