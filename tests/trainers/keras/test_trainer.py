"""The contract, and building and keeping the model."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import psutil
import pytest
from keras import layers

import flox
from flox.core.errors import SettingsError
from flox.trainers import KerasTrainer
from tests.trainers.contract import (
    CLASSES,
    FEATURES,
    TrainerContract,
    bits,
    blobs,
    flat,
    save,
)
from tests.trainers.keras.models import (
    PLAIN,
    STATEFUL,
    on_tensorflow,
    plain_model,
    sequential,
    stateful_model,
    tf,
)


class TestContract(TrainerContract):
    @pytest.fixture
    def trainer(self):
        return PLAIN

    @pytest.fixture
    def stateful_trainer(self):
        return STATEFUL

    @pytest.fixture
    def backend(self):
        with ThreadPoolExecutor(2) as threads:
            yield flox.ExecutorBackend(threads)

    def initial(self, trainer, seed=0):
        return KerasTrainer(trainer.model_fn).initial_weights(seed)

    def predict(self, trainer, source, x):
        return keras.ops.convert_to_numpy(trainer.load_model(source)(x)).argmax(axis=1)


@pytest.fixture(scope="module")
def start():
    return KerasTrainer(plain_model).initial_weights(0)


@on_tensorflow
def test_it_matches_keras_own_fit(start):
    x, y = blobs()
    model = PLAIN.load_model(start)
    history = model.fit(x, np.eye(CLASSES)[y], batch_size=16, shuffle=False, verbose=0).history
    update = PLAIN.fit(start, tf.data.Dataset.from_tensor_slices((x, y)).batch(16), {})
    assert flat(update.weights) == pytest.approx(flat(dict(enumerate(model.get_weights()))), 1e-5)
    for name in ("loss", "accuracy"):
        assert update.metrics[name] == pytest.approx(history[name][0])


def test_names_are_stable_and_cover_all_variables():
    first, second = (KerasTrainer(stateful_model).initial_weights(0) for _ in range(2))
    assert list(first) == list(second)
    assert list(first)[-2:] == ["6/dense/kernel", "7/dense/bias"]
    assert STATEFUL.buffer_names() == {
        "4/batch_normalization/moving_mean",
        "5/batch_normalization/moving_variance",
    }
    trained = bits(STATEFUL.fit(first, blobs(), {}).weights)
    assert all(trained[name] != before for name, before in bits(first).items())


# What the tasks of one worker did. Each gets its own copy of the trainer.
CALLS = []


class Counting(keras.Sequential):
    def train_step(self, data):
        CALLS.append("train_step")
        return super().train_step(data)

    def test_step(self, data):
        CALLS.append("test_step")
        return super().test_step(data)


def counting_model():
    CALLS.append("build")
    model = Counting([keras.Input((FEATURES,)), layers.Dense(512), layers.Dense(CLASSES)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@on_tensorflow
def test_nothing_is_built_traced_or_kept_anew_over_100_rounds(tmp_path):
    seen = {}

    def note(event):
        if event.row["round"] in (10, 100):
            gc.collect()
            seen[event.row["round"]] = list(CALLS), psutil.Process().memory_info().rss

    with ThreadPoolExecutor(1) as worker:
        backend = flox.ExecutorBackend(worker)
        flox.Controller(
            [flox.Endpoint("a", backend=backend, path_dir=save(tmp_path / "a", *blobs(200)))],
            KerasTrainer(counting_model),
            # Few sizes, because on some processors TensorFlow keeps kernels for each.
            config=lambda round: {"batch_size": 50 + round % 5, "learning_rate": 0.1 / round},
            test_data=blobs(),
            output_dir=tmp_path / "run",
        ).run(100, callbacks=[note], progress=False)
    (calls, memory), (later_calls, later_memory) = seen.values()
    assert later_calls == calls
    assert (calls.count("build"), calls.count("train_step")) == (2, 1)
    assert later_memory - memory < 10 << 20


def test_a_new_run_sees_a_changed_model_fn():
    units = [2]
    trainer, _ = sequential(lambda: layers.Dense(units[0], trainable=units[0] > 2), loss="mse")
    assert trainer.buffer_names()
    units[0] = 3
    trainer.initial_weights(0)
    assert not trainer.buffer_names()


def test_a_model_fn_that_gives_one_model_again_is_warned_of():
    model = plain_model()
    trainer = KerasTrainer(lambda: model)
    weights = trainer.initial_weights(0)
    with pytest.warns(flox.FloxWarning, match="the same model twice"):
        trainer.load_model(weights)


def unbuilt_model():
    model = keras.Sequential([layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("model_fn", "message"),
    [
        (keras.Sequential(), "not the model"),
        (lambda: None, "must return a compiled"),
        (lambda: keras.Sequential([keras.Input((1,)), layers.Dense(1)]), "not compiled"),
        (unbuilt_model, "no weights yet"),
    ],
)
def test_a_wrong_model_fn(model_fn, message):
    with pytest.raises(SettingsError, match=message):
        KerasTrainer(model_fn).initial_weights(0)


def test_gpu_memory_is_taken_as_needed_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    KerasTrainer(plain_model).initial_weights(0)
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
