"""A run that an earlier release stored opens whole, and goes on.

`formats/` holds one for each format version. They are never written again.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import flox

FORMATS = Path(__file__).with_name("formats")


class Counting(flox.Trainer):
    needs_data = False

    def initial_weights(self, seed):
        return {"w": np.zeros(2), "visits": np.array(0)}

    def fit(self, weights, data, config):
        state = flox.current_task().state
        state["visits"] = state.get("visits", 0) + np.array(1)
        change = {1: 1, 2: -0.5}[config["round"]]
        return flox.Update(
            {"w": weights["w"] + change, "visits": state["visits"]}, 3, {"loss": 0.5}
        )


def controller(folder):
    strategy = flox.strategies.FedAdam(learning_rate=0.1)
    return flox.Controller([flox.Endpoint("007")], Counting(), strategy=strategy, output_dir=folder)


@pytest.mark.parametrize("version", ["v1"])
def test_a_stored_run_opens_and_goes_on(version, tmp_path, monkeypatch):
    monkeypatch.delenv("FLOX_STATE_DIR")
    folder = shutil.copytree(FORMATS / version, tmp_path / "run")
    stored = flox.Run.open(folder)
    assert stored.weights["w"] == pytest.approx([0.09900505] * 2)
    assert stored.weights_at(0)["w"].tolist() == [0, 0]
    assert [(row["round"], row["train_loss"]) for row in stored.rounds] == [(1, 0.5)]
    assert [(task["endpoint"], task["samples_count"]) for task in stored.tasks] == [("007", 3)]
    with pytest.warns(flox.FloxWarning, match="which it did not record"):
        assert controller(folder).run(1).tasks == stored.tasks  # Its settings are still the same.
        run = controller(folder).run(2)
    assert run.weights["w"] == pytest.approx([0.13460501] * 2)
    assert (run.weights["visits"], len(run.rounds)) == (2, 2)


def private_controller(folder):
    strategy = flox.strategies.FedAvg(aggregator=flox.strategies.PrivateMean(1, 2))
    trainer = flox.trainers.DeltaTrainer(size=1)
    return flox.Controller([flox.Endpoint("a")], trainer, strategy=strategy, output_dir=folder)


def balanced_controller(folder, **options):
    options |= {
        "schedule": flox.Synchronous(balance=True),
        "selector": flox.strategies.OortSelector(1, exploration=0),
        "config": {"local_steps": 50},
    }
    endpoints = [flox.Endpoint("a"), flox.Endpoint("b")]
    return flox.Controller(endpoints, flox.trainers.DeltaTrainer(), output_dir=folder, **options)


def test_a_stored_ledger_is_charged_further(tmp_path):
    folder = shutil.copytree(FORMATS / "v1-private", tmp_path / "run")
    epsilons = [row["epsilon"] for row in private_controller(folder).run(2).rounds]
    assert epsilons == pytest.approx([2.17, 3.19], abs=0.01)


def test_a_stored_selector_and_schedule_remember(tmp_path):
    folder = shutil.copytree(FORMATS / "v1-balanced", tmp_path / "run")
    first, second, third = balanced_controller(folder).run(3).tasks
    assert first["endpoint"] != second["endpoint"]
    assert third["planned_steps"] == 50


def test_an_aggregator_that_got_changes_in_a_stored_run_is_warned_of(tmp_path):
    class WeightedMean:
        def begin(self, model):
            return flox.strategies.WeightedMean().begin(model)

    folder = shutil.copytree(FORMATS / "v1-balanced", tmp_path / "run")
    strategy = flox.strategies.FedAvg(aggregator=WeightedMean())
    with pytest.warns(flox.FloxWarning) as warned:
        balanced_controller(folder, strategy=strategy).run(2)
    assert any("is given weights from now on" in str(warning.message) for warning in warned)
