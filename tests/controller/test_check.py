import importlib.util
import os
import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flox
from flox.backends.base import Route
from flox.trainers import DeltaTrainer, MLPTrainer


def site(folder, labels):
    folder.mkdir()
    np.save(folder / "x_train.npy", np.full((len(labels), 4), 0.123456, np.float32))
    np.save(folder / "y_train.npy", np.array(labels))
    return {"path_dir": folder}


def test_each_endpoint_is_described_and_no_value_is_shown(federate, tmp_path):
    configs = {
        "[good]": site(tmp_path / "good", [0, 1, 2]),
        "wrong": site(tmp_path / "wrong", [0, 86753]),
        "empty": {"path_dir": tmp_path / "nowhere"},
    }
    report = federate(MLPTrainer([4, 3]), configs).check()
    good, wrong, empty = report.rows
    assert not report.ok
    assert (good["ok"], good["samples_count"], good["data"]) == (True, 3, "float32[3, 4], int64[3]")
    assert (good["python"], good["state_shared"]) == (platform.python_version(), True)
    assert wrong["reachable"] and "wrong/y_train.npy" in wrong["problem"]
    assert "nowhere/x_train.npy does not exist" in empty["problem"]
    assert "[good]" in str(report) and "2 of 3 endpoints not ready." in str(report)
    assert "86753" not in repr(report.rows) and "123456" not in repr(report.rows)
    assert not (tmp_path / "run").exists()


def test_a_problem_that_endpoints_share_is_told_once(federate, tmp_path):
    configs = {name: {"path_dir": tmp_path / "nowhere"} for name in "ab"}
    said = str(federate(MLPTrainer([4, 3]), configs).check())
    assert "each of the endpoints 'a', 'b':" in said
    assert " ".join(said.split()).count("does not exist") == 1
    assert "2 of 2 endpoints not ready." in said


def test_a_check_does_not_train(federate):
    class Untouchable(DeltaTrainer):
        def fit(self, weights, data, config):
            raise AssertionError

    assert federate(Untouchable()).check().ok


def test_code_that_cannot_travel_is_named(federate):
    trainer = DeltaTrainer()
    trainer.guard = threading.Lock()
    (row,) = federate(trainer).check().rows
    assert "trainer.guard cannot be sent" in row["problem"]


def test_an_endpoint_that_does_not_answer_is_unreachable(federate):
    release = threading.Event()
    with ThreadPoolExecutor(1) as busy:
        busy.submit(release.wait, 60)
        report = federate(DeltaTrainer(), backend=flox.ExecutorBackend(busy)).check(timeout=0.1)
        release.set()
    assert not report.rows[0]["reachable"]
    assert "UNREACHABLE" in str(report)


def test_old_markers_are_looked_for_after_a_pause_and_not_by_each_endpoint(
    shared_workers, tmp_path
):
    endpoints = [flox.Endpoint(n, backend=shared_workers, state_dir=tmp_path) for n in "ab"]
    controller, old = flox.Controller(endpoints, DeltaTrainer()), tmp_path / "cache/markers/old"
    old.parent.mkdir(parents=True)
    old.touch()
    os.utime(old, (0, 0))
    assert controller.check().ok and old.exists()
    os.utime(old.parent, (0, 0))
    assert [row["state_shared"] for row in controller.check().rows] == [True, True]
    assert not old.exists()


def test_a_state_folder_that_cannot_be_written_is_not_shared(shared_workers, tmp_path):
    (tmp_path / "file").touch()
    endpoint = flox.Endpoint("a", backend=shared_workers, state_dir=tmp_path / "file")
    assert flox.Controller([endpoint], DeltaTrainer()).check().rows[0]["state_shared"] is False


@pytest.mark.skipif(bool(importlib.util.find_spec("xarray")), reason="xarray is really installed")
def test_xarray_gets_a_warning(federate, tmp_path, monkeypatch):
    assert federate(DeltaTrainer()).check().warnings == []
    (tmp_path / "xarray.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    report = federate(DeltaTrainer()).check()
    assert report.ok and "use_flox=False" in str(report)


def test_the_route_is_planned_for_the_strategys_extras_too(federate, monkeypatch):
    class Correcting(flox.trainers.DeltaTrainer):
        corrects_gradients = True

    monkeypatch.setattr(
        flox.LocalBackend, "route", lambda _, size, __: Route(f"{size / 1e6:.0f} MB")
    )
    controller = federate(Correcting(size=250_000), strategy=flox.strategies.Scaffold())
    assert controller.check().rows[0]["transfer"] == "2 MB"
