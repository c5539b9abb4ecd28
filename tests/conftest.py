import gc
import os
import signal
from unittest import mock

import pytest
from hypothesis import settings

import flox

# Otherwise Flower may report to its makers. Workers inherit the variable.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
pytest.register_assert_rewrite("tests.backends.contract")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # So does nohup with this one.


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    """A process takes a whole file, or all that share the Globus engine, which is dear to run."""
    on_the_engine = {
        item.path
        for item in items
        if item.path.parent.name == "globus" and "engine" in item.fixturenames
    }
    for item in items:
        group = "globus" if item.path in on_the_engine else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    gc.freeze()  # Or each full collection goes through all of PyTorch and TensorFlow.


@pytest.fixture(scope="session", autouse=True)
def usual_variables(tmp_path_factory):
    """Endpoints keep a cache in `~/.flox`, which must not be the developer's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOX_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield dict(os.environ)


@pytest.fixture(scope="session")
def shared_workers(usual_variables, tmp_path_factory):
    """Two real worker processes. No variable that a test sets reaches them, whichever is first."""
    with flox.LocalBackend(2) as backend:
        endpoints, trainer = [flox.Endpoint("a", backend=backend)], flox.trainers.DeltaTrainer()
        first = flox.Controller(endpoints, trainer, output_dir=tmp_path_factory.mktemp("first"))
        with mock.patch.dict(os.environ, usual_variables, clear=True):
            first.run(1, progress=False)
        yield backend


@pytest.fixture
def federate(shared_workers, tmp_path):
    """Build a controller in `tmp_path / "run"` from a trainer and each endpoint's config."""

    def build(trainer, configs=("a",), *, backend=shared_workers, folder="run", **options):
        configs = configs if isinstance(configs, dict) else dict.fromkeys(configs)
        endpoints = [flox.Endpoint(name, backend=backend, config=c) for name, c in configs.items()]
        return flox.Controller(endpoints, trainer, output_dir=tmp_path / folder, **options)

    return build
