import pytest

from flox.backends.globus import limits
from tests.backends.globus.federating import WINDOW, Federator
from tests.rigs.globus import Engine, Limits, Service, run_broker
from tests.rigs.other_python import CHECKOUT

JSON_AND_SOURCE_ONLY = [
    "globus_compute_sdk.serialize.JSONData",
    "globus_compute_sdk.serialize.PureSourceTextInspect",
]


@pytest.fixture(scope="session")
def engine():
    """It refuses pickles, so every test that uses it shows that flox sends none to the SDK."""
    environment = {"PYTHONPATH": CHECKOUT}
    with Engine(
        workers=2, environment=environment, allowed_serializers=JSON_AND_SOURCE_ONLY
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def broker():
    with run_broker() as url:
        yield url


@pytest.fixture
def service(monkeypatch):
    """The real limits, in a window that is ten times shorter. No test may break them."""
    monkeypatch.setattr(limits, "WINDOW", WINDOW)
    with Service(Limits(window=WINDOW)) as service:
        yield service
        assert not [r for r in service.requests if r.status in (413, 429) and not r.injected]


@pytest.fixture
def endpoint(service, engine):
    return service.add_endpoint(engine)


@pytest.fixture
def globus(service, tmp_path):
    return Federator(service, tmp_path)


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes 10 kB a large model."""
    monkeypatch.setattr(limits, "PIECE_BYTES_OUT", 4_000)
    monkeypatch.setattr(limits, "PIECE_BYTES_BACK", 5_000)


@pytest.fixture
def impatient(monkeypatch):
    """For tests in which a piece never comes. A piece that is only late may then go twice."""
    monkeypatch.setattr(limits, "PIECE_PATIENCE", 0.5)
