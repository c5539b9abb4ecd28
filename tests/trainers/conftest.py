import pytest

import flox

pytest.register_assert_rewrite("tests.trainers.contract")


@pytest.fixture
def sites(shared_workers, tmp_path):
    """Build a controller from a trainer and each endpoint's `(x, y)` or `(x, y, config)`."""
    from tests.trainers.contract import save

    def build(trainer, data, *, backend=shared_workers, folder="run", **options):
        endpoints = []
        for name, (x, y, *config) in data.items():
            place = save(save(tmp_path / name, x, y), x, y, split="test")
            endpoints.append(
                flox.Endpoint(name, backend=backend, path_dir=place, config=dict(*config))
            )
        return flox.Controller(endpoints, trainer, output_dir=tmp_path / folder, **options)

    return build
