import pytest

import flox
from flox.trainers import MLPTrainer
from tests.trainers.contract import bits, blobs, save


def fit(**config):
    trainer = MLPTrainer([8, 3])
    return bits(trainer.fit(trainer.initial_weights(0), blobs(), config).weights)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("lr", 1e-6, "flox's key is learning_rate"),
        ("LR", 1e-6, "flox's key is learning_rate"),
        ("learning-rate", 1e-6, "flox's key is learning_rate"),
        ("local_epochs", 5, "flox's key is epochs"),
        ("batchSize", 4, "flox's key is batch_size"),
        ("max_steps", 4, "flox's key is local_steps"),
        ("momentum", 0.9, "training would go without it"),
        ("optimizer", "adam", "training would go without it"),
    ],
)
def test_a_key_that_training_would_ignore_is_refused(key, value, message):
    with pytest.raises(flox.FloxError, match=f"{key}: .*{message}"):
        fit(**{key: value})


@pytest.mark.parametrize(
    "config",
    [{"lr": 0.1}, {"lr": None}, {"momentum": 0}, {"optimizer": "SGD"}, {"colour": "red"}],
)
def test_a_key_that_asks_for_nothing_else_passes(config):
    assert fit(**config) == fit()


def test_a_key_that_the_users_code_reads_passes(federate, tmp_path):
    class Reading(flox.Client):
        def on_data_process(self, data, config):
            return data[0] * config["lr"], data[1]

    config = {"lr": 0.5, "path_dir": save(tmp_path / "data", *blobs())}
    run = federate(MLPTrainer([8, 3]), config=config, client=Reading()).run(1, progress=False)
    assert [task["status"] for task in run.tasks] == ["ok"]
    with pytest.raises(flox.FloxError, match="learning_rate"):
        federate(MLPTrainer([8, 3]), config=config, folder="other").run(1, progress=False)
