"""Federated trees against XGBoost on the pooled rows, on two of statsmodels' tables.

python benchmarks/trees.py [--seeds 3] [--rounds 30] [--subsample 0.8]

The tasks are to tell whether a person saw a doctor in a year, and whether one had an affair. A
fifth is held out, and the rest is split over five sites. Every figure is the AUC on that fifth.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xgboost
from sklearn.metrics import roc_auc_score
from statsmodels.datasets import fair, randhie

import flox

SITES = 5
PARAMS = {"objective": "binary:logistic", "nthread": 1}


def doctor():
    """The RAND Health Insurance Experiment."""
    table = randhie.load_pandas().data
    return table.drop(columns="mdvis"), table["mdvis"] > 0, "disea"


def faithful():
    """Fair's survey of marriages."""
    table = fair.load_pandas().data
    return table.drop(columns="affairs"), table["affairs"] == 0, "yrs_married"


def load(task, seed, *, new_people):
    """The training rows and the test rows, each as (x, y), and the column to skew sites by.

    RAND has up to five years of each person, with the same features and no identifier. With
    `new_people`, rows with equal features stay together, so that nobody is both learned and tested.
    """
    (table, target, skewed), rng = task(), np.random.default_rng(seed)
    x, y = table.to_numpy(np.float32), target.to_numpy(int)
    units = np.unique(x, axis=0, return_inverse=True)[1] if new_people else np.arange(len(y))
    places = rng.permutation(units.max() + 1)[units.ravel()]
    order = np.argsort(places, kind="stable")
    test, train = np.split(order, [np.sum(places <= places[order[len(y) // 5]])])
    return (x[train], y[train]), (x[test], y[test]), x[train, table.columns.get_loc(skewed)]


def even(y, column):
    return np.array_split(np.arange(len(y)), SITES)


def by_label(y, column):
    """Sites of equal size. Each has its own share of the rows of class 0, and one has none."""
    shares = np.cumsum([0.5, 0.3, 0.15, 0.05])
    zeros = np.split(np.flatnonzero(y == 0), np.round(shares * (y == 0).sum()).astype(int))
    rest = np.cumsum([len(y) // SITES - len(rows) for rows in zeros[:-1]])
    ones = np.split(np.flatnonzero(y == 1), rest)
    return [np.concatenate(pair) for pair in zip(zeros, ones, strict=True)]


def by_feature(y, column):
    """Each site has a fifth of the rows, in the order of one column."""
    return np.array_split(np.argsort(column, kind="stable"), SITES)


CASES = [
    *((doctor, True, split) for split in (even, by_label, by_feature)),
    (doctor, False, even),
    *((faithful, False, split) for split in (even, by_label, by_feature)),
]


def auc(booster, test):
    return roc_auc_score(test[1], booster.predict(xgboost.DMatrix(test[0])))


def alone(x, y, rounds):
    return xgboost.train(PARAMS | {"base_score": 0.5}, xgboost.DMatrix(x, y), rounds)


def federated(x, y, parts, rounds, folder, subsample, backend):
    endpoints = []
    for number, rows in enumerate(parts):
        (site := Path(folder, f"site-{number}")).mkdir()
        np.save(site / "x_train.npy", x[rows])
        np.save(site / "y_train.npy", y[rows])
        endpoints.append(flox.Endpoint(site.name, path_dir=site, backend=backend))
    trainer = flox.trainers.XGBoostTrainer(PARAMS | {"subsample": subsample})
    controller = flox.Controller(endpoints, trainer, output_dir=Path(folder, "run"))
    return trainer.load_model(controller.run(rounds, progress=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--subsample", type=float)
    options = parser.parse_args()
    print("| Task | Held out | Split | Pooled | Federated | Largest gap in a seed | A site alone |")
    for task, new_people, split in CASES:
        figures = []
        for seed in range(options.seeds):
            (x, y), test, column = load(task, seed, new_people=new_people)
            parts = split(y, column)
            with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
                backend = flox.ExecutorBackend(thread)
                together = federated(
                    x, y, parts, options.rounds, folder, options.subsample, backend
                )
            own = np.mean([auc(alone(x[rows], y[rows], options.rounds), test) for rows in parts])
            figures.append([auc(alone(x, y, options.rounds), test), auc(together, test), own])
        pooled, ours, own = np.transpose(figures)
        cells = pooled.mean(), ours.mean(), (pooled - ours).max(), own.mean()
        names = f"| {task.__name__} | {'people' if new_people else 'rows'} | {split.__name__} |"
        print(names, *(f"{cell:.3f} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
