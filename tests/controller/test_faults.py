"""Endpoints that fail, hang or die, on real worker processes."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import flox
from flox.backends.base import STARTING
from tests.backends.contract_trainers import Shift
from tests.rigs.processes import is_gone, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")


class Faulty(Shift):
    def fit(self, weights, data, config):
        self.config = config
        return super().fit(weights, data, config)

    def killed(self, weights):
        os.kill(os.getpid(), signal.SIGKILL)

    def segfault(self, weights):
        os.kill(os.getpid(), signal.SIGSEGV)

    def sys_exit(self, weights):
        raise SystemExit(3)

    def out_of_memory(self, weights):
        bytearray(2**60)

    def die_leaving_a_fork(self, weights):
        if os.fork() == 0:
            time.sleep(600)
        os._exit(1)

    def missing_package(self, weights):
        __import__("no_such_package")

    def fail_once(self, weights):
        marker = Path(self.config["marker"])
        if not marker.exists():
            marker.touch()
            raise OSError("a passing fault")

    def hang_with_a_child(self, weights):
        child = subprocess.Popen(["sleep", "600"])
        Path(self.config["marker"]).write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)

    def note_abort(self, weights):
        marker = Path(self.config["marker"])
        marker.write_text("started")
        self.wait_for_abort(weights)
        marker.write_text(f"aborted {flox.current_task().aborted}")

    def nap(self, weights):
        time.sleep(0.3)


def statuses(run, endpoint):
    return [task["status"] for task in run.tasks if task["endpoint"] == endpoint]


@pytest.mark.parametrize(
    ("act", "status", "reason"),
    [
        ("exit", "lost", "exited with code 7"),
        ("killed", "lost", "killed by signal 9 (Killed), perhaps for lack of memory"),
        ("segfault", "lost", "killed by signal 11 (Segmentation fault)"),
        ("die_leaving_a_fork", "lost", "exited with code 1"),
        ("sys_exit", "error", "SystemExit: 3"),
        ("out_of_memory", "error", "MemoryError"),
        ("missing_package", "error", "-m pip install no_such_package"),
    ],
)
def test_a_dying_endpoint_costs_only_its_own_update(federate, capsys, act, status, reason):
    configs = {"bad": {"act": act, "delta": 4}, "b": {"act": "nap"}, "c": {"act": "nap"}}
    run = federate(Faulty(), configs).run(2)
    assert statuses(run, "bad") == [status, status, "ok"]
    assert statuses(run, "b") == statuses(run, "c") == ["ok", "ok"]
    assert reason in next(task["error"] for task in run.tasks if task["error"])
    assert run.weights["w"][0] == 1 + 2
    assert f"bad missed 1 round (last: round 1, {status})" in capsys.readouterr().out


def test_a_retry_that_succeeds_counts_once(federate, tmp_path):
    configs = {"flaky": {"act": "fail_once", "marker": tmp_path / "m", "delta": 3}, "b": {}}
    with pytest.warns(flox.FloxWarning, match="'flaky' needed a retry.*a passing fault"):
        run = federate(Faulty(), configs).run(1)
    assert statuses(run, "flaky") == ["error", "ok"]
    assert (run.rounds[0]["participants"], run.rounds[0]["failures"]) == (2, 0)
    assert run.weights["w"][0] == 2
    assert 'raise OSError("a passing fault")' in (run.path / "errors.log").read_text()


@pytest.mark.parametrize("retries", [0, 3])
def test_retries_are_counted(federate, retries):
    schedule = flox.Synchronous(retries=retries)
    run = federate(Shift(), {"bad": {"act": "fail"}, "b": {}}, schedule=schedule).run(1)
    assert [t["attempt"] for t in run.tasks if t["endpoint"] == "bad"] == [*range(1, retries + 2)]


def test_too_few_endpoints_lists_each_cause_and_keeps_the_model(federate, tmp_path):
    configs = {
        "good": {},
        "raises": {"act": "fail", "act_in": [3]},
        "poisons": {"act": "poison", "act_in": [3]},
    }
    options = {
        "schedule": flox.Synchronous(min_endpoints=2),
        "checkpoints": flox.Checkpoints(every=9),
    }
    with pytest.raises(flox.FloxError) as raised:
        federate(Shift(), configs, **options).run(5)
    for expected in [
        "round 3 failed: 1 of 3 endpoints succeeded, and it needs 2.",
        "endpoint 'raises' (error): ValueError: the sensor is unplugged",
        "endpoint 'poisons' (rejected): tensor 'w' is not finite",
        "Traceback (most recent call last):",
        "The model of round 2 is kept",
    ]:
        assert expected in str(raised.value)
    kept = flox.Run.open(tmp_path / "run")
    assert kept.weights["w"].tolist() == [2, 3, 4, 5]
    assert (len(kept.rounds), statuses(kept, "poisons")) == (2, ["ok", "ok", "rejected"])


def test_hung_tasks_on_every_worker_do_not_cost_the_others_their_turn(federate):
    configs = {f"hung-{n}": {"act": "hang"} for n in range(3)} | {"a": {}, "b": {}}
    run = federate(Shift(), configs, schedule=flox.Synchronous(timeout=1)).run(2)
    assert [row["participants"] for row in run.rounds] == [2, 5]
    assert statuses(run, "hung-0") == ["timeout", "ok"]


def test_a_task_that_ignores_its_deadline_is_killed_with_its_children(federate, tmp_path):
    configs = {"hung": {"act": "hang_with_a_child", "marker": tmp_path / "pids"}, "b": {}}
    federate(Faulty(), configs, schedule=flox.Synchronous(timeout=1)).run(1)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert wait_until(lambda: all(map(is_gone, pids)))


def test_round_timeout_skips_what_never_started(federate):
    with flox.LocalBackend(1) as one_worker:
        federate(Shift(), backend=one_worker, folder="warm-up").run(1)
        configs = {name: {"act": "wait_for_abort"} for name in "ab"}
        schedule = flox.Synchronous(round_timeout=1)
        with pytest.raises(flox.FloxError) as raised:
            federate(Shift(), configs, backend=one_worker, schedule=schedule).run(1)
    assert "(timeout): no result by round_timeout" in str(raised.value)
    assert "(skipped): not started by round_timeout" in str(raised.value)


def test_an_endpoint_that_hung_is_asked_last_under_round_timeout(federate):
    with flox.LocalBackend(1) as one_worker:
        federate(Shift(), backend=one_worker, folder="warm-up").run(1)
        configs = {"hung": {"act": "wait_for_abort", "act_in": [1, 2, 3]}, "b": {}, "c": {}}
        schedule = flox.Synchronous(round_timeout=2)
        # With this seed it comes last in round 1, and first in the others.
        run = federate(Shift(), configs, backend=one_worker, schedule=schedule, seed=20).run(3)
    assert [row["participants"] for row in run.rounds] == [2, 2, 2]


class SlowToLoad(Shift):
    def __setstate__(self, state):
        time.sleep(600)


def test_code_that_never_finishes_loading_is_given_up(federate, monkeypatch):
    monkeypatch.setattr("flox.backends.local.batch_transfer.STARTING", replace(STARTING, grace=1))
    with pytest.raises(flox.FloxError, match=r"\(timeout\).*importing the code"):
        federate(SlowToLoad(), backend=None, schedule=flox.Synchronous(timeout=1)).run(1)


def test_a_busy_endpoint_gets_no_pile_and_its_late_results_never_count(federate):
    release, given = threading.Event(), []

    class Stuck(Shift):
        def hang(self, weights):
            given.append(1)
            release.wait(60)
            weights["w"] += 1000

    def free_it(event):
        if event.row["round"] == 4:
            release.set()
            wait_until(lambda: not backend._calls)

    configs = {"stuck": {"act": "hang", "act_in": [1, 2, 3, 4]}, "b": {}}
    with ThreadPoolExecutor(8) as threads:
        backend = flox.ExecutorBackend(threads)
        schedule = flox.Synchronous(timeout=1)
        run = federate(Stuck(), configs, backend=backend, schedule=schedule).run(
            5, callbacks=[free_it]
        )
    assert statuses(run, "stuck") == ["timeout", "timeout", "skipped", "skipped", "ok"]
    assert len(given) == 2
    assert run.weights["w"][0] == 5


def test_ctrl_c_aborts_the_tasks_and_the_controller_can_run_again(federate, tmp_path):
    marker = tmp_path / "marker"

    def config(round):
        acts = round == 3 and not marker.exists()
        return {"act": "note_abort", "act_in": [3], "marker": marker} if acts else {}

    def press_ctrl_c():
        wait_until(marker.exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    controller = federate(
        Faulty(), config=config, backend=None, checkpoints=flox.Checkpoints(every=9)
    )
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        controller.run(4)
    assert marker.read_text() == "aborted True"
    stopped = flox.Run.open(tmp_path / "run")
    assert (statuses(stopped, "a"), stopped.weights["w"][0]) == (["ok", "ok", "aborted"], 2)

    run = controller.run(4)
    assert (statuses(run, "a"), run.weights["w"][0]) == (["ok"] * 4, 4)
