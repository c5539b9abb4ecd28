"""Rounds at one endpoint, against a plain loop over `partial_fit`."""

import copy
from itertools import cycle, islice

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Perceptron, SGDClassifier, SGDRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor

from flox.core.errors import SettingsError
from flox.trainers import SklearnTrainer
from flox.trainers.sklearn.estimators import weights_of
from tests.trainers.contract import CLASSES, ROWS, bits, blobs, flat

X, Y = blobs()
SIZE = 16


def trainer_of(estimator):
    return SklearnTrainer(estimator, classes=CLASSES if is_classifier(estimator) else None)


def federated(trainer, rounds, **config):
    weights = trainer.initial_weights(0) or trainer.initial_weights_at_endpoint((X, Y), {})
    for number in range(1, rounds + 1):
        weights = trainer.fit(weights, (X, Y), {**config, "round": number}).weights
    return weights


def looped(estimator, steps):
    options = {"classes": range(CLASSES)} if is_classifier(estimator) else {}
    for start in islice(cycle(range(0, ROWS, SIZE)), steps):
        estimator.partial_fit(X[start : start + SIZE], Y[start : start + SIZE], **options)
    return weights_of(estimator)


MLP = {"hidden_layer_sizes": [4], "solver": "sgd", "momentum": 0, "random_state": 0}


@pytest.mark.parametrize(("config", "steps"), [({"epochs": 2}, 8), ({"local_steps": 3}, 3)])
@pytest.mark.parametrize(
    "estimator",
    [
        SGDClassifier(loss="log_loss", alpha=0.1),
        SGDClassifier(learning_rate="invscaling", eta0=0.1, class_weight={0: 5, 2: 0.5}),
        SGDClassifier(
            loss="modified_huber", penalty="elasticnet", learning_rate="adaptive", eta0=0.01
        ),
        SGDRegressor(loss="huber", fit_intercept=False),
        Perceptron(eta0=0.5),
        MLPClassifier(**MLP, learning_rate="invscaling", learning_rate_init=0.5),
        MLPRegressor(**MLP, learning_rate_init=0.01, alpha=1),
    ],
    ids=range(7),
)
def test_without_shuffling_the_rounds_are_one_loop(estimator, config, steps):
    estimator = clone(estimator).set_params(shuffle=False)
    weights = federated(trainer_of(estimator), 3, batch_size=SIZE, **config)
    assert flat(weights) == pytest.approx(flat(looped(estimator, 3 * steps)), abs=2e-5)


def test_a_falling_rate_counts_the_rows_of_short_batches_as_they_are():
    """With the same row throughout, shuffling changes nothing."""
    x, y, model = np.ones((5, 1), np.float32), np.ones(5, np.float32), SGDRegressor()
    trainer = SklearnTrainer(model)
    weights = trainer.initial_weights_at_endpoint((x, y), {})
    for number in (1, 2, 3):
        config = {"batch_size": 4, "local_steps": 2, "round": number}
        weights = trainer.fit(weights, (x, y), config).weights
        model.partial_fit(x, y)
    assert flat(weights) == pytest.approx(flat(weights_of(model)), rel=1e-5)


@pytest.mark.parametrize(
    "estimator",
    [
        SGDClassifier(loss="log_loss", max_iter=5, tol=None),
        MLPClassifier(**MLP, learning_rate="invscaling", learning_rate_init=0.5),
    ],
    ids=["linear", "mlp"],
)
def test_a_fitted_estimator_with_warm_start_goes_on(estimator):
    fitted = clone(estimator).set_params(shuffle=False)
    looped(fitted, 4)
    assert SklearnTrainer(fitted, classes=CLASSES).initial_weights(0) == {}
    warm = copy.deepcopy(fitted).set_params(warm_start=True)
    weights = federated(trainer_of(warm), 2, batch_size=SIZE)
    assert flat(weights) == pytest.approx(flat(looped(fitted, 8)), rel=1e-4, abs=1e-5)
    with pytest.raises(SettingsError, match="fitted on"):
        SklearnTrainer(warm, classes=[1, 2, 3])


def test_class_weights_from_a_file_have_texts_for_keys():
    typed, meant = (
        federated(trainer_of(SGDClassifier(class_weight=w)), 1) for w in ({"1": 9}, {1: 9})
    )
    assert bits(typed) == bits(meant) != bits(federated(trainer_of(SGDClassifier()), 1))


@pytest.mark.parametrize(
    ("estimator", "config", "message"),
    [
        (SGDClassifier(), {"lr": 1e-6}, "flox's key is learning_rate"),
        (MLPClassifier([4], batch_size=8), {"lr": 1e-6}, "flox's key is learning_rate"),
        (SGDClassifier(), {"num_epochs": 5}, "flox's key is epochs"),
        (SGDClassifier(), {"momentum": 0.9}, "nothing reads it"),
        (MLPClassifier([4]), {"optimizer": "sgd"}, "nothing reads it"),
        (MLPClassifier(**MLP, learning_rate="adaptive"), {}, "'adaptive' needs"),
        (SGDClassifier(class_weight="balanced"), {}, "labels of all endpoints"),
        (SGDClassifier(class_weight={7: 2}), {}, "class_weight has 7"),
        (SGDClassifier(average=10), {}, "average=False"),
        (MLPClassifier([10**9]), {}, "hidden_layer_sizes is 1000000000, which is past the limit"),
        (MLPClassifier([10**6] * 9), {}, "hidden_layer_sizes makes a model .* past the limit"),
    ],
)
def test_what_would_be_ignored_is_refused(estimator, config, message):
    with pytest.raises(SettingsError, match=message):
        federated(trainer_of(estimator), 1, **config)


def test_keys_that_say_what_the_estimator_does_are_fine():
    trainer = trainer_of(MLPClassifier([4], learning_rate_init=0.02))
    assert bits(federated(trainer, 1, lr=0.02, optimizer="Adam")) == bits(federated(trainer, 1))


@pytest.mark.parametrize("classes", [10**9, range(10**9)])
def test_too_many_classes(classes):
    with pytest.raises(SettingsError, match="past the limit of 100,000"):
        SklearnTrainer(SGDClassifier(), classes=classes)
