"""What one task changes in its process does not reach the next, nor its own files."""

import os
import sys
import threading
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


@pytest.fixture
def relative_sites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flox.datasets.split(np.eye(8, 2), np.arange(8) % 2, "data", endpoints=2)

    def controller(backend, **options):
        endpoints = [
            flox.Endpoint(f"{n}", backend=backend, path_dir=f"data/site-{n}", state_dir="kept")
            for n in range(2)
        ]
        return flox.Controller(endpoints, MLPTrainer([2, 2]), output_dir="run", **options)

    return controller


@pytest.mark.filterwarnings("error::flox.FloxWarning")
@pytest.mark.parametrize("kind", ["isolated", "threads"])
def test_relative_folders_hold_although_the_controller_changes_the_directory(kind, relative_sites):
    backend = flox.LocalBackend(1, isolate=True) if kind == "isolated" else BACKENDS[kind]()
    run = relative_sites(backend).run(2, callbacks=[lambda event: os.chdir(os.sep)])
    assert [task["status"] for task in run.tasks] == ["ok"] * 4
    assert run.record["changes"] == []


@pytest.mark.filterwarnings("error::flox.FloxWarning")
def test_a_thread_that_changes_the_directory_does_not_change_the_data(relative_sites):
    both = threading.Barrier(2, timeout=60)

    class Leaving(flox.Client):
        def on_model_fit(self, model_trainer, config, training_data):
            if config["round"] == 2:
                os.chdir(os.sep)
                both.wait()
            return super().on_model_fit(model_trainer, config, training_data)

    run = relative_sites(BACKENDS["threads"](), client=Leaving()).run(2)
    assert len({task["data_fingerprint"] for task in run.tasks}) == 2


@pytest.mark.filterwarnings("error::flox.FloxWarning")
def test_data_that_a_hook_reads_from_inside_its_folder_is_compared(relative_sites):
    class Entering(flox.Client):
        def retrieve_local_data(self, config):
            os.chdir(config["path_dir"])
            return np.load("x_train.npy"), np.load("y_train.npy")

    controller = relative_sites(flox.LocalBackend(1), client=Entering())
    assert controller.run(1).tasks == controller.run(1).tasks
    np.save("data/site-1/y_train.npy", 1 - np.load("data/site-1/y_train.npy"))
    with pytest.raises(flox.FloxError, match=r"has changed: data/site-1/y_train\.npy"):
        controller.run(1)
