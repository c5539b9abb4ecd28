"""Arrays in every form, and `tf.data`."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

from flox.client.context import TaskContext, running
from flox.core.errors import DataError
from flox.trainers import KerasTrainer
from tests.trainers.contract import (
    CLASSES,
    FEATURES,
    ROWS,
    bits,
    blobs,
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


@pytest.fixture(scope="module")
def start():
    return KerasTrainer(plain_model).initial_weights(0)


def test_every_form_of_the_arrays_gives_the_same_model(start):
    x, y = blobs()
    for trainer, weights in [
        (PLAIN, start),
        (STATEFUL, KerasTrainer(stateful_model).initial_weights(0)),
    ]:
        expected = bits(trainer.fit(weights, (x, y), {}).weights)
        for data in [
            (x.astype(">f8").reshape(-1, 2, 4), y[:, None] * 1.0),
            (np.asfortranarray(x), np.eye(CLASSES, dtype=bool)[y]),
            (x.tolist(), y.tolist()),
        ]:
            assert bits(trainer.fit(weights, data, {}).weights) == expected


def test_a_large_file_is_read_only_where_it_is_used(start, tmp_path):
    rows = 2_000_000
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (rows, FEATURES))
    tracemalloc.start()
    update = PLAIN.fit(start, (x, np.zeros(rows, np.uint8)), {"local_steps": 2})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert update.samples_count == rows
    assert peak < x.nbytes / 3


def test_binary_labels_and_a_metric_that_is_no_mean():
    trainer, weights = sequential(
        lambda: layers.Dense(1),
        loss=keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=["root_mean_squared_error"],
    )
    x, y = blobs()
    y = y == 1
    weights = trainer.fit(weights, (x, y), {"learning_rate": 0.1}).weights
    logits = keras.ops.convert_to_numpy(trainer.load_model(weights)(x))[:, 0]
    scores = trainer.evaluate(weights, (x, y), {"batch_size": 7})
    assert scores.metrics["accuracy"] == pytest.approx(np.mean((logits > 0) == y))
    assert scores.counts["true_positives/1"] == np.sum((logits > 0) & y)
    error = np.sqrt(np.mean((logits - y) ** 2))
    assert scores.metrics["root_mean_squared_error"] == pytest.approx(error, rel=1e-5)


def test_several_inputs_and_outputs_with_sample_weights():
    def model_fn():
        inputs = [keras.Input((2,), name="pair"), keras.Input((FEATURES,), name="all")]
        joined = layers.Concatenate()(inputs)
        heads = layers.Dense(CLASSES, "softmax", name="kind"), layers.Dense(2, name="place")
        model = keras.Model(inputs, [head(joined) for head in heads])
        model.compile("sgd", {"kind": "categorical_crossentropy", "place": "mae"})
        return model

    trainer, (x, y) = KerasTrainer(model_fn), blobs()
    weights, targets = trainer.initial_weights(0), [y, x[:, :2]]
    named = {"all": x, "pair": x[:, :2], "unused": x}, {"place": x[:, :2], "kind": y}
    by_name = trainer.fit(weights, named, {})
    by_place = trainer.fit(weights, ([x[:, :2], x], targets), {})
    assert bits(by_name.weights) == bits(by_place.weights) != bits(weights)
    weightless = trainer.fit(weights, ([x[:, :2], x], targets, np.zeros(ROWS)), {})
    assert bits(weightless.weights) == bits(weights)
    with pytest.raises(DataError, match=r"inputs are pair, all, but it has all"):
        trainer.check_data(weights, ({"all": x}, targets), {})


def test_an_image_gains_a_channel_but_is_never_scrambled():
    trainer, weights = sequential(
        layers.Flatten, lambda: layers.Dense(1), shape=(4, 2, 1), loss="mse"
    )
    x, y = blobs()
    for shape in [(8,), (4, 2), (1, 4, 2)]:
        trainer.check_data(weights, (x.reshape(-1, *shape), y), {})
    with pytest.raises(DataError, match=r"shaped \(2, 4\); the model's input is \(4, 2, 1\)"):
        trainer.check_data(weights, (x.reshape(-1, 2, 4), y), {})


@on_tensorflow
@pytest.mark.parametrize(
    ("change", "config", "steps", "rows"),
    [
        (lambda d: d, {"batch_size": 20, "epochs": 2}, 6, ROWS),
        (lambda d: d, {"local_steps": 1}, 1, ROWS),
        (lambda d: d.batch(10), {}, 5, ROWS),
        (lambda d: d.batch(10), {"batch_size": 25}, 2, ROWS),
        (lambda d: d.batch(20), {"local_steps": 2}, 2, ROWS),
        (lambda d: d.batch(20), {"local_steps": 7}, 7, ROWS),
        (lambda d: d.filter(lambda x, y: True), {"epochs": 2}, 4, ROWS),
        (lambda d: d.repeat().batch(10), {"local_steps": 7}, 7, 70),
    ],
)
def test_a_dataset(start, change, config, steps, rows):
    update = PLAIN.fit(start, change(tf.data.Dataset.from_tensor_slices(blobs())), config)
    assert (update.steps, update.samples_count) == (steps, rows)


@on_tensorflow
def test_a_dataset_scores_as_its_arrays_do(start):
    dataset = tf.data.Dataset.from_tensor_slices(blobs())
    assert PLAIN.evaluate(start, dataset, {}) == PLAIN.evaluate(start, blobs(), {})


@on_tensorflow
def test_wrong_data(start):
    x, y = blobs()
    dataset = tf.data.Dataset.from_tensor_slices((x, y))
    for data, message in [
        (x, "must be \\(x, y\\)"),
        ((x[:, 1:], y), "the model's input is"),
        ((x * np.nan, y), "NaN"),
        ((x.astype(str), y), "takes numbers"),
        ((x, y[1:]), "different lengths"),
        ((x, y + 1), "subtract 1"),
        ((x, np.eye(4)[y]), "4 columns"),
        (dataset.map(lambda x, y: (x, y + 1)), "a label is outside"),
        (dataset.repeat(), "infinite. Set local_steps"),
        (dataset.take(0), "no rows"),
    ]:
        with pytest.raises(DataError, match=message):
            PLAIN.fit(start, data, {})


class Numbered(keras.utils.PyDataset):
    """Ten rows in five batches. A row's target is its number."""

    def __init__(self, num_batches=5):
        super().__init__()
        self.length, self.epochs = num_batches, 0

    @property
    def num_batches(self):
        return self.length

    def __getitem__(self, place):
        return np.zeros((2, 1)), np.arange(2.0) + place % 5 * 2

    def on_epoch_end(self):
        self.epochs += 1


