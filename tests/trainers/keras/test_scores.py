"""No score depends on the batch size, or on how the rows are dealt to endpoints."""

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics, ops
from sklearn.metrics import roc_auc_score

from flox.core.errors import SettingsError
from flox.core.metrics.auc import HISTOGRAM_PREFIX
from flox.core.trainer import summary_of
from flox.trainers import KerasTrainer
from tests.trainers.contract import FEATURES, blobs
from tests.trainers.keras.models import (
    PLAIN,
    deals,
    in_one_batch,
    on_tensorflow,
    outputs_of,
    pooled,
    sequential,
)

ROWS, WORDS = 30, 7
RNG = np.random.default_rng(0)
X, CLASS = blobs(ROWS)
SORTED = np.sort(CLASS == 1).astype(int)  # So that some endpoints lack a class.
WEIGHTS = RNG.integers(1, 5, ROWS).astype(np.float32)
IS_TOKEN = np.arange(6) < np.sort(RNG.integers(1, 7, ROWS))[:, None]
TOKENS, NEXT = RNG.integers(1, WORDS, (2, ROWS, 6)) * IS_TOKEN


class Covariance(keras.Metric):
    def __init__(self):
        super().__init__(name="covariance")
        self.sums = self.add_variable((4,), "zeros")

    def update_state(self, y, out, sample_weight=None):
        self.sums.assign_add(ops.stack([ops.sum(t) for t in (y * 0 + 1, y, out, y * out)]))

    def result(self):
        rows, y, out, product = ops.unstack(self.sums.value)
        return product / rows - y * out / rows**2


def bias(y, out):
    return ops.mean(out - y)


def binary():
    def more():
        return {
            "metrics": [
                metrics.AUC(name="roc"),
                metrics.Precision(0.3, name="precision"),
                metrics.F1Score(threshold=0.5, name="f1_score"),
                metrics.BinaryIoU(name="iou"),
                metrics.TruePositives(name="hits"),
            ],
            "weighted_metrics": ["accuracy", metrics.Recall(name="recall")],
        }

    loss = losses.BinaryCrossentropy(reduction="mean_with_sample_weight")
    trainer, weights = sequential(lambda: layers.Dense(1, "sigmoid"), loss=loss, more=more)
    return trainer, weights, (X, SORTED[:, None].astype(np.float32), WEIGHTS)


def regression():
    def more():
        rmse = metrics.RootMeanSquaredError()
        return {"metrics": [rmse, metrics.R2Score(), "mae", Covariance(), bias]}

    return *sequential(lambda: layers.Dense(1), loss="mse", more=more), (X, np.sort(X[:, :1], 0))


def language_model(*, mask_zero=True, **options):
    return sequential(
        lambda: layers.Embedding(WORDS, 4, "random_normal", mask_zero=mask_zero),
        lambda: layers.Dense(
            WORDS, "softmax", kernel_initializer=keras.initializers.RandomNormal(0, 10), **options
        ),
        shape=(None,),
        dtype="int32",
        loss=losses.SparseCategoricalCrossentropy(ignore_class=None if mask_zero else 0),
        metrics=["accuracy"] if mask_zero else None,
    )


def masked():
    return *language_model(kernel_regularizer="l2"), (TOKENS, NEXT)


def ignored():
    return *language_model(mask_zero=False), (TOKENS, NEXT)


def two_outputs():
    def model_fn():
        inputs = keras.Input((None,), dtype="int32")
        words = layers.Embedding(WORDS, 4, mask_zero=True)(inputs)
        tags = layers.Dense(WORDS, "softmax", name="tags")(words)
        size = layers.Dense(1, name="size")(layers.GlobalAveragePooling1D()(words))
        model = keras.Model(inputs, [tags, size])
        model.compile("sgd", ["sparse_categorical_crossentropy", "mse"], loss_weights=[3.0, 0.1])
        return model

    trainer = KerasTrainer(model_fn)
    sizes = IS_TOKEN.sum(axis=1, keepdims=True).astype(np.float32)
    return trainer, trainer.initial_weights(0), (TOKENS, (NEXT, sizes))


