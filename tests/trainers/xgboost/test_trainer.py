"""Trees against XGBoost itself: at one site, in a plain loop over several, and on pooled rows."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse, special
from sklearn import metrics
from statsmodels.datasets import randhie

import flox
from flox import strategies
from flox.analysis.limits import Limits
from flox.client.context import TaskContext, running
from flox.core.errors import SettingsError
from flox.trainers import XGBoostTrainer
from tests.rigs.processes import flox_command

BINARY = {"objective": "binary:logistic", "max_depth": 3, "nthread": 1}
MULTI = BINARY | {"objective": "multi:softprob", "num_class": 3}
REGRESSION = BINARY | {"objective": "reg:squarederror"}


def rows(params, count=300, seed=0):
    """A value's absence says as much of the target as the values do."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4)).astype(np.float32)
    x[rng.random(x.shape) < 0.2] = np.nan
    y = np.nan_to_num(x[:, 0] * x[:, 1]) + np.isnan(x[:, 2]) + rng.normal(0, 0.3, count)
    if params["objective"].startswith("reg"):
        return x, 1000 + y
    return x, np.digitize(y, [0, 0.6] if "num_class" in params else [0.2])


def margins(booster, x):
    return booster.predict(xgboost.DMatrix(x, nthread=1), output_margin=True)


@pytest.mark.parametrize(
    "params",
    [
        BINARY,
        MULTI,
        REGRESSION,
        MULTI | {"objective": "multi:softmax", "num_parallel_tree": 2},
        BINARY | {"tree_method": "exact", "gamma": 3, "max_depth": 6},  # It prunes nodes.
        BINARY | {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 12},
        REGRESSION | {"monotone_constraints": (0, 1), "interaction_constraints": "[[0, 1]]"},
        BINARY | {"learning_rate": 0.1, "base_score": 0.3, "eval_metric": ["auc", "error"]},
    ],
)
def test_one_site_grows_the_librarys_own_model(sites, thread, params):
    trainer, (x, y) = XGBoostTrainer(params), rows(params)
    run = sites(trainer, {"a": (x, y)}, backend=thread, config={"epochs": 2}).run(2, progress=False)
    start = {"base_score": y.mean() if y.dtype == float else 0.5}
    expected = xgboost.train(start | params, xgboost.DMatrix(x, y), 4)
    found, new = trainer.load_model(run), xgboost.DMatrix(rows(params, seed=1)[0])
    for kind in ({}, {"pred_contribs": True}):
        ours, theirs = found.predict(new, **kind), expected.predict(new, **kind)
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-4)
    gains = [booster.get_score(importance_type="gain") for booster in (found, expected)]
    assert gains[0] == pytest.approx(gains[1], rel=1e-3)


def plain_loop(params, data, start, rounds):
    """The margins after each round. XGBoost's own `refresh` sets leaves on the pooled rows."""
    x, y = map(np.concatenate, zip(*data, strict=True))
    parts = np.split(np.arange(len(y)), np.cumsum([len(y) for _, y in data])[:-1])
    at_site = {"min_child_weight": 1 / len(data), "lambda": 1 / len(data)} | params
    refresh = {"process_type": "update", "updater": "refresh", "min_child_weight": 0, "lambda": 1}
    refresh |= params
    settled = margin = np.full((len(y), params.get("num_class", 1)), start, np.float32)

    def step(trees):
        zero = xgboost.DMatrix(x, base_margin=0 * margin)
        return trees.predict(zero, output_margin=True).reshape(margin.shape)

    last = []
    for _ in range(rounds):
        new = [
            xgboost.train(at_site, xgboost.DMatrix(x[own], y[own], base_margin=margin[own]), 1)
            for own in parts
        ]
        pooled = xgboost.DMatrix(x, y, base_margin=settled)
        covers = [
            [json.loads(tree)["cover"] for tree in trees.get_dump("", True, "json")]
            for trees in last
        ]
        for trees, cover in zip(last, covers, strict=True):
            refreshed = xgboost.train(refresh, pooled, 1, xgb_model=trees)
            settled = settled + step(refreshed) * cover / np.sum(covers, axis=0)
        added = (step(trees) * len(own) / len(y) for trees, own in zip(new, parts, strict=True))
        margin, last = settled + sum(added), new
        yield margin.squeeze()


