import platform
from datetime import datetime, timedelta

import numpy as np
import psutil
import pytest

import flox

MEASUREMENTS = {
    "task_runtime",
    "task_start_timestamp",
    "task_finish_timestamp",
    "data_processing_runtime",
    "training_runtime",
    "endpoint_physical_cores",
    "endpoint_logical_cores",
    "endpoint_physical_memory",
    "platform_name",
}


class Summing(flox.Trainer):
    def initial_weights(self, seed):
        return {"sum": np.zeros(()), "other": np.zeros(2)}

    def fit(self, weights, data, config):
        x, y = data
        weights["sum"] += x.sum()
        return flox.Update(weights, len(x), {"distinct": len(set(y.tolist()))}, steps=3)


@pytest.fixture
def play(tmp_path):
    np.save(tmp_path / "x_train.npy", np.ones((10, 2)))
    np.save(tmp_path / "y_train.npy", np.arange(10))

    def run_round(client=None, trainer=None, **config):
        config = {"path_dir": tmp_path, "weights": Summing().initial_weights(0), **config}
        return (client or flox.Client()).run_round(config, trainer or Summing())

    return run_round


def test_the_result_holds_the_update_and_the_machine(play):
    result = play()
    assert result["model_weights"]["sum"] == 20
    assert (result["samples_count"], result["metrics"], result["steps"]) == (
        10,
        {"distinct": 10},
        3,
    )
    assert result["task_runtime"] >= result["data_processing_runtime"] + result["training_runtime"]
    start, finish = (
        datetime.fromisoformat(result[f"task_{e}_timestamp"]) for e in ("start", "finish")
    )
    assert start <= finish and start.utcoffset() == timedelta(0)
    assert result["endpoint_platform_name"] == platform.node()
    assert result["endpoint_logical_cores"] == psutil.cpu_count()
    assert 1 <= result["endpoint_physical_cores"] <= result["endpoint_logical_cores"]
    assert result["endpoint_physical_memory"] == psutil.virtual_memory().total
    assert result["endpoint_architecture"] == platform.machine()
    assert result["endpoint_numpy_version"] == np.__version__
    assert result["task_peak_memory"] > 10**7


def test_the_hooks_are_called_in_order(play):
    hooks = [
        "on_model_receive",
        "on_data_retrieve",
        "retrieve_local_data",
        "on_data_process",
        "on_model_fit",
        "on_model_send",
    ]
    called = []

    class Spy(flox.Client):
        def __getattribute__(self, name):
            hook = super().__getattribute__(name)
            return lambda *args, **keys: called.append(name) or hook(*args, **keys)

    play(Spy())
    assert called == ["run_round", *hooks]


def test_on_model_send_gets_exactly_the_measurements_and_the_rest_is_added(play):
    class Terse(flox.Client):
        def on_model_send(self, fit_results, training_data=None, config=None, **measurements):
            assert set(measurements) == MEASUREMENTS
            return {"model_weights": fit_results, "site": "north"}

    result = play(Terse())
    assert set(result) == set(play()) | {"site"}
    assert result["samples_count"] == 10


def test_on_model_send_may_change_the_standard_result(play):
    class Capped(flox.Client):
        def on_model_send(self, *arguments, **options):
            result = super().on_model_send(*arguments, **options)
            return result | {"samples_count": result["samples_count"] - 1}

    assert play(Capped())["samples_count"] == 9


@pytest.mark.parametrize("bare", [{"sum": 5.0, "other": np.ones(2)}, [5.0, np.ones(2)]])
def test_on_model_fit_may_return_bare_weights(play, bare):
    class Bare(flox.Client):
        def on_model_fit(self, model_trainer, config, training_data):
            return bare

    result = play(Bare(), num_samples=4)
    assert {n: a.tolist() for n, a in result["model_weights"].items()} == {
        "sum": 5,
        "other": [1, 1],
    }
    assert result["samples_count"] == 4


@pytest.mark.parametrize(("asked", "used"), [(6, 6), (10, 10), (500, 10)])
def test_num_samples_draws_without_replacement(play, asked, used):
    result = play(num_samples=asked)
    assert (result["samples_count"], result["metrics"]["distinct"]) == (used, used)


def test_other_file_names_can_be_given(play, tmp_path):
    np.save(tmp_path / "mine.npy", np.full((10, 1), 7))
    assert play(x_train_filename="mine.npy")["model_weights"]["sum"] == 70


def test_framework_data_comes_from_its_own_hook(play):
    class Builtin(flox.Client):
        def retrieve_framework_data(self, config):
            return np.ones(3), np.zeros(3)

    assert play(Builtin(), data_source="framework")["samples_count"] == 3


def test_an_unknown_data_source_lists_both(play):
    with pytest.raises(flox.FloxError, match="must be 'local' or 'framework', not 'cloud'"):
        play(data_source="cloud")


def test_a_trainer_that_needs_no_data_needs_no_folder(play):
    assert play(trainer=flox.trainers.DeltaTrainer(), path_dir=None)["samples_count"] == 1
    with pytest.raises(flox.FloxError, match="no path_dir is set"):
        play(path_dir=None)


def test_current_task_outside_a_task_says_so():
    with pytest.raises(flox.FloxError, match="only inside a task"):
        flox.current_task()
