"""Rates, steps of the user's own, and corrected gradients."""

import keras
import numpy as np
import pytest
from keras import layers

from flox.client.context import TaskContext, running
from flox.core.correction import Correction
from flox.core.errors import SettingsError
from flox.trainers import KerasTrainer
from tests.trainers.contract import (
    FEATURES,
    bits,
    blobs,
    flat,
)
from tests.trainers.keras.models import (
    PLAIN,
    on_tensorflow,
    plain_model,
    sequential,
    tf,
)


@pytest.fixture(scope="module")
def start():
    return KerasTrainer(plain_model).initial_weights(0)


def test_its_own_rate_or_schedule_stands_unless_the_config_has_one():
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0], [0.25, 0.0])
    trainer, weights = sequential(
        lambda: layers.Dense(1), optimizer=lambda: keras.optimizers.SGD(schedule), loss="mse"
    )

    def fit(**config):
        return bits(trainer.fit(weights, blobs(), config).weights)

    own = fit(local_steps=3)
    assert fit(local_steps=3, learning_rate=0.25) != own
    assert fit(local_steps=1, learning_rate=0.25) == own == fit(local_steps=3)


def test_a_rate_from_the_config_does_not_outlast_its_task(start):
    own, _, again, same = (
        bits(PLAIN.fit(start, blobs(), {"learning_rate": rate}).weights)
        for rate in (None, 0.5, None, 0.01)
    )
    assert own == again == same


class Noisy(keras.Model):
    """Subclassed, with its own step and optimizer, no labels, and chance without a seed."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(FEATURES)
        self.own_optimizer = keras.optimizers.Adagrad(0.1)

    def call(self, x):
        return self.dense(x)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x + keras.random.normal(tf.shape(x))) - x) ** 2)
        variables = self.trainable_weights
        self.own_optimizer.apply(tape.gradient(loss, variables), variables)
        return {"loss": loss}


def noisy_model():
    model = Noisy()
    model(np.zeros((1, FEATURES)))
    model.compile()
    return model


@on_tensorflow
def test_a_step_of_the_users_own_is_reset_and_corrected():
    trainer = KerasTrainer(noisy_model)
    weights, data = trainer.initial_weights(0), (blobs()[0], None)

    def fit(seed, mu):
        with running(TaskContext(correction=Correction(mu))):
            return flat(
                trainer.fit(weights, data, {"seed": seed, "batch_size": 99, "epochs": 9}).weights
            )

    first, other, again, held = fit(1, 1e-9), fit(2, 1e-9), fit(1, 1e-9), fit(1, 5)
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert np.linalg.norm(held - flat(weights)) < 0.5 * np.linalg.norm(first - flat(weights))


def test_a_correction_under_loss_scaling_reaches_rows_that_an_embedding_never_used():
    trainer, weights = sequential(
        lambda: layers.Embedding(5, 4),
        lambda: layers.Dense(3, "softmax", trainable=False),
        shape=(None,),
        dtype="int32",
        optimizer=lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5)),
        loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=-1),
    )
    data = np.array([[0, 1], [1, 2]]), np.array([[0, 1], [1, -1]])
    name = "0/embedding/embeddings"
    correction = Correction(offsets={name: np.ones((5, 4), np.float32)})
    with running(TaskContext(correction=correction)):
        trained = trainer.fit(weights, data, {}).weights
    gradient = correction.gradient_sums[name]
    assert gradient[:2].all() and not gradient[2:].any()
    assert trained[name] == pytest.approx(weights[name] - 0.5 * (gradient + 1), abs=1e-6)
    counts = trainer.evaluate(trained, data, {}).counts
    assert sum(n for kind, n in counts.items() if "false_positives" not in kind) == 3


def test_a_schedule_accumulation_and_averaging_are_those_of_model_fit():
    def optimizer():
        warm_up = keras.optimizers.schedules.CosineDecay(0.0, 6, warmup_target=0.1, warmup_steps=4)
        return keras.optimizers.AdamW(
            warm_up, gradient_accumulation_steps=2, use_ema=True, ema_momentum=0.5
        )

    trainer, weights = sequential(lambda: layers.Dense(1), optimizer=optimizer, loss="mse")
    model = trainer.load_model(weights)
    model.fit(*blobs(), batch_size=99, epochs=7, verbose=0)
    trained = trainer.fit(weights, blobs(), {"batch_size": 99, "epochs": 7}).weights
    assert flat(trained) == pytest.approx(flat(dict(enumerate(model.get_weights()))), abs=1e-5)
    with pytest.raises(SettingsError, match=r"gradient_accumulation_steps=2.*only 1"):
        trainer.fit(weights, blobs(), {"batch_size": 99})


def test_a_task_that_ends_before_its_warm_up_leaves_zero_is_refused():
    warm_up = keras.optimizers.schedules.CosineDecay(0.0, 6, warmup_target=0.1, warmup_steps=4)
    trainer, weights = sequential(
        lambda: layers.Dense(1), optimizer=lambda: keras.optimizers.SGD(warm_up), loss="mse"
    )
    assert bits(trainer.fit(weights, blobs(), {"local_steps": 2}).weights) != bits(weights)
    with pytest.raises(SettingsError, match="rate is 0 for all 1 of"):
        trainer.fit(weights, blobs(), {"local_steps": 1})
    assert bits(trainer.fit(weights, blobs(), {"learning_rate": 0}).weights) == bits(weights)


def test_a_loss_scale_settles_over_rounds_that_are_too_short_for_it():
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**18)

    trainer, weights = sequential(
        lambda: layers.Dense(1, dtype="mixed_float16"), optimizer=optimizer, loss="mse"
    )
    model, start, data = trainer.load_model(weights), flat(weights), blobs(1)
    model.fit(*data, epochs=12, verbose=0)
    with running(TaskContext()):
        for _ in range(12):
            weights = trainer.fit(weights, data, {}).weights
    assert flat(weights) == pytest.approx(flat(dict(enumerate(model.get_weights()))), abs=1e-3)
    assert flat(weights) != pytest.approx(start, abs=1e-2)


def test_keys_that_training_would_ignore_are_refused(start):
    for config, message in [({"lr": 1e-6}, "learning_rate"), ({"momentum": 0.9}, "nothing reads")]:
        with pytest.raises(SettingsError, match=message):
            PLAIN.fit(start, blobs(), config)
    as_compiled = PLAIN.fit(start, blobs(), {"lr": 0.01, "optimizer": "SGD"})
    assert bits(as_compiled.weights) == bits(PLAIN.fit(start, blobs(), {}).weights)


class ByHand(keras.Sequential):
    def train_step(self, data):
        self.weights[0].assign(self.weights[0] / 2)
        return {"loss": 0.0}


@on_tensorflow
def test_a_rate_that_no_optimizer_would_apply_is_refused():
    def model_fn():
        model = ByHand([keras.Input((FEATURES,)), layers.Dense(1, use_bias=False)])
        model.compile()
        return model

    trainer, data = KerasTrainer(model_fn), (blobs(1)[0], None)
    weights = trainer.initial_weights(0)
    assert flat(trainer.fit(weights, data, {}).weights) == pytest.approx(flat(weights) / 2)
    with pytest.raises(SettingsError, match="learning_rate cannot be applied"):
        trainer.fit(weights, data, {"learning_rate": 0.1})