@pytest.mark.filterwarnings("ignore:(?s).*updater")
@pytest.mark.parametrize(
    ("params", "more"),
    [
        (BINARY, {}),
        (MULTI, {}),
        (REGRESSION, {"eta": 0.5}),
        (BINARY, {"scale_pos_weight": 3, "alpha": 0.5, "lambda": 4, "max_delta_step": 0.7}),
    ],
)
def test_unequal_sites_give_a_plain_loops_model_and_the_pooled_scores(
    sites, thread, monkeypatch, params, more
):
    monkeypatch.setattr("flox.trainers.xgboost.leaves._BATCH_PAIRS", 500)
    data = {"a": rows(params, 100, 1), "b": rows(params, 400, 2), "c": rows(params, 200, 3)}
    if params is not REGRESSION:  # The first site lacks a class.
        data["a"] = tuple(part[data["a"][1] != 1] for part in data["a"])
    trainer = XGBoostTrainer(params | more | {"subsample": 1})
    config = {"evaluate": True, "auc": params is BINARY}
    run = sites(trainer, data, backend=thread, config=config).run(3, progress=False)

    x, y = map(np.concatenate, zip(*data.values(), strict=True))
    start = data["a"][1].mean() if params is REGRESSION else 0.5 * (params is MULTI)
    for number, expected in enumerate(plain_loop(params | more, data.values(), start, 3), 1):
        booster = trainer.load_model(run.weights_at(number))
        np.testing.assert_allclose(margins(booster, x), expected, rtol=1e-6, atol=1e-4)

    predicted = booster.predict(xgboost.DMatrix(x)).astype(float)
    if params is REGRESSION:
        errors = predicted - y
        scores = {"loss": np.mean(errors**2), "mae": np.mean(abs(errors))}
    else:
        labels = predicted.argmax(1) if params is MULTI else predicted > 0.5
        scores = {
            "loss": metrics.log_loss(y, predicted.astype(np.float32)),
            "accuracy": metrics.accuracy_score(y, labels),
            "f1": metrics.f1_score(y, labels, average="macro" if params is MULTI else "binary"),
        }
        scores |= {"auc": metrics.roc_auc_score(y, predicted)} if params is BINARY else {}
    assert {name: run.rounds[-1][f"eval_{name}"] for name in scores} == pytest.approx(scores, 1e-3)


def test_five_sites_come_close_to_the_pooled_auc_on_real_rows(sites, thread):
    """Rows with equal features stay together, since the table has several years of each person."""
    table, params = randhie.load_pandas().data, BINARY | {"max_depth": 6}
    y, x = (table.pop("mdvis") > 0).to_numpy(int), table.to_numpy()
    people = np.unique(x, axis=0, return_inverse=True)[1].ravel()
    part = np.random.default_rng(0).permutation(people.max() + 1)[people] % 25
    data = {str(n): (x[rows], y[rows]) for n in range(5) for rows in [(part > 4) & (part % 5 == n)]}
    test, config = (x[part <= 4], y[part <= 4]), {"auc": True}
    controller = sites(XGBoostTrainer(params), data, backend=thread, config=config, test_data=test)
    found = controller.run(30, rounds_per_eval=30, progress=False).rounds[-1]["test_auc"]
    pooled = xgboost.train(params, xgboost.DMatrix(x[part > 4], y[part > 4]), 30)
    expected = metrics.roc_auc_score(test[1], margins(pooled, test[0]))
    assert expected > 0.65 and found > expected - 0.01


def test_a_monotone_constraint_holds_among_sites(sites, thread):
    params = REGRESSION | {"monotone_constraints": (1,)}
    x = np.linspace(0, 1, 50)[:, None]
    data = {"up": (x, x[:, 0]), "down": (x, -5 * x[:, 0])}
    run = sites(trainer := XGBoostTrainer(params), data, backend=thread).run(3, progress=False)
    assert np.diff(trainer.predict(run, x)[:, 0]).min() >= 0


