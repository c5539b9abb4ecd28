"""Real models with buffers under `PrivateMean`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flox
from flox.strategies import FedAvg, PrivateMean
from tests.trainers.contract import CLASSES, FEATURES


def torch_trainer(*, batch_norm):
    from torch import nn

    def model_fn():
        norm = nn.BatchNorm1d(4) if batch_norm else nn.LayerNorm(4)
        model = nn.Sequential(nn.Linear(FEATURES, 4), norm, nn.Linear(4, CLASSES))
        model[0].requires_grad_(False)
        model.register_buffer("constant", model[0].bias.clone())
        return model

    return flox.trainers.TorchTrainer(model_fn)


def keras_trainer(*, batch_norm):
    import keras

    def model_fn():
        norm = keras.layers.BatchNormalization() if batch_norm else keras.layers.Dropout(0.1)
        frozen = keras.layers.Dense(4, trainable=False)
        model = keras.Sequential(
            [keras.Input((FEATURES,)), frozen, norm, keras.layers.Dense(CLASSES, "softmax")]
        )
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    return flox.trainers.KerasTrainer(model_fn)


def run_privately(trainer, folder):
    np.save(folder / "x_train.npy", np.random.default_rng(0).normal(size=(16, FEATURES)))
    np.save(folder / "y_train.npy", np.arange(16) % CLASSES)
    with ThreadPoolExecutor(1) as executor:  # A worker would have to import the framework again.
        site = flox.Endpoint("a", backend=flox.ExecutorBackend(executor), path_dir=folder)
        strategy = FedAvg(aggregator=PrivateMean(1, 1))
        return flox.Controller([site], trainer, strategy=strategy, output_dir=folder / "run").run(1)


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (torch_trainer, r"'1.running_mean', '1.running_var', '1.num_batches_tracked'"),
        (keras_trainer, r"'[^']*moving_mean', '[^']*moving_variance'"),
    ],
)
def test_batch_norm_is_refused_with_the_names_of_its_statistics_alone(build, names, tmp_path):
    with pytest.raises(flox.FloxError, match=rf"PrivateMean refuses .*: {names}\. Use"):
        run_privately(build(batch_norm=True), tmp_path)


@pytest.mark.parametrize("build", [torch_trainer, keras_trainer])
def test_constant_buffers_and_frozen_layers_stay_as_they_are(build, tmp_path):
    run = run_privately(trainer := build(batch_norm=False), tmp_path)
    kept = {n for n, w in run.weights_at(0).items() if w.tobytes() == run.weights[n].tobytes()}
    assert kept == trainer.buffer_names() != set()
