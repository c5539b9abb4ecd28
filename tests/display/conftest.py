import warnings

import pytest

import flox
from tests.display.troubled import CONFIGS, Troubled
from tests.rigs.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def troubled(shared_workers, tmp_path_factory):
    """A controller, its run of three rounds, and its cross-site scores."""
    controller = flox.Controller(
        [flox.Endpoint(name, backend=shared_workers, config=c) for name, c in CONFIGS.items()],
        Troubled(),
        config={"evaluate": True, "keep_local_model": True, "remark": "</table><i>mine</i>"},
        output_dir=tmp_path_factory.mktemp("troubled") / "<run>",
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", flox.FloxWarning)
        run = controller.run(3, progress=False)
        return controller, run, controller.cross_evaluate(progress=False)
