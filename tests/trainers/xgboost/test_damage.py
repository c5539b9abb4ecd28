"""Trees that a site has damaged, or made too large, never reach the model or the library."""

import itertools

import numpy as np
import pytest
import xgboost

import flox
from flox.core.errors import FloxWarning, WeightsError
from flox.core.weights import GROWING
from flox.trainers import XGBoostTrainer
from flox.trainers.xgboost.bagging import MAX_UPDATE_NODES
from flox.trainers.xgboost.forest import NODE_COLUMNS, Forest

PARAMS = {"max_depth": 2, "nthread": 1, "base_score": 0, "subsample": 1, "lambda": 1}
X = np.random.default_rng(0).normal(size=(50, 3))
MODEL = Forest("reg:squarederror", 1, 3, 0, {}).as_weights()


def trees(features=(0, -1, -1), count=1, **changes):
    """An update of `count` equal trees. Each node has a feature, or -1 if it is a leaf."""
    columns = {name: np.ones(len(features) * count) for name in NODE_COLUMNS}
    columns |= {"round_trees": [count], "tree_nodes": [len(features)] * count}
    columns |= {"tree_output": [0] * count, "feature": np.tile(features, count)}
    weights = Forest("reg:squarederror", 1, 3, 0, columns).as_weights()
    for name, value in changes.items():
        name = name if name in weights else GROWING + name
        weights[name] = np.array(value, weights[name].dtype)
    return weights


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (trees((3, -1, -1)), "a split's feature"),
        (trees((-2, -1, -1)), "a split's feature"),
        (trees((0, 0, -1)), "children are missing"),
        (trees((-1, 0, -1)), "no split leads to"),
        (trees((0, 0, -1, 0, -1, -1, -1)), "deeper than the limit of 2"),
        (trees(count=MAX_UPDATE_NODES // 3 + 1), "the limit is 524,288"),
        (trees(value=[np.nan, 1, 1]), "NaN"),
        (trees(value=[0, 3e38, 1]), "a leaf"),
        (trees(value=[0, 1]), "value has 2 entries, not 3"),
        (trees(value=[[0, 1, 1]]), "has shape"),
        (trees(cover=[1, -1, 1]), "cover"),
        (trees(missing_goes_left=[2, 0, 0]), "missing values"),
        (trees(tree_output=[1]), "a tree's class"),
        (trees(count=2, tree_nodes=[7, -1]), "number of nodes"),
        (trees(count=3, tree_nodes=[2**31 - 1, 2**31 - 1, 11]), "number of nodes"),
        (trees(count=2, round_trees=[1, 1]), "one round"),
        (trees(round_trees=[2]), "tree_nodes has 1 entries"),
        (trees((7, -1, -1)) | {"features": np.array(9)}, "differ in their features"),
        (trees(base_score=5), "differ in their base_score"),
        (trees(objective=9), "the objective"),
        (trees(format_version=2), "format 2"),
        (trees() | {GROWING + "feature": np.array([0.5, -1, -1])}, "has dtype"),
    ],
)
def test_an_unsound_update_is_rejected_and_changes_nothing(update, message):
    fold = XGBoostTrainer(PARAMS).required_aggregator.begin(MODEL)
    with pytest.raises(WeightsError, match=message):
        fold.add(flox.Update(update, 10))
    fold.add(flox.Update(trees(), 1))
    np.testing.assert_equal(fold.result(), trees())


@pytest.mark.parametrize(
    ("sums", "rate", "message"),
    [
        ([[0, 1], [0, 1]], 0.5, "has shape"),
        ([[0, 1, np.inf], [0, 1, 1]], 0.5, "leaf_sums"),
        ([[0, 1, 1], [0, 1, -1]], 0.5, "hessian is negative"),
        ([[0, 1, 1], [0, 1, 1]], 7, "the rate"),
    ],
)
def test_unsound_leaf_sums_are_rejected_and_change_nothing(sums, rate, message):
    def update(sums, rate):
        extras = {"leaf_sums": np.float32(sums), "rate": np.array(rate, np.float32)}
        return flox.Update(trees(), 1, extras=extras)

    fold = XGBoostTrainer(PARAMS).required_aggregator.begin(trees())
    with pytest.raises(WeightsError, match=message):
        fold.add(update(sums, rate))
    fold.add(update([[0, -8, 3e38], [0, 1, 0]], 0.5))  # The largest sum still gives a sound model.
    values = Forest.from_weights(fold.result()).columns["value"]
    np.testing.assert_array_equal(values, np.float32([1, 2, -1e30, 1, 1, 1]))


def is_a_tree(features):
    waiting = 1
    for feature in features:
        if not waiting:
            return False
        waiting += 1 if feature >= 0 else -1
    return not waiting


def test_of_all_short_lists_of_nodes_just_the_trees_load():
    trainer, loaded = XGBoostTrainer(PARAMS), 0
    for features in (f for n in range(1, 8) for f in itertools.product((-1, 2), repeat=n)):
        if is_a_tree(features):
            assert (trainer.load_model(trees(features, 2)).predict(xgboost.DMatrix(X)) == 2).all()
            loaded += 1
        else:
            with pytest.raises(WeightsError, match="a tree has"):
                trainer.load_model(trees(features, 2))
    assert loaded == 1 + 1 + 2 + 5  # The Catalan numbers.


class Damaging(XGBoostTrainer):
    def fit(self, weights, data, config):
        if changes := config.get("trees"):
            return flox.Update(trees(**changes), 1000)
        return super().fit(weights, data, config)


def test_a_run_goes_on_without_the_sites_whose_trees_are_bad(sites, thread):
    honest = {"honest": (X, X[:, 0])}
    bad = {"damaged": {"features": [99, -1, -1]}, "huge": {"count": 400_000}}
    data = honest | {name: (X, X[:, 0], {"trees": changes}) for name, changes in bad.items()}
    with pytest.warns(FloxWarning):
        run = sites(Damaging(PARAMS), data, backend=thread).run(1, progress=False)
    errors = {task["endpoint"]: task["error"] for task in run.tasks if task["status"] == "rejected"}
    assert errors.keys() == bad.keys() and "a split's feature" in errors["damaged"]
    alone = sites(Damaging(PARAMS), honest, backend=thread, folder="alone").run(1, progress=False)
    np.testing.assert_equal(run.weights, alone.weights)
