"""The log says why a task waits, on a real Slurm."""

import logging
import re

import pytest

import flox
from tests.backends.contract_trainers import Shift
from tests.rigs.processes import wait_until


@pytest.fixture(autouse=True)
def verbose(caplog):
    caplog.set_level(logging.DEBUG, "flox")


def count(caplog, pattern):
    return sum(bool(re.fullmatch(pattern, message)) for message in caplog.messages)


def test_a_job_is_followed_from_the_queue_to_its_tasks(slurm, federate, caplog):
    provider = slurm.provider(cores_per_node=1, scheduler_options="#SBATCH --hold")
    backend = flox.ParslBackend(provider, address="127.0.0.1")
    background = federate(Shift(), "ab", backend=backend).start(1, progress=False)
    try:
        wait_until(
            lambda: count(caplog, r"endpoint '.', train task \S+: in the Slurm queue: JobHeld.*")
        )
    finally:
        (job,) = slurm.jobs()
        slurm.run("scontrol", "release", job)
        background.wait()
    assert count(caplog, f"submitted Slurm job {job}") == 1
    assert count(caplog, rf"Slurm job {job}: queued \(JobHeld.*\)") == 1
    assert count(caplog, rf"Slurm job {job} has connected 1 worker\(s\)") == 1
    assert count(caplog, r"endpoint '.', train task \S+: waiting for a free worker") == 2
    assert count(caplog, r"endpoint '.', train task \S+: running") == 2


def test_too_little_walltime_is_logged(slurm, federate, caplog):
    worker_init = "[ -e first-job ] || { touch first-job; export SLURM_JOB_END_TIME=$(date +%s); }"
    provider = slurm.provider(cores_per_node=1, worker_init=worker_init)
    federate(Shift(), backend=flox.ParslBackend(provider, address="127.0.0.1")).run(1)
    assert count(caplog, r"endpoint 'a', train task \S+: Slurm job \d+ ends too soon") == 1
    assert count(caplog, r"Slurm job \d+ has too little walltime left.*") == 1


def test_what_a_failed_job_printed_is_not_logged(slurm, federate, caplog):
    provider = slurm.provider(worker_init="echo TOKEN=hunter2 >&2; exit 1")
    backend = flox.ParslBackend(provider, address="127.0.0.1")
    with pytest.raises(flox.FloxError, match="hunter2"):
        federate(Shift(), backend=backend, schedule=flox.Synchronous(retries=0)).run(1)
    assert count(caplog, r"Slurm job \d+: ended \(FAILED.*\)")
    assert "hunter2" not in caplog.text
