"""What one task changes in its process does not reach the next, nor its own files."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import flox
from flox.trainers import DeltaTrainer, MLPTrainer

BACKENDS = {
    "local": lambda: flox.LocalBackend(1),
    "threads": lambda: flox.ExecutorBackend(ThreadPoolExecutor(2)),
    "processes": lambda: flox.ExecutorBackend(ProcessPoolExecutor(1, get_context("spawn"))),
}


class Wandering(flox.Client):
    def on_model_receive(self):
        os.chdir(os.sep)
        os.umask(0o777)
        state = flox.current_task().state
        state["visits"] = state.get("visits", np.zeros(1)) + 1

    def on_model_send(self, fit_results, **more):
        os.umask(0o077)
        visits = flox.current_task().state["visits"].item()
        return {"model_weights": fit_results, "metrics": {"visits": visits}}


@pytest.mark.parametrize("kind", BACKENDS)
def test_relative_folders_hold_although_a_task_changes_the_directory(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flox.datasets.split(np.eye(8, 2), np.arange(8) % 2, "data", endpoints=2)
    umask = os.umask(0o022)
    with BACKENDS[kind]() as backend:
        endpoints = [
            flox.Endpoint(f"{n}", backend=backend, path_dir=f"data/site-{n}", state_dir="kept")
            for n in range(2)
        ]
        controller = flox.Controller(
            endpoints, MLPTrainer([2, 2]), client=Wandering(), output_dir=tmp_path / "run"
        )
        run = controller.run(3)
    assert [row["train_visits"] for row in run.rounds] == [1, 2, 3]
    assert [task["status"] for task in run.tasks] == ["ok"] * 6
    assert list(tmp_path.glob("kept/state/**/*.safetensors"))
    assert (tmp_path.samefile("."), os.umask(umask)) == (True, 0o022)


def test_each_task_finds_the_worker_as_the_first_did(tmp_path):
    class Untidy(DeltaTrainer):
        def fit(self, weights, data, config):
            variables = [os.environ.get(name) for name in ("PATH", "HOME", "FLOX_STATE_DIR", "NEW")]
            found = [os.umask(0), variables, sys.path, sys.stdout.closed, np.geterr()]
            result = super().fit(weights, data, config)
            (tmp_path / f"found-{config['round']}").write_text(repr(found))
            del os.environ["PATH"]
            os.environ.update(HOME="/none", FLOX_STATE_DIR="/none", NEW="1")
            sys.path[:] = ["/none", *reversed(sys.path)]
            with (tmp_path / "log").open("w") as sys.stdout:
                np.seterr(all="raise")
            return result

    with flox.LocalBackend(1) as backend:
        endpoints = [flox.Endpoint("a", backend=backend)]
        flox.Controller(endpoints, Untidy(), output_dir=tmp_path / "run").run(2)
    assert (tmp_path / "found-2").read_text() == (tmp_path / "found-1").read_text()


def test_what_a_module_sets_up_as_it_is_imported_lasts(tmp_path):
    (tmp_path / "settings_of_the_lab.py").write_text("import os\nos.environ['LAB_STEP'] = '3'")

    class Lazy(DeltaTrainer):
        def fit(self, weights, data, config):
            sys.path.append(str(tmp_path))
            __import__("settings_of_the_lab")
            return super().fit(weights, data, {"delta": float(os.environ["LAB_STEP"])})

    with flox.LocalBackend(1) as backend:
        endpoints = [flox.Endpoint("a", backend=backend)]
        run = flox.Controller(endpoints, Lazy(size=1), output_dir=tmp_path / "run").run(2)
    assert run.weights["values"] == 6
