"""A run's scores, against scikit-learn's own on the pooled rows."""

from collections import Counter

import numpy as np
import pytest
from scipy import sparse
from sklearn import metrics
from sklearn.base import is_classifier
from sklearn.linear_model import Perceptron, SGDClassifier, SGDRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor

import flox
from flox.core.disclosure import withholding
from flox.core.errors import DataError, SettingsError
from flox.core.trainer import summary_of
from flox.trainers import SklearnTrainer
from tests.trainers.contract import bits, blobs, save

X, Y = blobs(240, spread=2.5)
NAMES = np.array(["bénin", "malin", "肿瘤"])

PROBLEMS = {
    "logistic": (SGDClassifier(loss="log_loss"), Y),
    "two names": (SGDClassifier(loss="modified_huber"), NAMES[Y % 2]),
    "labels -1 and 1": (Perceptron(), Y % 2 * 2 - 1),
    "mlp": (MLPClassifier([5], activation="tanh"), NAMES[Y]),
    "mlp of two": (MLPClassifier([5, 3], activation="logistic"), Y == 1),
    "linear": (SGDRegressor(loss="huber"), X[:, :1] * 2),
    "two targets": (MLPRegressor(hidden_layer_sizes=[5]), X[:, :2] * 2),
}


def problem(name):
    estimator, y = PROBLEMS[name]
    classes = np.unique(y) if is_classifier(estimator) else None
    config = {"learning_rate": 0.02, "auc": classes is not None and len(classes) == 2}
    return SklearnTrainer(estimator, classes=classes), y, config


def trained(trainer, x, y, **config):
    return trainer.fit(trainer.initial_weights_at_endpoint((x, y), {}), (x, y), config).weights


def scores(trainer, weights, parts, **config):
    """Pooled as the controller does."""
    means, counts, rows = Counter(), Counter(), sum(len(y) for _, y in parts)
    for part in parts:
        result = trainer.evaluate(weights, part, config)
        means.update({k: mean * result.samples_count / rows for k, mean in result.metrics.items()})
        counts.update(result.counts or {})
    return {**means, **summary_of(trainer, counts)}


def scikit_learns(model, x, y):
    predicted = model.predict(x)
    if not is_classifier(model):
        mse, mae = metrics.mean_squared_error, metrics.mean_absolute_error
        return {"loss": mse(y, predicted), "mae": mae(y, predicted)}
    is_binary = len(model.classes_) == 2
    average = {"pos_label": model.classes_[1]} if is_binary else {"average": "macro"}
    found = {
        "accuracy": metrics.accuracy_score(y, predicted),
        "f1": metrics.f1_score(y, predicted, **average),
    }
    if is_binary:
        is_linear = hasattr(model, "coef_")
        ranks = model.decision_function(x) if is_linear else model.predict_proba(x)[:, 1]
        found["auc"] = metrics.roc_auc_score(y, ranks)
    return found


@pytest.mark.parametrize("name", PROBLEMS)
def test_no_score_depends_on_the_batch_size_or_on_how_rows_are_dealt(name):
    trainer, y, config = problem(name)
    weights, rng = trained(trainer, X, y, **config), np.random.default_rng(0)
    whole = scores(trainer, weights, [(X, y)], **config)
    by_label = np.argsort(y.reshape(len(y), -1)[:, 0])
    for order in (by_label, rng.permutation(len(y)), rng.permutation(len(y))):
        cuts = np.sort(rng.choice(range(2, len(y)), 3, replace=False))
        parts = [(X[rows], y[rows]) for rows in np.split(order, [1, *cuts])]
        dealt = scores(trainer, weights, parts, **config, batch_size=int(rng.integers(1, 99)))
        assert dealt == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_loaded_model_has_the_runs_scores(name, shared_workers, tmp_path):
    trainer, y, config = problem(name)
    endpoints = []
    for site, rows in {"a": slice(40), "b": slice(40, None)}.items():
        folder = save(save(tmp_path / site, X[rows], y[rows]), X[rows], y[rows], "test")
        endpoints.append(flox.Endpoint(site, backend=shared_workers, path_dir=folder))
    run = flox.Controller(
        endpoints,
        trainer,
        config=config | {"evaluate": True},
        test_data=(X, y),
        output_dir=tmp_path / "run",
    ).run(2, progress=False)
    for metric, expected in scikit_learns(trainer.load_model(run), X, y).items():
        assert run.rounds[-1][f"test_{metric}"] == pytest.approx(expected, rel=1e-4)
        assert run.rounds[-1][f"eval_{metric}"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("estimator", [SGDClassifier(loss="log_loss"), MLPClassifier([])], ids=str)
def test_auc_holds_when_every_probability_is_0_or_1(estimator):
    x, y = blobs(9000, spread=3)
    trainer, y = SklearnTrainer(estimator, classes=2), y % 2
    weights = trained(trainer, x[:300], y[:300], learning_rate=0.02)
    expected = metrics.roc_auc_score(y, trainer.load_model(weights).predict_proba(x)[:, 1])
    saturated = {name: array * 1e6 for name, array in weights.items()}
    rounded = metrics.roc_auc_score(y, trainer.load_model(saturated).predict_proba(x)[:, 1])
    assert abs(rounded - expected) > 0.01
    parts = [(x[at], y[at]) for at in (y == 0, y == 1)]
    assert scores(trainer, saturated, parts, auc=True)["auc"] == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(("name", "cause"), [("logistic", "has 3"), ("linear", "is a regressor")])
def test_auc_needs_two_classes(name, cause):
    trainer, y, _ = problem(name)
    with pytest.raises(SettingsError, match=f"auc needs two classes, but .* {cause}"):
        trainer.check_data({}, (X, y), {"auc": True})


def test_labels_and_classes_may_be_utf8_bytes():
    as_bytes = np.char.encode(NAMES, "utf-8")
    trainer = SklearnTrainer(SGDClassifier(), classes=NAMES)
    expected = bits(trained(trainer, X, NAMES[Y]))
    assert bits(trained(trainer, X, as_bytes[Y])) == expected
    from_bytes = SklearnTrainer(SGDClassifier(), classes=as_bytes)
    assert bits(trained(from_bytes, X, as_bytes[Y][:, None])) == expected
    with pytest.raises(DataError, match="y: the labels are bytes that are not UTF-8"):
        trained(trainer, X, np.char.encode(NAMES[Y % 2], "latin-1"))


@pytest.mark.parametrize("label", ["died, record 00007", b"record 00007\xff"])
def test_a_label_that_is_no_class_stays_at_the_site(label):
    with withholding() as log, pytest.raises(DataError, match="label") as raised:
        trained(SklearnTrainer(SGDClassifier(), classes=NAMES), X, np.full(len(X), label))
    assert "00007" not in str(raised.value)
    assert "00007" in log[0]


def test_a_sparse_file_trains_as_its_matrix_does(tmp_path):
    x = sparse.csr_array(np.where(X > 1, X, 0))
    x.indices, x.indptr = x.indices.astype(np.int64), x.indptr.astype(np.int64)
    sparse.save_npz(tmp_path / "x_train.npz", x)
    np.save(tmp_path / "y_train.npy", Y)
    model = SGDClassifier(shuffle=False)
    trainer = SklearnTrainer(model, classes=3)
    config = {"weights": trainer.initial_weights_at_endpoint((x, Y), {}), "path_dir": tmp_path}
    weights = flox.Client().run_round(config, trainer)["model_weights"]
    model.partial_fit(sparse.csr_matrix(x.toarray()), Y, classes=range(3))
    assert weights["coef"] == pytest.approx(model.coef_, rel=1e-3, abs=1e-3)
