"""The models that the Keras tests share. Those run on the backend that `KERAS_BACKEND` names."""

import importlib
import itertools
import operator

import keras
import numpy as np
import pytest
from keras import layers

from flox.controller.records.pooled_scores import PooledScores
from flox.trainers import KerasTrainer
from tests.trainers.contract import (
    CLASSES,
    FEATURES,
)

_ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
on_tensorflow = pytest.mark.skipif(not _ON_TENSORFLOW, reason="needs the TensorFlow backend")
tf = importlib.import_module("tensorflow") if _ON_TENSORFLOW else None


def plain_model():
    model = keras.Sequential(
        [keras.Input((FEATURES,)), layers.Dense(16, "relu"), layers.Dense(CLASSES, "softmax")]
    )
    model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"])
    return model


def stateful_model():
    x = inputs = keras.Input((FEATURES,))
    for layer in (layers.Dense(16), layers.BatchNormalization(), layers.Dropout(0.3)):
        x = layer(x)
    model = keras.Model(inputs, layers.Dense(CLASSES)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
    return model


# Shared by the tests, so that each model is traced once.
PLAIN, STATEFUL = KerasTrainer(plain_model), KerasTrainer(stateful_model)


def sequential(
    *stack, shape=(FEATURES,), dtype=None, optimizer=keras.optimizers.SGD, more=dict, **options
):
    """A trainer and its first weights. Each of `stack` makes a layer, and `more` options."""

    def model_fn():
        model = keras.Sequential([keras.Input(shape, dtype=dtype), *(make() for make in stack)])
        model.compile(optimizer(), **options, **more())
        return model

    trainer = KerasTrainer(model_fn)
    return trainer, trainer.initial_weights(0)


def outputs_of(trainer, weights, x):
    return keras.ops.convert_to_numpy(trainer.load_model(weights)(x)).astype(np.float64)


def pooled(trainer, weights, data, cuts=(), **config):
    """The scores of a round in which the rows are dealt to endpoints at `cuts`."""
    rows = len(keras.tree.flatten(data)[0])
    edges = [0, *cuts, rows]
    if cuts:
        config |= {"endpoint": "a", "endpoint_count": len(cuts) + 1}
    scores = PooledScores(trainer)
    for start, end in itertools.pairwise(edges):
        share = keras.tree.map_structure(operator.itemgetter(slice(start, end)), data)
        scores.add(trainer.evaluate(weights, share, config))
    return scores.result()


def deals(rows, count=3):
    """Ways to batch the rows and to deal them out, as arguments for `pooled`."""
    rng = np.random.default_rng(rows)
    for sites in range(1, count + 1):
        cuts = sorted(rng.choice(np.arange(1, rows), sites - 1, replace=False).tolist())
        yield {"cuts": cuts, "batch_size": int(rng.integers(2, rows // 2))}


def in_one_batch(trainer, weights, data):
    """What Keras itself makes of all rows at once."""
    model = trainer.load_model(weights)
    model.run_eagerly = True
    logs = model.test_on_batch(*data, return_dict=True)
    return {name: float(np.mean(keras.ops.convert_to_numpy(v))) for name, v in logs.items()}
