"""Retrieval gives the same rows in every task of an endpoint. Processing draws anew."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flox
from flox.client.generators import repeatable

ROWS = 40


def torch_order(config):
    import torch

    return torch.utils.data.random_split(range(ROWS), [ROWS, 0])[0].indices


def sklearn_order(config):
    from sklearn.model_selection import train_test_split

    return np.concatenate(train_test_split(np.arange(ROWS)))


ORDERS = {
    "torch": torch_order,
    "sklearn": sklearn_order,
    "random": lambda config: random.sample(range(ROWS), ROWS),
    "numpy": lambda config: np.random.permutation(ROWS),
    "default_rng": lambda config: np.random.default_rng().permutation(ROWS),
    "config": lambda config: np.random.default_rng(config["seed"]).permutation(ROWS),
}


class Splitting(flox.Client):
    def retrieve_local_data(self, config):
        orders = {name: list(map(int, order(config))) for name, order in ORDERS.items()}
        part = slice(30, None) if config["split"] == "test" else slice(30)
        return {name: order[part] for name, order in orders.items()}

    def on_data_process(self, data, config):
        return {**data, "drawn": [np.random.random()], "seed": [config["seed"]]}


class Telling(flox.trainers.DeltaTrainer):
    needs_data = True

    def fit(self, weights, data, config):
        return flox.Update(weights, 1, {name: json.dumps(rows) for name, rows in data.items()})

    def evaluate(self, weights, data, config):
        return flox.Evaluation(1, self.fit(weights, data, config).metrics)


def seen(run, column, endpoint):
    return [task[column] for task in run.tasks if task["endpoint"] == endpoint and task.get(column)]


@pytest.mark.parametrize("where", ["processes", "threads"])
def test_a_random_split_keeps_test_rows_out_of_training(where, federate):
    with ThreadPoolExecutor(2) as threads:
        backend = flox.LocalBackend(2) if where == "processes" else flox.ExecutorBackend(threads)
        options = {"client": Splitting(), "config": {"evaluate": True}, "backend": backend}
        with backend:
            run, again = (
                federate(Telling(), "ab", folder=folder, **options).run(3, progress=False)
                for folder in ("run", "again")
            )
    for name in ORDERS:
        (train,), (test,) = (set(seen(run, f"{kind}_{name}", "a")) for kind in ("train", "eval"))
        assert sorted(json.loads(train) + json.loads(test)) == list(range(ROWS))
        assert train not in seen(run, f"train_{name}", "b")
    for column in ("train_drawn", "train_seed"):
        assert len(set(seen(run, column, "a"))) == 3
        assert seen(run, column, "a") == seen(again, column, "a")


def test_generators_are_unpredictable_again_afterwards_and_in_other_threads():
    def fresh():
        return np.random.default_rng().random()

    def draw_here_and_elsewhere():
        with ThreadPoolExecutor(1) as thread:
            return fresh(), thread.submit(fresh).result()

    before = random.getstate(), repr(np.random.get_state())
    first, second = ((*repeatable(draw_here_and_elsewhere, 1), fresh()) for _ in range(2))
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False]
    assert (random.getstate(), repr(np.random.get_state())) == before


@pytest.mark.parametrize(
    "make",
    [np.random.default_rng, np.random.RandomState, lambda: np.random.Generator(np.random.Philox())],
)
def test_a_generator_that_is_kept_does_not_repeat_itself_afterwards(make):
    def load():
        kept = make()
        return kept.random(), kept, np.random.default_rng(7)

    (split, kept, own), (same, other, _) = (repeatable(load, 1) for _ in range(2))
    assert split == same
    assert kept.random() != other.random()
    assert own.random() == np.random.default_rng(7).random()


def test_a_framework_that_the_hook_itself_imports_is_seeded():
    program = """
from flox.client.generators import repeatable

def draw():
    import torch
    return torch.rand(1).item()

print(repeatable(draw, 1) == repeatable(draw, 1) != repeatable(draw, 2))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"
