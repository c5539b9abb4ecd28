"""Training that cannot do what the strategy asks is refused before round 1."""

import os
from pathlib import Path

import numpy as np
import pytest

import flox
from flox.controller.queries import rehearsal
from flox.strategies import FedNova, FedProx, Scaffold
from flox.trainers import DeltaTrainer

NEEDING_STEPS = {
    "FedNova": {"strategy": FedNova()},
    "balance=True": {"schedule": flox.Synchronous(balance=True)},
}


class Logged(flox.Trainer):
    """Adds the number of its earlier tasks, and promises nothing. `steps` is the config's."""

    needs_data = False

    def __init__(self, log):
        self.log = log

    def initial_weights(self, seed):
        return {"x": np.zeros(1)}

    def fit(self, weights, data, config):
        with self.log.open("a") as log:
            print(config["endpoint"], config["epochs"], config.get("local_steps"), file=log)
        if config.get("broken"):
            raise OSError("no disk")
        state = flox.current_task().state
        state["tasks"] = state.get("tasks", np.zeros(1)) + 1
        return flox.Update({"x": weights["x"] + state["tasks"]}, 1, steps=config.get("steps"))


class Promising(Logged):
    reports_steps = True
    corrects_gradients = True
    fit = Logged.fit


class Bypassing(flox.Client):
    def on_model_fit(self, model_trainer, config, training_data):
        return config["weights"]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def nova(federate, log):
    def build(configs, trainer=Logged, **options):
        config = {"epochs": 5, "threads": 1}
        return federate(trainer(log), configs, config=config, strategy=FedNova(), **options)

    return build


@pytest.mark.parametrize("asker", NEEDING_STEPS)
def test_a_trainer_without_steps_is_refused_before_round_1(federate, tmp_path, log, asker):
    states = set(Path(os.environ["FLOX_STATE_DIR"]).rglob("*.safetensors"))
    config = {"epochs": 5, "threads": 1}
    controller = federate(Logged(log), "ab", config=config, **NEEDING_STEPS[asker])
    told = f"Logged failed its rehearsal for {asker}, at endpoint 'a': .* steps="
    with pytest.raises(flox.FloxError, match=told):
        controller.run(1)
    assert log.read_text() == "a 1 8\nb 1 8\n"
    assert not (tmp_path / "run" / "run.json").exists()
    assert set(Path(os.environ["FLOX_STATE_DIR"]).rglob("*.safetensors")) == states


def test_the_folder_of_a_refused_run_serves_the_mended_one(nova):
    with pytest.raises(flox.FloxError, match="rehearsal"):
        nova({"a": {}}).run(1)
    assert nova({"a": {"steps": 3}}).run(1).weights["x"] == 1


def test_a_rehearsal_leaves_no_trace_and_is_not_repeated(nova, log):
    controller = nova({"a": {"steps": 3}, "b": {"steps": 3}})
    controller.run(1)
    run = controller.run(2)
    assert run.weights["x"] == 1 + 2
    assert len(run.tasks) == 4
    rehearsed, *rounds = log.read_text().splitlines()
    assert (rehearsed, sorted(rounds)) == ("a 1 8", ["a 5 None"] * 2 + ["b 5 None"] * 2)


def test_a_promise_spares_the_rehearsal(nova, log):
    nova({"a": {"steps": 3}}, Promising).run(1)
    assert log.read_text() == "a 5 None\n"


def test_a_broken_promise_is_still_not_run_as_fedavg(nova):
    with pytest.raises(flox.FloxError, match=r"rejected.*need the number of steps"):
        nova({"a": {}}, Promising).run(1)


def test_a_promise_does_not_cover_an_override_of_fit(federate):
    class Silent(DeltaTrainer):
        def fit(self, weights, data, config):
            return weights

    with pytest.raises(flox.FloxError, match="Silent failed its rehearsal for FedNova"):
        federate(Silent(), strategy=FedNova()).run(1)


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [(FedProx, "never read current_task"), (Scaffold, "never read"), (FedNova, "number of steps")],
)
def test_a_hook_that_bypasses_the_trainer_is_refused(federate, log, strategy, cause):
    with pytest.raises(flox.FloxError, match=f"rehearsal for {strategy.__name__}.*{cause}"):
        federate(Promising(log), client=Bypassing(), strategy=strategy()).run(1)


def test_one_endpoint_that_passes_is_enough(nova):
    with pytest.warns(UserWarning, match="'a' gave no update"):
        run = nova({"a": {}, "b": {"steps": 3}}).run(1)
    assert {task["endpoint"]: task["status"] for task in run.tasks} == {"a": "rejected", "b": "ok"}


def test_an_endpoint_that_fails_hides_nothing_and_proves_nothing(nova):
    with pytest.raises(flox.FloxError, match=r"rehearsal .* at endpoint 'b'"):
        nova({"a": {"broken": True}, "b": {}}).run(1)
    with pytest.raises(flox.FloxError, match=r"(?s)round 1.*no disk"):
        nova({"a": {"broken": True}}).run(1)


def test_a_silent_endpoint_does_not_hold_up_round_1(federate, monkeypatch):
    class Unpromising(DeltaTrainer):
        reports_steps = False

    monkeypatch.setattr(rehearsal, "PATIENCE", 0.2)
    schedule = flox.Asynchronous(buffer_size=1)
    configs = {"asleep": {"sleep": 600}, "awake": {}}
    run = federate(Unpromising(), configs, strategy=FedNova(), schedule=schedule).run(1)
    assert run.weights["values"][0] == 1


def test_a_broken_first_endpoint_costs_one_more_rehearsal(nova, log):
    configs = {"a": {"broken": True}} | {name: {"steps": 3} for name in "bcdef"}
    with pytest.warns(flox.FloxWarning, match="no disk"):
        nova(configs).run(1)
    assert [line for line in log.read_text().splitlines() if line.endswith("8")] == [
        "a 1 8",
        "b 1 8",
    ]


def test_a_trainer_that_takes_no_step_in_one_epoch_passes(federate):
    class WarmingUp(DeltaTrainer):
        def fit(self, weights, data, config):
            return flox.Update({"values": weights["values"] + 1}, 1, steps=config["epochs"] - 1)

    run = federate(WarmingUp(), config={"epochs": 3}, strategy=FedNova()).run(1)
    assert run.weights["values"][0] == 1
