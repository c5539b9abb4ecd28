"""Stopped workers, a shared folder that is removed, and a Parsl that differs."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from parsl.executors import HighThroughputExecutor
from parsl.providers import LocalProvider

import flox
from flox.workers.scratch import Scratch
from tests.backends.contract_trainers import Shift
from tests.rigs.processes import is_gone, wait_until, write_script

pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")


def one_worker(**options):
    return flox.ParslBackend(LocalProvider(), max_workers_per_node=1, **options)


def test_neither_a_stopped_child_nor_a_stopped_parsl_worker_hangs_the_run(federate):
    stopped = []

    def stop_one(event):
        if event.row["round"] < 3:
            tasks = [task for task in flox.Run.open(event.path).tasks if task["status"] == "ok"]
            child = psutil.Process(tasks[-1]["train_pid"])
            stopped.append(child.pid if event.row["round"] == 1 else child.ppid())
            os.kill(stopped[-1], signal.SIGSTOP)

    backend = one_worker(heartbeat_period=1, heartbeat_threshold=8)
    options = {"config": {"notes": "x" * 100_000}, "schedule": flox.Synchronous(timeout=3)}
    run = federate(Shift(), "ab", backend=backend, **options).run(3, callbacks=[stop_one])
    statuses = [sorted(t["status"] for t in run.tasks if t["round"] == n) for n in (2, 3)]
    assert statuses == [["ok", "timeout"], ["lost", "ok", "ok"]]
    assert run.weights["w"].tolist() == [3, 4, 5, 6]
    wait_until(lambda: all(map(is_gone, stopped)))


class Clearing(Shift):
    def fit(self, weights, data, config):
        if config["round"] == 1:
            for folder in Path(config["shared"]).iterdir():
                shutil.rmtree(folder, ignore_errors=True)
            time.sleep(0.3)  # Long enough for the worker to look for an abort.
        return super().fit(weights, data, config)


def test_a_run_goes_on_when_its_shared_folder_is_removed(federate, tmp_path):
    shared, trainer = tmp_path / "shared", Clearing(100_000)
    backend = one_worker(shared_dir=shared)
    run = federate(trainer, "ab", backend=backend, config={"shared": str(shared)}).run(2)
    assert [task["status"] for task in run.tasks] == ["ok"] * 4
    assert np.array_equal(run.weights["w"], trainer.initial_weights(0)["w"] + 2)
    assert list(shared.iterdir()) == []


WAITING = """
    import pathlib, time, flox
    from parsl.providers import LocalProvider

    class Waiting(flox.trainers.DeltaTrainer):
        def fit(self, weights, data, config):
            pathlib.Path("training").touch()
            time.sleep(600)

    backend = flox.ParslBackend(LocalProvider(), shared_dir="shared", max_workers_per_node=1)
    flox.Controller([flox.Endpoint("a", backend=backend)], Waiting(size=100_000)).run(1)
    """


def test_the_next_run_removes_what_a_job_left_that_was_killed_whole(
    tmp_path, tmp_path_factory, monkeypatch
):
    temporary, shared = tmp_path_factory.mktemp("t"), tmp_path / "shared"
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(write_script(tmp_path, WAITING), env=environment):
        try:
            wait_until((tmp_path / "training").exists, seconds=120)
        finally:  # A local job is no child of the controller, but has its variables.
            processes = psutil.process_iter(["environ"], ad_value={})
            job = [
                process
                for process in processes
                if f"{(process.info['environ'] or {}).get('TMPDIR')}/".startswith(f"{temporary}/")
            ]
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in job:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
    wait_until(lambda: all(is_gone(process.pid) for process in job))
    (pools_folder,) = temporary.glob("flox-*")
    semaphores = list(Path("/dev/shm").glob(f"sem.{pools_folder.name}-*"))
    assert semaphores and list(shared.glob("flox-*"))

    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    Scratch(shared).close()
    assert [*temporary.iterdir(), *shared.iterdir(), *filter(Path.exists, semaphores)] == []


def test_a_parsl_that_lacks_a_private_part_is_named(federate, monkeypatch):
    monkeypatch.delattr(HighThroughputExecutor, "_hold_manager")
    with pytest.raises(flox.FloxError, match=r"cannot work with Parsl .*no _hold_manager.*parsl=="):
        federate(Shift(), backend=one_worker()).run(1)
