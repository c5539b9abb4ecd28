"""Masked training and a masked study, which any backend must be able to carry."""

import numpy as np
import pandas as pd
import pytest

import flox
from flox.strategies import FedAvg, SecureMean

ROWS = {"a": 100, "b": 250, "c": 650}


class Scaling(flox.Trainer):
    """Adds a ramp that grows with the site's rows, and scores a model by its last value."""

    needs_data = False

    def __init__(self, size):
        self.size = size

    def initial_weights(self, seed):
        return {"w": np.zeros(self.size, np.float32)}

    def fit(self, weights, data, config):
        noise = np.random.default_rng().normal(0, config["noise"])  # Unseeded, as a site's is.
        weights["w"] += np.linspace(-1, 1, self.size) * config["rows"] / 1000 + noise
        return flox.Update(weights, config["rows"], {"loss": config["rows"]})

    def evaluate(self, weights, data, config):
        return flox.Evaluation(config["rows"], {"loss": float(weights["w"][-1]) * config["rows"]})


def check_masked_training(backend, folder, *, size=10, noise=0):
    """Two rounds at three sites give FedAvg's model and scores, and no site's own figures."""
    endpoints = [
        flox.Endpoint(name, backend=backend, config={"rows": rows}, state_dir=folder / name)
        for name, rows in ROWS.items()
    ]
    strategy, config = FedAvg(aggregator=SecureMean()), {"evaluate": True, "noise": noise}
    options = {"strategy": strategy, "config": config, "output_dir": folder / "run"}
    run = flox.Controller(endpoints, Scaling(size), **options).run(2, rounds_per_eval=2)

    rows = np.average(list(ROWS.values()), weights=list(ROWS.values()))
    expected = 2 * np.linspace(-1, 1, size) * rows / 1000
    np.testing.assert_allclose(run.weights["w"], expected, rtol=0, atol=1e-6)
    assert [row["train_loss"] for row in run.rounds] == pytest.approx([rows, rows])
    assert run.rounds[-1]["eval_loss"] == pytest.approx(run.weights["w"][-1] * rows)
    assert {task["status"] for task in run.tasks} == {"ok"}
    assert not any(task.get("samples_count") for task in run.tasks)


def check_a_masked_study(backend, folder):
    """Three sites in `folder` give the pooled counts."""
    rng = np.random.default_rng(0)
    tables = [pd.DataFrame({"sex": rng.choice(["f", "m"], rows)}) for rows in ROWS.values()]
    for name, table in zip(ROWS, tables, strict=True):
        (folder / name).mkdir(parents=True)
        table.to_csv(folder / name / "table.csv", index=False)
    endpoints = [
        flox.Endpoint(name, backend=backend, path_dir=folder / name, state_dir=folder / "state")
        for name in ROWS
    ]
    with flox.Study(endpoints, config={"table": "table.csv"}, secure=True) as study:
        counts = study.value_counts("sex")

    assert counts.to_dict() == pd.concat(tables).sex.value_counts().to_dict()
    assert counts.attrs["rows"] == 1000 and counts.attrs["rows_by_site"] is None
