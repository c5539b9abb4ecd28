"""A run and its forks at Parsl workers that keep their state outside the run directory."""

from parsl.providers import LocalProvider

import flox
from tests.runs.forking import SITES, Heavy, check_that_both_go_on


def test_a_run_and_its_forks_go_on_in_any_order(federate, tmp_path):
    with flox.ParslBackend(LocalProvider(), max_workers_per_node=1) as backend:
        check_that_both_go_on(
            lambda folder, **more: federate(Heavy(), SITES, backend=backend, folder=folder, **more)
        )
    assert not list(tmp_path.glob("*/state"))
