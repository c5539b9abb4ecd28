"""Updates that are finite, but too large for the strategy."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import flox
from flox.strategies import (
    FedAdagrad,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedNova,
    FedYogi,
    Flars,
    Median,
    PrivateMean,
    Scaffold,
)
from flox.trainers import DeltaTrainer
from tests.strategies.rounds import ASYNCHRONOUS, BALANCED, FLOATS, Server, bits


@dataclass(frozen=True)
class Cubing(FedAvg):
    def observe(self, endpoint, update, start, state):
        state["cubes"] = state.get("cubes", 0) + (update.extras or update.weights)["w"] ** 3


def test_the_endpoint_that_returns_1e20_under_fedadam_is_rejected_by_name(federate):
    honest = dict.fromkeys("abcd")
    with pytest.warns(flox.FloxWarning, match=r"'wild' .*rejected.*1e\+20.* overflow FedAdam"):
        run = federate(DeltaTrainer(), honest | {"wild": {"delta": 1e20}}, strategy=FedAdam()).run(
            3
        )
    without = federate(DeltaTrainer(), honest, strategy=FedAdam(), folder="without").run(3)
    assert bits(run.weights) == bits(without.weights)


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize(
    ("strategy", "schedule", "dtype", "wild"),
    [
        (FedAdam(), None, "f4", {"change": -1e20}),
        (FedAdam(), None, "f8", {"change": 1e160}),
        (FedAdam(aggregator=Median()), None, "f4", {"change": 1e20}),
        (FedAdam(), ASYNCHRONOUS, "f4", {"change": 1e20}),
        (FedYogi(), BALANCED, ml_dtypes.bfloat16, {"change": 1e20}),
        (FedAdagrad(), None, "f4", {"change": 1.5e19}),
        # Momentum would overflow these only several rounds later.
        (FedAvgM(), None, "f2", {"change": 10_000}),
        (FedAvgM(1, 0.99), None, "f4", {"change": 1e37}),
        (Flars(), None, "f4", {"change": 1e38}),
        (Flars(), None, "f8", {"change": 1e200}),
        (FedAvg(), ASYNCHRONOUS, "f2", {"change": 60_000}),
        (FedNova(), None, "f4", {"change": 1e37}),
        (FedNova(), None, "f2", {"change": 1, "steps": 10**9}),
        (FedAvg(), BALANCED, "f4", {"change": 1e37}),
        (Scaffold(), None, "f4", {"change": 1, "extras": {"w": np.full(2, 1e30, "f4")}}),
        (Scaffold(), None, "f2", {"change": 1, "extras": {"w": np.full(2, 1e6, "f4")}}),
        (Cubing(), None, "f4", {"change": 1e13}),
        (Cubing(), None, "f4", {"change": 1, "extras": {"w": np.full(2, 1e13, "f4")}}),
    ],
)
def test_a_rejected_update_leaves_no_trace(strategy, schedule, dtype, wild, place):
    server, without = (Server(strategy, {"w": np.ones(2, dtype)}, schedule) for _ in range(2))
    for _ in range(2):
        honest = [server.shifted(0.25, steps=1000), server.shifted(0.5, steps=900)]
        without.play(honest)
        rejected = server.play(
            [*honest[:place], server.shifted(count=10**12, **wild), *honest[place:]]
        )
        assert list(rejected) == [place] and "overflow" in rejected[place]
        assert bits(server.model) == bits(without.model)
        assert [a.tobytes() for a in server.latest.strategy_state.values()] == [
            a.tobytes() for a in without.latest.strategy_state.values()
        ]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("strategy", [FedAvgM(), FedAdagrad(), FedYogi(), Flars()], ids=type)
def test_no_series_of_large_updates_ends_the_run_or_shuts_the_others_out(strategy, dtype):
    most, server = float(ml_dtypes.finfo(dtype).max), Server(strategy, {"w": np.ones(1, dtype)})
    sizes = [size for share in (0.5, 0.1, 0.02) for size in (share * most**0.5, share * most / 2)]
    for number in range(60):
        with np.errstate(over="ignore"):
            wild = server.shifted(sizes[number % 6], 10**12)
        assert 1 not in server.play([wild, server.shifted(0.5)])
    assert np.isfinite(server.model["w"])


@pytest.mark.parametrize(
    ("strategy", "dtype", "change", "expected"),
    [
        (FedAvg(), "f4", 3e38, 3e38),
        (FedAvgM(), "f4", 1e30, 1e30),
        (FedAvgM(), "f2", 1000, 1000),
        (FedAdam(), "f4", 1e18, 0.01),
        (FedAdam(), "f8", 1e20, 0.01),
        (FedAdam(), "f2", 60_000, 0.01),
        (FedAdam(aggregator=PrivateMean(100, 0)), "f4", 1e30, 0.01),
    ],
)
def test_a_large_update_that_fits_is_used(strategy, dtype, change, expected):
    server = Server(strategy, {"w": np.zeros(1, dtype)})
    assert not server.play([server.shifted(change)])
    assert float(server.model["w"][0]) == pytest.approx(expected, rel=1e-3)


def test_trying_an_update_does_not_show_in_the_strategy():
    class Listing(FedAvg):
        def __init__(self):
            self.seen = []

        def observe(self, endpoint, update, start, state):
            self.seen.append(endpoint)
            state["count"] = np.array(state.get("count", 0) + 1)

    server = Server(strategy := Listing(), {"w": np.zeros(1, "f4")})
    server.play([server.shifted(1e30)])
    assert (strategy.seen, server.latest.strategy_state["count"]) == (["0"], 1)


class NovaAdam(FedAdam, FedNova):
    pass


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    ("strategy", "schedule", "dtype", "honest", "false"),
    [
        (FedNova(), None, "f2", (8, 2), (0, 60_000)),
        (FedNova(), None, "f2", (8, 2), (8, 10**7)),
        (FedNova(), None, "f2", (1, 10_000), (200, 1)),
        (FedNova(), ASYNCHRONOUS, "f2", (8, 2), (0, 60_000)),
        (FedNova(aggregator=Median()), None, "f2", (8, 2), (0, 60_000)),
        (FedAvg(), BALANCED, "f2", (8, 2), (0, 60_000)),
        (NovaAdam(), None, "f4", (1e9, 1), (0, 10**12)),
    ],
)
def test_a_false_count_of_steps_is_named_and_stretches_nothing(
    strategy, schedule, dtype, honest, false, place
):
    server = Server(strategy, {"w": np.ones(2, dtype)}, schedule)
    reports = [honest, honest]
    reports.insert(place, false)
    with pytest.warns(flox.FloxWarning, match=rf"endpoint '{place}' (reported )?{false[1]:,}\b"):
        rejected = server.play([server.shifted(change, steps=steps) for change, steps in reports])
    assert not rejected
    assert 1 < float(server.model["w"][0]) <= 1 + max(honest[0], false[0])
    for _ in range(30):  # Nothing of it is owed to later rounds.
        server.play([server.shifted(0)] * 3)
    assert float(server.model["w"][0]) < 2 + max(honest[0], false[0])


def test_a_false_count_of_steps_cannot_stretch_the_median_under_a_balanced_optimizer():
    server = Server(FedAvgM(aggregator=Median()), {"w": np.ones(1, "f2")}, BALANCED)
    with pytest.warns(flox.FloxWarning, match="endpoint '2' reported 1,000,000,000 steps"):
        server.play([server.shifted(8), server.shifted(8), server.shifted(0, 10**12, 10**9)])
    assert server.model["w"] == 9


@pytest.mark.parametrize(
    ("dtype", "change", "steps"),
    [("f2", 1, (100_000, 300_000)), ("f2", 200, (1, 9)), ("f4", 1e12, (1, 9))],
)
def test_many_steps_and_long_stretches_that_fit_follow_fednova(dtype, change, steps):
    server = Server(FedNova(), {"w": np.zeros(1, dtype)})
    assert not server.play([server.shifted(change, steps=count) for count in steps])
    expected = np.mean(steps) * np.mean(change / np.array(steps))
    assert float(server.model["w"][0]) == pytest.approx(expected, rel=1e-3)