def overlap():
    loss = losses.Tversky(alpha=0.2, beta=0.9)
    trainer, weights = sequential(lambda: layers.Dense(6, "sigmoid"), loss=loss)
    return trainer, weights, (X, IS_TOKEN.astype(np.float32))


@pytest.mark.parametrize("case", [binary, regression, masked, ignored, two_outputs, overlap])
def test_scores_are_those_of_all_rows_in_one_batch(case):
    trainer, weights, data = case()
    expected = in_one_batch(trainer, weights, data)
    first = pooled(trainer, weights, data, batch_size=1)
    assert {name: first[name] for name in expected} == pytest.approx(expected, rel=2e-5, abs=1e-6)
    for deal in deals(ROWS):
        assert pooled(trainer, weights, data, **deal) == pytest.approx(first, rel=2e-5, abs=1e-6)


def test_a_language_model_is_scored_by_its_tokens_however_they_are_padded():
    trainer, weights = language_model()
    chances = outputs_of(trainer, weights, TOKENS)[IS_TOKEN]
    loss = -np.log(chances[range(len(chances)), NEXT[IS_TOKEN]]).mean()
    accuracy = np.mean(chances.argmax(axis=1) == NEXT[IS_TOKEN])
    scores = pooled(trainer, weights, (TOKENS, NEXT), cuts=[9], batch_size=4)
    assert [scores[name] for name in ("loss", "perplexity", "accuracy")] == pytest.approx(
        [loss, np.exp(loss), accuracy], 1e-5
    )
    update = trainer.fit(weights, (TOKENS, NEXT), {"learning_rate": 0, "batch_size": 4})
    assert (update.metrics["loss"], update.denominators["loss"]) == pytest.approx(
        (loss, len(chances)), 1e-5
    )
    if keras.backend.backend() != "jax":  # There, Keras's train_step hands its metrics no mask.
        assert update.metrics["accuracy"] == pytest.approx(accuracy, 1e-5)


def test_a_table_with_an_embedded_category_has_no_perplexity():
    def model_fn():
        sex, labs = keras.Input((), dtype="int32"), keras.Input((FEATURES,))
        joined = layers.Concatenate()([layers.Embedding(2, 2)(sex), labs])
        model = keras.Model([sex, labs], layers.Dense(3, "softmax")(joined))
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    trainer = KerasTrainer(model_fn)
    scores = pooled(trainer, trainer.initial_weights(0), ((SORTED, X), SORTED))
    assert scores.keys() == {"loss", "accuracy", "precision", "recall", "f1"}


def test_targets_that_scaling_has_rounded_past_one_are_scored():
    trainer, weights = sequential(lambda: layers.Dense(2, "sigmoid"), loss="binary_crossentropy")
    y = np.linspace(-1e-8, 1 + 2e-7, 2 * ROWS, dtype=np.float32).reshape(-1, 2)
    out = outputs_of(trainer, weights, X)
    expected = -np.mean(y * np.log(out) + (1 - y) * np.log(1 - out))
    assert pooled(trainer, weights, (X, y))["loss"] == pytest.approx(expected, 1e-5)


def test_a_summed_loss_is_reported_for_a_row():
    loss = losses.MeanSquaredError(reduction="sum")
    trainer, weights = sequential(lambda: layers.Dense(1, kernel_regularizer="l2"), loss=loss)
    expected = np.mean((outputs_of(trainer, weights, X)[:, 0] - CLASS) ** 2)
    expected += 0.01 * np.sum(weights["0/dense/kernel"] ** 2)
    for deal in deals(ROWS, 2):
        assert pooled(trainer, weights, (X, CLASS), **deal)["loss"] == pytest.approx(expected, 1e-5)


