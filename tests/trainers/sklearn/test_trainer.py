import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Perceptron, SGDClassifier, SGDRegressor
from sklearn.metrics import hinge_loss, log_loss, mean_squared_error
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline

import flox
from flox.core.errors import DataError, SettingsError, WeightsError
from flox.trainers import SklearnTrainer
from flox.transfer.code.program import Program
from tests.rigs.other_python import OTHER_VERSIONS
from tests.rigs.processes import flox_command
from tests.trainers.contract import CLASSES, FEATURES, TrainerContract, bits, blobs, save


class SklearnContract(TrainerContract):
    def initial(self, trainer, seed=0):
        return trainer.initial_weights_at_endpoint(blobs(), {"seed": seed})

    def predict(self, trainer, source, x):
        return trainer.load_model(source).predict(x)


class TestLinear(SklearnContract):
    @pytest.fixture
    def trainer(self):
        return SklearnTrainer(SGDClassifier(loss="log_loss"), classes=range(CLASSES))

    def test_the_seed_decides_the_initial_weights(self, trainer):
        """It does not: scikit-learn starts a linear model at zero."""
        assert not any(np.any(array) for array in self.initial(trainer, seed=1).values())


class TestMLP(SklearnContract):
    @pytest.fixture
    def trainer(self):
        return SklearnTrainer(MLPClassifier([16], solver="sgd", momentum=0), classes=CLASSES)

    @pytest.fixture
    def stateful_trainer(self):
        return SklearnTrainer(MLPClassifier([16], warm_start=True), classes=CLASSES)


def trained(trainer, data, **config):
    return trainer.fit(trainer.initial_weights_at_endpoint(data, {}), data, config).weights


@pytest.mark.parametrize(
    "estimator",
    [
        SGDClassifier(loss="log_loss", shuffle=False),
        MLPClassifier([4], shuffle=False, random_state=0),
    ],
    ids=["linear", "mlp"],
)
def test_rounds_of_one_batch_match_plain_partial_fit(estimator):
    """The falling rate of SGD goes on from round to round. Adam starts anew, so it has one."""
    x, y = blobs()
    trainer = SklearnTrainer(estimator, classes=CLASSES)
    weights = trainer.initial_weights_at_endpoint((x, y), {})
    for number in (1, 2, 3) if isinstance(estimator, SGDClassifier) else (1,):
        weights = trainer.fit(weights, (x, y), {"batch_size": 1000, "round": number}).weights
        estimator.partial_fit(x, y, classes=range(CLASSES))
    assert trainer.load_model(weights).predict_proba(x) == pytest.approx(
        estimator.predict_proba(x), abs=1e-4
    )


@pytest.mark.parametrize(
    ("estimator", "measure"),
    [
        (SGDClassifier(loss="log_loss"), lambda m, x, y: log_loss(y, m.predict_proba(x))),
        (MLPClassifier([4]), lambda m, x, y: log_loss(y, m.predict_proba(x))),
        (SGDClassifier(), lambda m, x, y: hinge_loss(y, m.decision_function(x))),
        (Perceptron(), lambda m, x, y: hinge_loss(y, m.decision_function(x))),
    ],
    ids=["logistic", "mlp", "svm", "perceptron"],
)
def test_two_classes_with_names(estimator, measure):
    x, y = blobs()
    y = np.where(y == 0, "spam", "ham")
    trainer = SklearnTrainer(estimator, classes=["spam", "ham"])
    weights = trained(trainer, (x, y), learning_rate=0.03, epochs=20)
    model, scores = trainer.load_model(weights), trainer.evaluate(weights, (x, y), {})
    assert scores.metrics["accuracy"] == model.score(x, y) > 0.8
    assert scores.metrics["loss"] == pytest.approx(measure(model, x, y), rel=1e-4)
    assert model.get_params() == estimator.get_params()


@pytest.mark.parametrize(
    ("estimator", "targets"), [(SGDRegressor, ()), (MLPRegressor, ()), (MLPRegressor, (2,))]
)
def test_regression(estimator, targets):
    x = blobs(200)[0]
    y = x @ np.random.default_rng(0).normal(size=(FEATURES, *targets))
    trainer = SklearnTrainer(estimator)
    weights = trained(trainer, (x, y), learning_rate=0.01, epochs=20)
    loss = trainer.evaluate(weights, (x, y), {}).metrics["loss"]
    predicted = trainer.load_model(weights).predict(x)
    assert loss == pytest.approx(mean_squared_error(y, predicted), rel=1e-3)
    assert loss < 0.05 * y.var()


