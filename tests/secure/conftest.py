import pytest

import flox
from flox.strategies import FedAvg, SecureMean
from tests.secure.rig import Service, Shifting, rows_of


@pytest.fixture
def service():
    with Service() as executor:
        yield executor


@pytest.fixture
def secure(service, tmp_path):
    """Build a controller whose sites are named "0", "1" and so on."""

    def build(sites=4, trainer=None, *, folder="run", configs=None, backend=None, **options):
        backend = backend or flox.ExecutorBackend(service)
        endpoints = [
            flox.Endpoint(
                str(n), backend=backend, config={"rows": rows_of(n), **(configs or {}).get(n, {})}
            )
            for n in range(sites)
        ]
        options.setdefault("strategy", FedAvg(aggregator=SecureMean()))
        return flox.Controller(
            endpoints, trainer or Shifting(), output_dir=tmp_path / folder, **options
        )

    return build
