"""The log tells of local workers that start, die or are all busy."""

import logging
import os
import re
import signal

import pytest

import flox
from tests.backends.contract_trainers import Shift
from tests.rigs.processes import is_gone, run_script, wait_until


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "flox")
    return lambda pattern: re.findall(pattern, "\n".join(caplog.messages))


def test_only_the_first_task_that_finds_no_free_worker_is_logged_at_info(federate, logged):
    run = federate(Shift(), "abcd", backend=flox.LocalBackend(1)).run(1)
    assert logged(r"started worker (\d+)") == [str(run.tasks[0]["train_pid"])]
    assert logged(r"endpoint '.', train task \S+: waiting for a free worker, behind (\d+)") == ["1"]


def test_a_worker_that_dies_under_a_task_is_logged(federate, logged):
    schedule = flox.Synchronous(retries=0)
    with pytest.raises(flox.FloxError, match="lost"):
        federate(Shift(), {"a": {"act": "exit"}}, backend=None, schedule=schedule).run(1)
    (pid,) = logged(r"started worker (\d+)")
    assert logged(rf"endpoint 'a', train task \S+: worker {pid} died: the worker process exited")


def test_a_worker_that_dies_between_tasks_is_logged(federate, logged):
    with flox.LocalBackend(1) as backend:
        pid = federate(Shift(), backend=backend).run(1).tasks[0]["train_pid"]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: is_gone(pid))
        federate(Shift(), backend=backend, folder="next").run(1)
    assert logged(r"worker (\d+) died while it was idle") == [str(pid)]


def test_nothing_is_logged_by_default(tmp_path):
    source = """
        import os, flox

        os.dup2(1, 2)
        backend = flox.LocalBackend(1)
        endpoints = [flox.Endpoint(name, backend=backend) for name in "abc"]
        flox.Controller(endpoints, flox.trainers.DeltaTrainer()).run(1, progress=False)
        """
    assert run_script(tmp_path, source) == ""