def test_no_sums_leave_of_fewer_rows_than_min_child_weight(sites, thread):
    trainer = XGBoostTrainer(REGRESSION | {"min_child_weight": 10})
    data = {"a": rows(REGRESSION), "b": rows(REGRESSION, 40, seed=1)}
    model = sites(trainer, data, backend=thread).run(1, progress=False).weights
    gradients, counts = trainer.fit(model, data["b"], {"endpoint_count": 2}).extras["leaf_sums"]
    assert counts[counts > 0].min() >= 10 and not gradients[counts == 0].any()


@pytest.mark.parametrize("params", [REGRESSION, BINARY | {"scale_pos_weight": 3}, MULTI])
def test_no_leaf_and_no_sum_rests_on_fewer_rows_than_a_site_allows(params):
    trainer, config = XGBoostTrainer(params | {"max_depth": 6}), {"endpoint_count": 2}
    (task := TaskContext()).table_limits = Limits(min_cell_count=10)
    here, elsewhere = rows(params, 100), rows(params, 100, seed=1)
    empty = trainer.initial_weights_at_endpoint(here, config)
    theirs = trainer.fit(empty, elsewhere, config).weights
    with running(task):
        own = trainer.fit(empty, here, config).weights
        sums = trainer.fit(theirs, here, config).extras["leaf_sums"]

    def rows_in_leaves(trees):
        leaves = trainer.load_model(trees).predict(xgboost.DMatrix(here[0]), pred_leaf=True)
        return np.hstack([np.unique(t, return_counts=True)[1] for t in leaves.reshape(100, -1).T])

    assert rows_in_leaves(theirs).min() < 10 <= rows_in_leaves(own).min()
    assert sums.any(axis=0).sum() == (rows_in_leaves(theirs) >= 10).sum()


def test_a_resumed_run_has_the_same_bits_and_sites_send_only_new_trees(sites):
    trainer = XGBoostTrainer(MULTI | {"colsample_bytree": 0.5, "max_depth": 1})
    data = {"a": rows(MULTI), "b": rows(MULTI, seed=1)}
    whole = sites(trainer, data, folder="whole").run(6, progress=False)
    best = [flox.callbacks.KeepBest("train_loss")]
    sites(trainer, data).run(2, progress=False, callbacks=best)
    resumed = sites(trainer, data).run(6, progress=False, callbacks=best)
    assert trainer.load_model(resumed).save_raw() == trainer.load_model(whole).save_raw()
    assert trainer.load_model(resumed.weights_at(4)).num_boosted_rounds() == 4
    assert whole.rounds[-1]["bytes_received"] < 1.1 * whole.rounds[1]["bytes_received"]
    assert len(trainer.load_model(whole).get_score()) == 4  # Each task samples other columns.

    further = sites(trainer, data, folder="further", initial_weights=whole)
    assert further.check(progress=False).ok
    assert trainer.load_model(further.run(1, progress=False)).num_boosted_rounds() == 7
    with pytest.raises(SettingsError, match="softprob with 3 classes, but params asks for binary"):
        sites(XGBoostTrainer(BINARY), data).run(7, progress=False)


def test_sparse_rows_train_and_the_configs_rate_replaces_eta():
    x, y = rows(BINARY)
    x, trainer = sparse.csr_array(np.nan_to_num(x)), XGBoostTrainer(BINARY | {"eta": 0.9})
    model = trainer.initial_weights_at_endpoint((x, y), {})
    found = trainer.load_model(trainer.fit(model, (x, y), {"learning_rate": 0.1}).weights)
    expected = xgboost.train(BINARY | {"eta": 0.1, "base_score": 0.5}, xgboost.DMatrix(x, y), 1)
    np.testing.assert_array_equal(margins(found, x), margins(expected, x))


