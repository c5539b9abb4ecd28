"""Targets are aligned with the outputs, or refused."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from flox.core.errors import DataError, SettingsError
from flox.trainers import KerasTrainer
from tests.trainers.contract import FEATURES, blobs
from tests.trainers.keras.models import on_tensorflow, outputs_of, sequential, tf

X = np.linspace(-1, 1, 32, dtype=np.float32)[:, None]
Y = 2 * X[:, 0]
FIT = {"epochs": 20, "learning_rate": 0.5}


class Squared(keras.Loss):
    def call(self, y, out):
        return ops.mean((out - y) ** 2)


class SquaredOfTheColumn(keras.Loss):
    def call(self, y, out):
        return (out[:, 0] - y) ** 2


def error(y, out):
    return ops.mean(ops.abs(out - y))


def error_of_the_column(y, out):
    return ops.abs(ops.squeeze(out, -1) - y)


def line(loss, metric):
    return sequential(lambda: layers.Dense(1), shape=(1,), loss=loss(), metrics=[metric])


@pytest.mark.parametrize(
    ("loss", "metric"),
    [(Squared, error), pytest.param(SquaredOfTheColumn, error_of_the_column, marks=on_tensorflow)],
)
def test_own_code_gets_targets_in_the_form_that_it_was_written_for(loss, metric):
    trainer, start = line(loss, metric)
    for y in (Y, Y[:, None]):
        weights = trainer.fit(start, (X, y), FIT).weights
        assert weights["0/dense/kernel"].item() == pytest.approx(2, abs=0.01)
        scores = trainer.evaluate(weights, (X, y), {"batch_size": 5}).metrics
        assert scores[metric.__name__] < 0.01


@on_tensorflow
def test_a_loss_and_a_metric_that_need_different_forms_are_refused():
    trainer, weights = line(Squared, error_of_the_column)
    with pytest.raises(SettingsError, match="with the outputs of all rows"):
        trainer.evaluate(weights, (X, Y), {})


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(x) - y))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights))
        return {"loss": loss}


def with_own_step(outputs, loss=None):
    def model_fn():
        model = OwnStep([keras.Input((1,)), layers.Dense(outputs)])
        model.compile("sgd", loss)
        return model

    trainer = KerasTrainer(model_fn)
    return trainer, trainer.initial_weights(0)


@on_tensorflow
def test_an_own_step_gets_aligned_targets():
    trainer, weights = with_own_step(1)
    trained = trainer.fit(weights, (X, Y), FIT).weights
    assert trained["0/dense/kernel"].item() == pytest.approx(2, abs=0.01)
    trainer, weights = with_own_step(3)
    with pytest.raises(DataError, match=r"one target for a row, but the model's output is \(3,\)"):
        trainer.fit(weights, (X, Y[:, None]), {})


@on_tensorflow
def test_an_own_step_is_never_scored_by_another_loss():
    trainer, weights = with_own_step(1, "mse")
    expected = np.mean((outputs_of(trainer, weights, X)[:, 0] - Y) ** 2)
    assert trainer.evaluate(weights, (X, Y), {}).metrics["loss"] == pytest.approx(expected, 1e-5)
    for loss in ("mae", None):
        trainer, weights = with_own_step(1, loss)
        with pytest.raises(SettingsError, match="override test_step"):
            trainer.evaluate(weights, (X, Y), {})


@pytest.mark.parametrize("loss", ["mse", "binary_crossentropy", Squared()])
def test_one_target_is_not_stretched_over_three_outputs(loss):
    trainer, weights = sequential(lambda: layers.Dense(3), shape=(1,), loss=loss)
    trainer.check_data(weights, (X, np.abs(X).repeat(3, axis=1)), {})
    for y in (np.abs(X), np.abs(X[:, 0])):
        with pytest.raises(DataError, match=r"the model's output is \(3,\)"):
            trainer.fit(weights, (X, y), {})


@on_tensorflow
def test_three_quantiles_share_one_target():
    levels = np.float32([0.1, 0.5, 0.9])

    def pinball(y, out):
        return ops.mean(ops.maximum(levels * (y - out), (levels - 1) * (y - out)), axis=-1)

    trainer, weights = sequential(lambda: layers.Dense(3), shape=(1,), loss=lambda *a: pinball(*a))
    miss = Y[:, None] - outputs_of(trainer, weights, X)
    expected = np.maximum(levels * miss, (levels - 1) * miss).mean()
    assert trainer.evaluate(weights, (X, Y), {}).metrics["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (layers.Identity, "binary_crossentropy"),
        (layers.Identity, "crossentropy"),
        (layers.Identity, "hinge"),
        (layers.Identity, "dice"),
        (lambda: layers.Reshape(()), "binary_crossentropy"),
        (lambda: layers.Activation("sigmoid"), Squared()),
    ],
)
def test_labels_1_and_2_are_refused_for_one_output(last, loss):
    trainer, weights = sequential(lambda: layers.Dense(1), last, loss=loss)
    x, y = blobs()
    trainer.check_data(weights, (x, y % 2), {})
    with pytest.raises(DataError, match="a label is outside"):
        trainer.fit(weights, (x, y % 2 + 1), {})


def test_a_rows_weight_goes_to_each_of_its_tokens():
    """With as many rows as tokens, Keras would weigh the tokens by their place."""
    trainer, weights = sequential(lambda: layers.Dense(2), shape=(4, FEATURES), loss="mse")
    x, given = blobs(16)[0].reshape(4, 4, -1), np.arange(4.0)
    y = np.arange(32.0).reshape(4, 4, 2)
    errors = (outputs_of(trainer, weights, x) - y) ** 2
    loss = trainer.evaluate(weights, (x, y, given), {}).metrics["loss"]
    assert loss == pytest.approx(np.mean(errors * given[:, None, None]), 1e-5)


def test_a_loss_may_compare_rows_on_purpose():
    def contrastive(y, out):
        column = ops.reshape(ops.cast(y, "float32"), (-1, 1))
        same = ops.cast(ops.equal(column, ops.transpose(column)), "float32")
        similarity = ops.matmul(out, ops.transpose(out))
        return ops.mean((similarity - same) ** 2 + column * ops.sum(out, axis=1)[None])

    trainer, weights = sequential(lambda: layers.Dense(4), loss=contrastive)
    x, y = blobs(10)
    out = outputs_of(trainer, weights, x)
    expected = np.mean((out @ out.T - np.equal.outer(y, y)) ** 2 + np.outer(y, out.sum(axis=1)))
    loss = trainer.evaluate(weights, (x, y), {"batch_size": 3}).metrics["loss"]
    assert loss == pytest.approx(expected, 1e-5)
