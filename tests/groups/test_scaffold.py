"""Scaffold in groups, which return the sum of their members' control variates as well."""

import numpy as np
import pytest

import flox
from flox.strategies import RandomSelector, Scaffold
from tests.compression.trainers import Bowl, variates_in


@pytest.mark.parametrize(
    "options",
    [
        {"selector": RandomSelector(3), "max_samples_count": 8},
        {"config": {"tasks_per_endpoint": 2}},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_model_is_that_of_the_run_without_groups(build, options):
    options = options | {"trainer": Bowl(), "strategy": Scaffold()}
    build("aab-ab", **options).run(2)
    grouped, flat = (build(groups, **options).run(5).weights for groups in ("aab-ab", "------"))
    np.testing.assert_allclose(grouped["w"], flat["w"], rtol=0, atol=1e-6)


def test_a_member_with_a_huge_variate_costs_only_itself(build):
    controller = build("aaa", {2: {"exaggeration": 1e30}}, trainer=Bowl(), strategy=Scaffold())
    with pytest.warns(flox.FloxWarning, match="'site-2' gave no update .* the control variate"):
        run = controller.run(2)
    np.testing.assert_allclose(*variates_in(run), atol=1e-5)


def test_compression_rounds_the_sum_and_loses_none_of_it_as_members_come_and_go(build):
    options = {"trainer": Bowl(), "strategy": Scaffold()}
    rounded = options | {"compression": flox.Quantization()}
    first = build("aaa", **rounded).run(1).rounds[0]
    assert first["bytes_received"] < 6000  # The model and the variates alone have 8,000 bytes.
    build("aaa", selector=RandomSelector(1), **rounded).run(3)
    np.testing.assert_allclose(*variates_in(build("aaa", **options).run(4)), atol=1e-5)


def test_a_subclass_that_reads_each_update_is_refused(build):
    class Watching(Scaffold):
        def observe(self, endpoint, update, start, state):
            super().observe(endpoint, update, start, state)

    with pytest.raises(flox.FloxError, match=r"one sum.*Watching, which reads each update"):
        build("aa", trainer=Bowl(), strategy=Watching())
