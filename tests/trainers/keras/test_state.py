"""The loaded model is the one that was scored, and no state passes between endpoints."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import flox
from flox.core.errors import DataError, SettingsError
from flox.trainers import KerasTrainer
from tests.trainers.contract import FEATURES, bits, blobs, flat
from tests.trainers.keras.models import on_tensorflow, sequential, tf

X, Y = blobs(24)


class RandomFeatures(keras.Layer):
    """Its projection is no weight, and it draws noise as it trains."""

    def build(self, shape):
        self.projection = np.random.normal(size=(shape[-1], FEATURES)).astype(np.float32)
        self.generators = [keras.random.SeedGenerator()]

    def call(self, x, training=False):
        noise = keras.random.normal(ops.shape(x), seed=self.generators[0]) if training else 0
        return ops.matmul(x + noise, self.projection)


def awkward_model():
    keras.config.set_dtype_policy("mixed_bfloat16")
    inputs = keras.Input((FEATURES,))
    shared, frozen = layers.Dense(FEATURES), layers.BatchNormalization(trainable=False)
    x = RandomFeatures(dtype="float32")(layers.Normalization(dtype="float32")(inputs))
    model = keras.Model(inputs, layers.Dense(3, dtype="float32")(frozen(shared(shared(x)))))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    return model


def test_load_model_gives_the_runs_test_scores(sites, one_worker):
    trainer, x = KerasTrainer(awkward_model), 100 + 20 * X
    start = trainer.initial_weights(0)
    start["0/normalization/mean"][:], start["1/normalization/variance"][:] = 100, 400
    run = sites(
        trainer,
        {"a": (x[:12], Y[:12]), "b": (x[12:], Y[12:])},
        backend=one_worker,
        initial_weights=start,
        test_data=(x, Y),
        config={"epochs": 10, "learning_rate": 0.02},
        seed=3,
    ).run(2, progress=False)
    model = KerasTrainer(awkward_model).load_model(run.path)
    scores = model.evaluate(x, Y, verbose=0, return_dict=True)
    assert scores["accuracy"] > 0.8
    assert scores == pytest.approx({n: run.rounds[-1][f"test_{n}"] for n in scores}, 1e-2)
    assert ops.convert_to_numpy(model.layers[1](x)) == pytest.approx(X, abs=1e-4)
    assert all(np.array_equal(run.weights[n], start[n]) for n in start if "batch_norm" in n)
    assert keras.config.dtype_policy().name == "float32"


def test_each_task_uses_the_statistics_in_its_own_weights():
    trainer, weights = sequential(layers.Normalization, loss="mse")
    for mean in (0, 5):
        weights["0/normalization/mean"][:] = mean
        loss = trainer.evaluate(weights, (X, X), {}).metrics["loss"]
        assert loss == pytest.approx(mean**2, abs=1e-4)


def test_a_dtype_policy_that_the_script_set_goes_with_the_trainer():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        trainer, weights = sequential(lambda: layers.Dense(1), loss="mse")
    finally:
        keras.config.set_dtype_policy("float32")
    assert trainer.load_model(weights).compute_dtype == "float16"


@on_tensorflow
def test_a_vocabulary_that_differs_between_builds_is_refused():
    words = ["cat", "dog"]
    trainer, weights = sequential(
        lambda: layers.StringLookup(vocabulary=words, num_oov_indices=0, output_mode="one_hot"),
        lambda: layers.Dense(1, use_bias=False),
        shape=(1,),
        dtype="string",
        loss="mse",
    )
    data = np.array([["cat"], ["dog"]]), weights["0/dense/kernel"]
    assert trainer.evaluate(weights, data, {}).metrics["loss"] == 0
    words.reverse()
    with pytest.raises(SettingsError, match="another vocabulary"):
        trainer.load_model(weights)


def recurrent_model():
    rnn = layers.LSTM(3, stateful=True, unroll=True)
    model = keras.Sequential(
        [keras.Input((1, FEATURES), batch_size=4), rnn, layers.Dense(3, "softmax")]
    )
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    return model


def test_a_stateful_layer_starts_anew_and_sees_the_rows_in_order():
    trainer, data = KerasTrainer(recurrent_model), (X[:, None], Y)
    weights = trainer.initial_weights(0)
    first, again = (trainer.fit(weights, data, {"epochs": 2}).weights for _ in range(2))
    assert bits(first) == bits(again)
    model = trainer.load_model(weights)
    model.fit(*data, batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert flat(first) == pytest.approx(flat(dict(enumerate(model.get_weights()))), abs=1e-6)

    model.layers[0].reset_state()
    expected = model.evaluate(*data, batch_size=4, verbose=0)
    assert trainer.evaluate(first, data, {}).metrics["loss"] == pytest.approx(expected, 1e-5)
    with pytest.raises(SettingsError, match="batches of 4"):
        trainer.fit(weights, data, {"batch_size": 8})
    with pytest.raises(DataError, match="one batch has 3"):
        trainer.fit(weights, (data[0][1:], Y[1:]), {})


def test_stateful_sites_on_one_worker_are_independent_also_when_resumed(sites, one_worker):
    trainer = KerasTrainer(recurrent_model)
    data = {"a": (X[:12, None], Y[:12]), "b": (X[12:, None], Y[12:])}
    start = trainer.initial_weights(0)
    for rounds in (1, 2):
        run = sites(trainer, data, backend=one_worker).run(rounds, progress=False)
        models = [trainer.load_model(start) for _ in data]
        for model, (x, y) in zip(models, data.values(), strict=True):
            model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
        means = np.mean([flat(dict(enumerate(m.get_weights()))) for m in models], axis=0)
        assert flat(run.weights) == pytest.approx(means, abs=1e-6)
        start = run.weights
    whole = sites(trainer, data, backend=one_worker, folder="whole").run(2, progress=False)
    assert bits(whole.weights) == bits(run.weights)


@on_tensorflow
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_what_an_own_step_keeps_does_not_reach_the_next_task(run_eagerly):
    def model_fn():
        count = tf.Variable(0.0)

        class Annealed(keras.Sequential):
            def train_step(self, data):
                with tf.GradientTape() as tape:
                    loss = count.assign_add(1) * ops.mean(self(data) ** 2)
                self.optimizers[0].apply(
                    tape.gradient(loss, self.trainable_weights), self.trainable_weights
                )
                return {"loss": loss}

        model = Annealed([keras.Input((FEATURES,)), layers.Dense(1)])
        model.optimizers = [keras.optimizers.Adam(0.1)]
        model.compile(run_eagerly=run_eagerly)
        return model

    trainer = KerasTrainer(model_fn)
    weights = trainer.initial_weights(0)
    first, again = (trainer.fit(weights, (X, None), {"epochs": 3}) for _ in range(2))
    assert bits(first.weights) == bits(again.weights) != bits(weights)
    assert first.metrics == again.metrics


@on_tensorflow
def test_tensorflows_own_noise_differs_from_task_to_task():
    noisy = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(1,))
    trainer, weights = sequential(lambda: layers.Dense(1), lambda: noisy, loss="mse")
    losses = set()
    for seed in range(2):
        tf.random.set_seed(7)  # As the data hooks do in every task.
        losses.add(trainer.fit(weights, (X[:1], Y[:1]), {"seed": seed}).metrics["loss"])
    assert len(losses) == 2


def test_a_keras_without_the_private_seed_generator_is_named(monkeypatch):
    trainer, weights = sequential(lambda: layers.Dense(1), loss="mse")
    monkeypatch.delattr("keras.src.random.seed_generator.global_seed_generator")
    with pytest.raises(flox.FloxError, match=f"Keras {keras.__version__}"):
        trainer.fit(weights, (X, Y), {})


@on_tensorflow
def test_a_run_with_a_vocabulary_resumes_with_a_new_trainer(sites, one_worker):
    def model_fn():
        lookup = layers.IntegerLookup(vocabulary=[2, 1], output_mode="one_hot")
        model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def run(rounds):
        controller = sites(KerasTrainer(model_fn), {"a": (Y, Y)}, backend=one_worker)
        return controller.run(rounds, progress=False)

    assert bits(run(1).weights) == bits(run(1).weights) != bits(run(2).weights)
