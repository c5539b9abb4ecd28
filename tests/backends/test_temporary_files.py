"""Shared memory and the temporary folder fill up or are cleared, and jobs are killed whole."""

import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import flox
from flox.core.encoding import encode
from flox.workers import scratch
from tests.backends.contract_trainers import Shift
from tests.rigs.processes import is_gone, wait_until, write_script
from tests.rigs.small_disks import with_small_disks

LARGE = 100_000

FILLING = """
    import contextlib, shutil, sys, flox

    FULL = sys.argv[1:]

    def fill():
        for folder in FULL:
            with contextlib.suppress(OSError), open(f"{folder}/filler", "ab", 0) as file:
                while True:
                    file.write(bytes(2**16))

    class Adding(flox.trainers.DeltaTrainer):
        def fit(self, weights, data, config):
            fill()
            assert shutil.disk_usage(FULL[0]).free == 0
            return [weights["values"] + config["round"]]

    backend = flox.LocalBackend(1)
    endpoints = [flox.Endpoint(name, backend=backend) for name in "ab"]
    schedule = flox.Synchronous(retries=0, min_endpoints=2)
    controller = flox.Controller(endpoints, Adding(size=5_000_000), schedule=schedule)
    try:
        run = controller.run(3, progress=False)
        print(run.weights["values"].min(), run.weights["values"].max())
    except flox.FloxError as error:
        print(error)
    """


def run_while_filling(tmp_path, *full):
    (temporary := tmp_path / "tmp").mkdir()
    command = [*write_script(tmp_path, FILLING), *full]
    command = with_small_disks(command, {"/dev/shm": 128, temporary: 128})
    environment = os.environ | {"TMPDIR": str(temporary)}
    return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


def test_a_run_goes_on_when_shared_memory_fills(tmp_path):
    assert run_while_filling(tmp_path, "/dev/shm") == "6.0 6.0\n"


def test_with_no_room_anywhere_the_run_stops_and_names_the_disk(tmp_path):
    said = run_while_filling(tmp_path, "/dev/shm", str(tmp_path / "tmp"))
    assert "a disk is full" in said and "/dev/shm" not in said
    assert f"in {tmp_path / 'tmp'}: No space left on device. TMPDIR chooses" in said


@pytest.fixture
def places(tmp_path, monkeypatch):
    """Folders of this test's own for shared memory and temporary files."""
    places = [tmp_path / "shm", tmp_path / "tmp"]
    for place in places:
        place.mkdir()
    monkeypatch.setattr(scratch, "SHARED_MEMORY", places[0])
    monkeypatch.setattr("tempfile.tempdir", str(places[1]))
    return places


def entries(places):
    return [entry for place in places for entry in place.iterdir()]


class Clearing(Shift):
    """Each task removes all in `places`: the model, its own file, and the updates that wait."""

    def __init__(self, places):
        super().__init__(LARGE)
        self.places = list(map(str, places))

    def nothing(self, weights):
        for entry in entries(map(Path, self.places)):
            shutil.rmtree(entry, ignore_errors=True)
            with suppress(OSError):
                entry.unlink()
        time.sleep(0.1)  # Long enough for the task to look at its abort flag.


@pytest.mark.filterwarnings("ignore:not all rounds saw the same data")
@pytest.mark.parametrize("has_shared_memory", [True, False])
def test_no_update_is_lost_when_the_folders_are_removed(federate, places, has_shared_memory):
    if not has_shared_memory:
        places.pop(0).rmdir()
    configs = {name: {"delta": n, "act_in": [1, 2]} for n, name in enumerate("abcde")}
    run = federate(Clearing(places), configs, backend=flox.LocalBackend(1)).run(3)
    assert [task["status"] for task in run.tasks] == ["ok"] * 15
    assert np.array_equal(run.weights["w"], Shift(LARGE).initial_weights(0)["w"] + 3 * 2)
    assert entries(places) == []


def test_an_update_that_waits_outlasts_its_folder(places):
    room = scratch.Scratch()
    _, encoded = room.write(encode({"w": np.arange(5)}))
    shutil.rmtree(encoded.content.parent)
    assert encoded.open()["w"].tolist() == [0, 1, 2, 3, 4]
    room.close()


@pytest.mark.filterwarnings("ignore:.*needed a retry")
def test_an_executors_task_runs_again_when_its_folder_is_removed(federate, places):
    class Once(Clearing):
        def nothing(self, weights):
            if not cleared:
                cleared.append(super().nothing(weights))

    cleared, schedule = [], flox.Synchronous(retries=0)
    with ThreadPoolExecutor(1) as thread:
        backend = flox.ExecutorBackend(thread)
        run = federate(Once(places), backend=backend, schedule=schedule).run(1)
    assert [task["status"] for task in run.tasks] == ["lost", "ok"]


WAITING = """
    import pathlib, time, flox
    from flox.workers import scratch

    class Waiting(flox.trainers.DeltaTrainer):
        def fit(self, weights, data, config):
            pathlib.Path("training").touch()
            time.sleep(600)

    scratch.SHARED_MEMORY = pathlib.Path("shm")
    flox.Controller([flox.Endpoint("a")], Waiting(size=100_000)).run(1)
    """


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_what_a_killed_job_leaves_is_removed_but_not_while_it_lives(tmp_path, places, number):
    command, environment = write_script(tmp_path, WAITING), os.environ | {"TMPDIR": str(places[1])}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
        try:
            wait_until((tmp_path / "training").exists)
            owned = entries(places)
            scratch.Scratch().close()
            assert entries(places) == owned and list(places[0].glob("flox-*/*"))
        finally:
            controller = psutil.Process(process.pid)
            family = [*controller.children(recursive=True), controller]
            for member in family:
                member.suspend()  # So that none hears of another's death first.
            for sent in (number, signal.SIGCONT):
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        member.send_signal(sent)
    wait_until(lambda: all(is_gone(member.pid) for member in family))
    if number == signal.SIGKILL:
        assert entries(places) == owned
        endpoint = flox.Endpoint("a", backend=flox.LocalBackend(1))
        flox.Controller([endpoint], Shift(), output_dir=tmp_path / "next").run(1)
    assert entries(places) == []


def test_only_folders_whose_owner_is_surely_dead_are_removed(places):
    def left(digit, owner, age=0):
        (folder := places[1] / f"flox-{digit * 12}").mkdir()
        if owner:
            (lock := places[1] / f".{folder.name}.lock").write_text(owner)
            os.utime(lock, (lock.stat().st_mtime - age,) * 2)
        return folder

    a_users_own, elsewhere = left("1", None), left("2", "another-node")
    silent = left("3", "another-node", age=3600)
    scratch.Scratch().close()
    assert (a_users_own.exists(), elsewhere.exists(), silent.exists()) == (True, True, False)
