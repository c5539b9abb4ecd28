"""The models that the Keras tests share. Those run on the backend that `KERAS_BACKEND` names."""

import importlib

import keras
import pytest
from keras import layers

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


def sequential(*stack, shape=(FEATURES,), dtype=None, optimizer=keras.optimizers.SGD, **options):
    """A trainer and its first weights. Each of `stack` makes a layer."""

    def model_fn():
        model = keras.Sequential([keras.Input(shape, dtype=dtype), *(make() for make in stack)])
        model.compile(optimizer(), **options)
        return model

    trainer = KerasTrainer(model_fn)
    return trainer, trainer.initial_weights(0)