@pytest.fixture(scope="module")
def zero():
    """Its loss is the mean of the targets that it was given."""
    return sequential(lambda: layers.Dense(1), shape=(1,), loss="mae")


def numbered():
    return tf.data.Dataset.from_tensor_slices((np.zeros((10, 1)), np.arange(10.0)))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(numbered, marks=on_tensorflow),
        pytest.param(lambda: numbered().filter(lambda x, y: True), marks=on_tensorflow),
        pytest.param(lambda: numbered().repeat(), marks=on_tensorflow),
        lambda: Numbered(None),
    ],
)
def test_local_steps_go_on_where_the_last_round_stopped(zero, make):
    (trainer, weights), config = zero, {"local_steps": 2, "batch_size": 2, "learning_rate": 0}
    with running(TaskContext()):
        losses = [trainer.fit(weights, make(), config).metrics["loss"] for _ in range(6)]
    assert losses == pytest.approx((np.arange(24) % 10).reshape(6, 4).mean(axis=1))


def test_a_py_dataset_is_used_whole_in_each_epoch(zero):
    (trainer, weights), data = zero, Numbered()
    update = trainer.fit(weights, data, {"epochs": 2, "learning_rate": 0})
    assert (update.steps, update.samples_count, data.epochs) == (10, 10, 2)
    assert update.metrics["loss"] == trainer.evaluate(weights, data, {}).metrics["loss"] == 4.5
    assert trainer.fit(weights, data, {"local_steps": 1}).samples_count == 10


@on_tensorflow
def test_a_dataset_of_single_sequences_is_batched():
    trainer, weights = sequential(lambda: layers.Embedding(9, 1), shape=(None,), loss="mse")
    tokens = np.arange(60).reshape(12, 5) % 9
    dataset = tf.data.Dataset.from_tensor_slices((tokens, tokens))
    update = trainer.fit(weights, dataset, {"batch_size": 6})
    assert (update.steps, update.samples_count) == (2, 12)
