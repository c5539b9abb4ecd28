"""Rates, steps of the user's own, and corrected gradients."""

import keras
import numpy as np
import pytest
from keras import layers

from flox.client.context import TaskContext, running
from flox.client.correction import Correction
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
