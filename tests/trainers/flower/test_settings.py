"""What a client is given: its config, and its random numbers."""

import numpy as np
import pytest
from flwr.client import NumPyClient

from flox.core.errors import SettingsError
from flox.trainers import FlowerTrainer

WEIGHTS = {"0": np.zeros(1)}


class Splitting(NumPyClient):
    """It splits its rows as it is built: without a seed, and by the config's seed."""

    def __init__(self, context):
        rng = np.random.default_rng(context.run_config["seed"])
        self.noise = np.random.default_rng()
        drawn = np.random.randint(2**30), rng.integers(2**30), self.noise.integers(2**30)
        self.split = {"split": int(sum(drawn))}

    def get_parameters(self, config):
        return [np.zeros(1)]

    def fit(self, parameters, config):
        noise = self.noise.random()
        return parameters, 1, {**self.split, "batches": np.random.rand(), "noise": noise}

    def evaluate(self, parameters, config):
        return 0.0, 1, self.split


def test_a_random_split_is_the_same_in_every_task_of_an_endpoint(federate):
    controller = federate(FlowerTrainer(Splitting), "ab", config={"evaluate": True})
    tasks = controller.run(2, progress=False).tasks
    splits = {(t["endpoint"], t.get("train_split") or t["eval_split"]) for t in tasks}
    assert (len(tasks), len(splits), len({split for _, split in splits})) == (8, 2, 2)
    for column in ("train_batches", "train_noise"):
        assert len({task.get(column) for task in tasks} - {None}) == 4


class Reading(NumPyClient):
    def fit(self, parameters, config):
        return parameters, 1, {"rate": config.get(config["key"], 0.1)}


@pytest.mark.parametrize("given", ["lr", "learning_rate", "learning-rate"])
@pytest.mark.parametrize("read", ["lr", "learning_rate", "learning-rate"])
def test_a_rate_reaches_the_client_under_any_of_its_names(given, read):
    update = FlowerTrainer(Reading).fit(WEIGHTS, None, {given: 1e-6, "key": read})
    assert update.metrics["rate"] == 1e-6


def test_auc_is_refused():
    trainer = FlowerTrainer(Splitting)
    for method in (trainer.check_data, trainer.evaluate):
        with pytest.raises(SettingsError, match="auc: true needs each row's score"):
            method(WEIGHTS, None, {"auc": True, "evaluate": True})


def test_a_flwr_without_the_private_encoding_is_named(monkeypatch):
    monkeypatch.delattr("flwr.common.serde.recorddict_from_proto")
    with pytest.raises(SettingsError, match=r"in flwr 1\.\d+"):
        FlowerTrainer(Splitting).fit(WEIGHTS, None, {})
