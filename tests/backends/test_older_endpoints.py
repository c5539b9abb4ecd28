"""An endpoint with an older flox is told apart, on every backend that can reach one."""

import dataclasses
import hashlib
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from parsl.providers import LocalProvider

import flox
from flox.backends.globus.service.function import SOURCE
from flox.client.entry import execute_bytes
from flox.client.parsl import task
from flox.core.version import PROTOCOL_VERSION
from tests.rigs.globus import Engine, Service
from tests.rigs.processes import hide_modules


@pytest.fixture(scope="module")
def older_flox(tmp_path_factory):
    """A folder with a copy of flox that has an older version and protocol."""
    folder = tmp_path_factory.mktemp("older")
    shutil.copytree(Path(flox.__file__).parent, folder / "flox")
    (folder / "flox/core/version.py").write_text('__version__ = "0.0.7"\nPROTOCOL_VERSION = 1\n')
    return folder


@contextmanager
def on_processes(folder):
    prepend = [f"import sys; sys.path.insert(0, {str(folder)!r})"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, prepend) as executor:
        yield flox.ExecutorBackend(executor)


@contextmanager
def on_parsl(folder):
    absent = hide_modules(folder / "absent", "boto3", "globus_compute_sdk", "kubernetes")
    provider = LocalProvider(worker_init=f"export PYTHONPATH={folder}:{absent}")
    yield flox.ParslBackend(provider, max_workers_per_node=1)


@contextmanager
def on_globus(folder):
    with Engine(workers=1, environment={"PYTHONPATH": folder}) as engine, Service() as service:
        yield flox.GlobusBackend(service.add_endpoint(engine).id, client=service.client())


@pytest.mark.parametrize("place", [on_processes, on_parsl, on_globus])
def test_the_error_names_the_endpoint_both_versions_and_the_remedy(
    federate, older_flox, place, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with place(older_flox) as backend, pytest.raises(flox.FloxError) as raised:
        federate(flox.trainers.DeltaTrainer(), ["clinic"], backend=backend).run(1)
    message = str(raised.value)
    assert "endpoint 'clinic'" in message and "pip install" in message
    assert "flox 0.0.7 (protocol 1)" in message
    assert f"flox {flox.__version__} (protocol {PROTOCOL_VERSION})" in message
    assert "Traceback" not in message


def test_what_pickles_name_is_where_the_release_has_it():
    """Otherwise its workers could not read a task far enough to report their version."""
    named = [task.run, task.Order, task.Answer, execute_bytes]
    assert [f"{each.__module__}.{each.__name__}" for each in named] == [
        "flox.client.parsl.task.run",
        "flox.client.parsl.task.Order",
        "flox.client.parsl.task.Answer",
        "flox.client.entry.execute_bytes",
    ]
    assert "request" in [field.name for field in dataclasses.fields(task.Order)]


def test_the_registered_function_is_the_one_that_sites_have_allow_listed():
    assert hashlib.sha256(SOURCE.encode()).hexdigest() == (
        "dbf7f17a8d1b2cc42926438ac1f627586c31f945a5fa1ffe751600758c2aec71"
    )