def test_a_run_pools_a_compiled_auc_under_one_name(sites, one_worker):
    trainer, weights = sequential(
        lambda: layers.Dense(1, "sigmoid", kernel_initializer="ones"),
        shape=(1,),
        loss="binary_crossentropy",
        more=lambda: {"metrics": [metrics.AUC(), metrics.AUC(curve="PR")]},
    )
    x = np.linspace(-2, 2, 30)[:, None]
    data = {"negative": (x[:10], x[:10, 0] > 0), "both": (x[10:], x[10:, 0] > 0)}
    config = {"evaluate": True, "learning_rate": 0}
    run = sites(trainer, data, backend=one_worker, config=config).run(1, progress=False)
    (row,) = run.rounds
    aucs = {name: value for name, value in row.items() if "auc" in name}
    assert aucs == pytest.approx(
        dict.fromkeys(["train_auc", "train_auc_1", "eval_auc", "eval_auc_1"], 1)
    )
    assert [t["endpoint"] for t in run.tasks if t.get("eval_auc") is not None] == ["both"]

    # A controller that has never seen a row, and an endpoint that withholds its histogram.
    counts = trainer.evaluate(weights, data["both"], {}).counts
    assert summary_of(KerasTrainer(trainer.model_fn), counts)["auc"] == pytest.approx(1)
    withheld = {k: n * (1 if k.startswith(HISTOGRAM_PREFIX) else 2) for k, n in counts.items()}
    assert "auc" not in summary_of(trainer, withheld)


@pytest.mark.parametrize(
    ("width", "activation", "loss"),
    [
        (1, "sigmoid", "binary_crossentropy"),
        (2, "softmax", "sparse_categorical_crossentropy"),
        (1, None, lambda y, out: ops.softplus(out * (1 - 2 * ops.cast(y, "float32")))),
    ],
)
def test_auc_is_scikit_learns_when_the_outputs_saturate(width, activation, loss):
    trainer, weights = sequential(lambda: layers.Dense(width, activation), loss=loss)
    x = np.abs(X) * 1000
    weights["0/dense/kernel"][:] = np.linspace(0, 1, FEATURES * width).reshape(-1, width)
    logits = x @ weights["0/dense/kernel"] @ [-1, 1][-width:]
    scores = pooled(trainer, weights, (x, SORTED), cuts=[7], auc=True, batch_size=9)
    assert scores["auc"] == pytest.approx(roc_auc_score(SORTED, logits), abs=1e-6)
    assert abs(scores["auc"] - 0.5) > 0.01


def test_auc_needs_two_classes():
    weights = KerasTrainer(PLAIN.model_fn).initial_weights(0)
    for method in (PLAIN.check_data, PLAIN.evaluate):
        with pytest.raises(SettingsError, match="two classes"):
            method(weights, (X, CLASS), {"auc": True})


class WorstError(keras.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y, out, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(out - y))))

    def result(self):
        return self.worst.value


def rmse(y, out):
    return ops.sqrt(ops.mean((out - y) ** 2))


@pytest.mark.parametrize(
    ("make", "name", "exact"),
    [(WorstError, "worst", np.max), (lambda: rmse, "rmse", lambda e: np.sqrt(np.mean(e**2)))],
)
def test_a_metric_that_cannot_be_pooled_is_exact_or_refused(make, name, exact):
    trainer, weights = sequential(
        lambda: layers.Dense(1), loss="mse", more=lambda: {"metrics": [make()]}
    )
    data = X, CLASS * 1.0
    expected = exact(np.abs(outputs_of(trainer, weights, X)[:, 0] - CLASS))
    assert pooled(trainer, weights, data, batch_size=4)[name] == pytest.approx(expected, 1e-5)
    with pytest.raises(SettingsError, match=f"'{name}' is no mean over rows"):
        pooled(trainer, weights, data, cuts=[15])
    assert not trainer.fit(weights, data, {}).counts


def specificity(y, out):
    return ops.sum((1 - y) * ops.round(1 - out)) / (ops.sum(1 - y) + 1e-7)


def dice_score(y, out):
    return 2 * ops.sum(y * ops.round(out)) / (ops.sum(y + ops.round(out)) + 1e-7)


