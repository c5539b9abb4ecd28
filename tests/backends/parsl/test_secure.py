"""Masked sums at Parsl workers, where a site's steps need not meet in one process."""

from parsl.providers import LocalProvider

import flox
from tests.secure.backends import check_a_masked_study, check_masked_training


def test_masked_training_and_a_masked_study(tmp_path):
    with flox.ParslBackend(LocalProvider(), max_workers_per_node=2) as backend:
        check_masked_training(backend, tmp_path / "training")
        check_a_masked_study(backend, tmp_path / "study")
