"""Masked sums through the service, which here runs every task twice."""

import math

import pytest

import flox
from tests.backends.globus.federating import TEN_KILOBYTES, watch_messages
from tests.secure.backends import check_a_masked_study, check_masked_training


@pytest.fixture
def backend(globus, endpoint):
    endpoint.tasks_to_repeat = math.inf
    return globus.backend(endpoint)


def test_masked_training_in_pieces(backend, endpoint, small_pieces, tmp_path):
    seen = watch_messages(endpoint)
    check_masked_training(backend, tmp_path, size=TEN_KILOBYTES)
    assert seen["put"] and seen["get"]


def test_a_second_run_with_another_update_gets_no_mask(backend, tmp_path):
    with pytest.raises(flox.FloxError, match="done the step 'mask' already, with other values"):
        check_masked_training(backend, tmp_path, noise=0.1)


def test_a_masked_study(backend, tmp_path):
    check_a_masked_study(backend, tmp_path)