def test_a_ratio_is_found_out_even_on_rows_where_it_looks_like_a_mean():
    trainer, weights = sequential(
        lambda: layers.Dense(1, "sigmoid", kernel_initializer="ones"),
        shape=(1,),
        loss="binary_crossentropy",
        metrics=[specificity, dice_score, bias],
    )
    y = np.arange(40.0)[:, None] // 20
    x = 2 * y - 1
    x[3] = 1
    alone = pooled(trainer, weights, (x, y), batch_size=7)
    assert [alone["specificity"], alone["dice_score"]] == pytest.approx([19 / 20, 40 / 41])
    for rows in (slice(None), slice(20), slice(20, None), slice(1)):
        with pytest.raises(SettingsError, match="metric 'dice_score', 'specificity' is no mean"):
            trainer.evaluate(weights, (x[rows], y[rows]), {"endpoint": "a", "endpoint_count": 2})


class OwnTest(keras.Sequential):
    """It scales x itself, and logs its metrics under names of its own."""

    def __init__(self, *args):
        super().__init__(*args)
        self.total, self.root = metrics.Mean(name="total"), metrics.RootMeanSquaredError()

    def test_step(self, data):
        x, y = data
        out = self(x - 1)
        self.total.update_state(ops.mean(losses.binary_crossentropy(y, out)))
        self.root.update_state(y, out)
        return {"loss": self.total.result(), "rmse": self.root.result(), "mean": ops.mean(out)}


@on_tensorflow
def test_the_logs_of_an_own_test_step_are_pooled():
    def model_fn():
        model = OwnTest([keras.Input((FEATURES,)), layers.Dense(1, "sigmoid")])
        model.compile("sgd", "binary_crossentropy")
        return model

    trainer = KerasTrainer(model_fn)
    weights = trainer.initial_weights(0)
    out = outputs_of(trainer, weights, X - 1)[:, 0]
    expected = {
        "loss": -np.log(np.where(SORTED, out, 1 - out)).mean(),
        "rmse": np.sqrt(np.mean((out - SORTED) ** 2)),
        "mean": out.mean(),
        "accuracy": np.mean((out > 0.5) == SORTED),
    }
    for deal in deals(ROWS):
        scores = pooled(trainer, weights, (X, SORTED), **deal)
        assert {name: scores[name] for name in expected} == pytest.approx(expected, 1e-5)


def mean_over_tokens(values, y):
    kept = ops.cast(ops.not_equal(y, 0), "float32")
    return ops.sum(ops.cast(values, "float32") * kept) / ops.sum(kept)


def token_loss(y, out):
    return mean_over_tokens(losses.sparse_categorical_crossentropy(y, out), y)


def token_accuracy(y, out):
    return mean_over_tokens(ops.equal(ops.cast(ops.argmax(out, -1), y.dtype), y), y)


def test_own_code_that_skips_padding_is_pooled_by_its_tokens():
    trainer, weights = sequential(
        lambda: layers.Embedding(WORDS, WORDS, "identity"),
        layers.Softmax,
        shape=(50,),
        dtype="int32",
        loss=token_loss,
        metrics=[token_accuracy],
    )
    x = np.ones((8, 50), int)
    y = x.copy()
    y[:4] = [2] + [0] * 49
    right = np.log((np.e + WORDS - 1) / np.e)
    expected = {"token_accuracy": 200 / 204, "loss": right + 4 / 204}
    for deal in ({"batch_size": 3}, {"cuts": [4]}):
        assert pooled(trainer, weights, (x, y), **deal) == pytest.approx(expected, 1e-5)


@on_tensorflow
def test_an_own_loss_and_an_eager_auc_that_are_no_means_are_taken_on_all_rows():
    def dice(y, out):
        return 1 - 2 * ops.sum(y * out) / (ops.sum(y) + ops.sum(out))

    def roc(y, out):
        y, out = map(ops.convert_to_numpy, (y, out))
        return roc_auc_score(y, out) if y.min() < y.max() else 0.5

    trainer, weights = sequential(
        lambda: layers.Dense(1, "sigmoid"), loss=dice, metrics=[roc], run_eagerly=True
    )
    out = outputs_of(trainer, weights, X)[:, 0]
    expected = {
        "loss": 1 - 2 * (SORTED @ out) / (SORTED.sum() + out.sum()),
        "roc": roc_auc_score(SORTED, out),
    }
    assert pooled(trainer, weights, (X, SORTED), batch_size=8) == pytest.approx(expected, 1e-5)
