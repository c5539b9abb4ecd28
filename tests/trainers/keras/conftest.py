from concurrent.futures import ThreadPoolExecutor

import pytest

import flox


@pytest.fixture
def one_worker():
    """A backend in this process, which has imported Keras already."""
    with ThreadPoolExecutor(1) as worker:
        yield flox.ExecutorBackend(worker)