def test_a_federation_file_trains_on_tables_with_gaps(tmp_path):
    for seed, name in enumerate("ab"):
        x, y = rows(BINARY, 600, seed)
        (tmp_path / name).mkdir()
        table = pd.DataFrame(x, columns=list("pqrs")).assign(ill=np.where(y, "yes", "no"))
        table.to_csv(tmp_path / name / "t.csv", index=False)
    federation = {
        "rounds": 8,
        "trainer": {"type": "xgboost", "params": BINARY},
        "client": {"type": "table", "target": "ill"},
        "config": {"table": "t.csv", "evaluate": True, "auc": True},
        "endpoints": [{"name": name, "path_dir": name} for name in "ab"],
    }
    (tmp_path / "f.yaml").write_text(json.dumps(federation))
    done = flox_command("run", "f.yaml", "--output-dir", "run", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert flox.Run.open(tmp_path / "run").rounds[-1]["eval_auc"] > 0.8


@pytest.mark.parametrize("params", [BINARY, MULTI, REGRESSION])
def test_predict_gives_the_boosters_outputs_and_refuses_too_few_features(sites, thread, params):
    trainer, (x, y) = XGBoostTrainer(params), rows(params)
    run = sites(trainer, {"a": (x, y)}, backend=thread).run(1, progress=False)
    found, expected = trainer.predict(run, x), trainer.load_model(run).predict(xgboost.DMatrix(x))
    if params is BINARY:
        expected = np.stack([1 - expected, expected], axis=1)
    found = found if params is REGRESSION else special.softmax(found, axis=1)
    np.testing.assert_allclose(found, expected.reshape(len(x), -1), rtol=1e-5)
    with pytest.raises(flox.FloxError, match="3 features a row; the model has 4"):
        trainer.predict(run, x[:, :3])


def with_aggregator(aggregator):
    return {"strategy": strategies.FedAvg(aggregator=aggregator)}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (with_aggregator(strategies.PrivateMean(1, 1)), "PrivateMean, which adds noise"),
        (with_aggregator(strategies.SecureMean()), "SecureMean, which masks"),
        (with_aggregator(strategies.Median()), "Median"),
        ({"strategy": strategies.FedAdam()}, "FedAdam"),
        ({"strategy": strategies.FedNova()}, "FedNova"),
        ({"strategy": strategies.Scaffold()}, "Scaffold corrects"),
        ({"schedule": flox.Synchronous(balance=True)}, "balance"),
        ({"schedule": flox.Asynchronous(buffer_size=2)}, "Asynchronous"),
        ({"compression": flox.Quantization()}, "compression"),
        ({"group": "g"}, "a group"),
    ],
)
def test_what_calculates_with_updates_is_refused(options, named):
    options = dict(options)
    group = options.pop("group", None)
    with pytest.raises(SettingsError, match=named):
        endpoints = [flox.Endpoint(name, group=group) for name in "abc"]
        flox.Controller(endpoints, XGBoostTrainer(), **options)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"objective": "rank:ndcg"}, "objective must be one of"),
        ({"objective": "multi:softprob"}, "needs num_class"),
        ({"num_class": 3}, "needs objective multi"),
        ({"booster": "dart"}, "booster must be 'gbtree'"),
        ({"n_estimators": 50}, "the run's rounds set"),
        ({"max_deph": 3}, "no parameter 'max_deph'.*max_depth"),
        ({"subsample": 7}, "subsample"),
    ],
)
def test_bad_parameters_are_refused_at_once(params, message):
    with pytest.raises(SettingsError, match=message):
        XGBoostTrainer(params)


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda x, y: (x[:, :3], y), {}, "3 features a row; the model has 4"),
        (lambda x, y: (np.where(x > 2, np.inf, x), y), {}, "infinity"),
        (lambda x, y: (x.astype(str), y), {}, "real numbers"),
        (lambda x, y: (x, y + 1), {}, "a label is outside"),
        (lambda x, y: (x, y), {"auc": True}, "auc needs two classes"),
        (lambda x, y: (x, y), {"keep_local_model": True}, "only its new ones"),
        (lambda x, y: (x, y), {"lr": 0.5}, "flox's key is learning_rate"),
    ],
)
def test_bad_data_and_keys_are_named(change, config, message):
    trainer, data = XGBoostTrainer(MULTI), rows(MULTI)
    with pytest.raises(flox.FloxError, match=message):
        trainer.fit(trainer.initial_weights_at_endpoint(data, {}), change(*data), config)
