"""A study of tables at Parsl workers."""

from parsl.providers import LocalProvider

import flox
from tests.study.backends import check_a_study


def test_a_study_gives_pooled_figures_and_a_model(tmp_path):
    with flox.ParslBackend(LocalProvider(), max_workers_per_node=1) as backend:
        check_a_study(backend, tmp_path / "sites")