def test_every_form_of_the_data_gives_the_same_model():
    trainer, (x, y) = SklearnTrainer(MLPClassifier([4]), classes=CLASSES), blobs()
    expected = trained(trainer, (x, y))
    for data in [(x.astype(">f8").reshape(-1, 2, 4), y[:, None] * 1.0), (x, np.eye(CLASSES)[y])]:
        assert bits(trained(trainer, data)) == bits(expected)
    from_sparse = trained(trainer, (sparse.coo_matrix(x), y))
    assert from_sparse["coefs.0"] == pytest.approx(expected["coefs.0"], abs=1e-6)


def test_an_mlps_own_batch_size_stands_unless_the_config_has_one():
    trainer = SklearnTrainer(MLPClassifier([4], batch_size=10), classes=CLASSES)
    weights = trained(trainer, blobs())
    assert [trainer.fit(weights, blobs(), {"batch_size": n}).steps for n in (None, 25)] == [5, 2]


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (SGDClassifier(), {}, "needs classes"),
        (SGDClassifier(), {"classes": [1]}, "two or more"),
        (SGDClassifier(), {"classes": [1, "a"]}, "two or more"),
        (SGDRegressor(), {"classes": 2}, "takes no classes"),
        (SGDRegressor(average=True), {}, "average=False"),
        (SGDRegressor(early_stopping=True), {}, "early_stopping"),
        (SGDRegressor, {"parameters": {"loss": "los"}}, "'los'"),
        (SGDRegressor, {"parameters": {"alfa": 1}}, "alfa"),
        (MLPRegressor(solver="lbfgs"), {}, "solver='adam'"),
        (RandomForestClassifier(), {"classes": 2}, "no partial_fit"),
        (make_pipeline(SGDRegressor()), {}, "its last step"),
        (GaussianNB(), {"classes": 2}, "no weights to average"),
        (dict, {}, "must be a scikit-learn"),
        ("sklearn.linear_model:SGDClasifier", {}, "Did you mean 'SGDClassifier'"),
    ],
)
def test_wrong_arguments(estimator, options, message):
    with pytest.raises(SettingsError, match=message):
        SklearnTrainer(estimator, **options)


def test_wrong_data():
    trainer, (x, y) = SklearnTrainer(SGDClassifier, classes=CLASSES), blobs()
    weights = trained(trainer, (x, y))
    for data, message in [
        ((x[:, 1:], y), "7 features"),
        ((sparse.csr_matrix(x[:, 1:]), y), "7 features"),
        ((sparse.csr_matrix(x * np.nan), y), "NaN"),
        ((x, y.astype(str)), "not among the classes"),
    ]:
        with pytest.raises(DataError, match=message):
            trainer.fit(weights, data, {})
    with pytest.raises(DataError, match="a linear model predicts one"):
        SklearnTrainer(SGDRegressor).check_data({}, (x, x), {})


def test_weights_that_diverge_are_rejected():
    x, y = blobs()
    with pytest.raises(WeightsError, match="diverged"):
        trained(SklearnTrainer(MLPRegressor(solver="sgd")), (x * 1e9, y), epochs=9, learning_rate=9)


def test_it_travels_to_any_python_as_a_name_and_what_the_user_changed(tmp_path):
    def make():
        return SGDClassifier(loss="log_loss", class_weight={0: 2})

    program = Program({"trainer": SklearnTrainer(make, classes=np.arange(3))})
    package = program.package(OTHER_VERSIONS[0])
    assert package.route == "by name"
    assert vars(package.build(tmp_path)["trainer"]) == {
        "estimator": SGDClassifier,
        "parameters": {"loss": "log_loss", "class_weight": {0: 2}},
        "classes": [0, 1, 2],
    }


def test_a_federation_file_with_one_class_at_each_endpoint(tmp_path):
    x, y = blobs(90, spread=0.5)
    for label in range(CLASSES):
        save(tmp_path / f"site-{label}", x[y == label], y[y == label])
    save(tmp_path / "test", x, y, "test")
    (tmp_path / "f.yaml").write_text("""
        rounds: 5
        output_dir: run
        trainer:
          type: sklearn
          estimator: sklearn.linear_model:SGDClassifier
          parameters: {loss: log_loss}
          classes: 3
        config: {learning_rate: 0.01}
        test_data: {path_dir: test}
        endpoints:
          - {name: a, path_dir: site-0}
          - {name: b, path_dir: site-1}
          - {name: c, path_dir: site-2}
    """)
    done = flox_command("run", "f.yaml", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert flox.Run.open(tmp_path / "run").rounds[-1]["test_accuracy"] > 0.9
