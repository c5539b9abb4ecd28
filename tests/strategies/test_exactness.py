"""Aggregators and strategies against exact arithmetic."""

import math
from dataclasses import dataclass
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import flox
from flox.aggregation import weighted_mean
from flox.strategies import (
    FedAdagrad,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedNova,
    FedYogi,
    Flars,
    Krum,
    Median,
    PrivateMean,
    Scaffold,
    TrimmedMean,
    WeightedMean,
)
from flox.trainers import DeltaTrainer
from tests.strategies.rounds import (
    ASYNCHRONOUS,
    BALANCED,
    FLOATS,
    Server,
    bits,
    exact_mean,
    last_place,
)


@pytest.fixture(autouse=True)
def as_for_a_large_model(monkeypatch):
    """A small one is summed in float64, which would hide the errors of float32."""
    monkeypatch.setattr(weighted_mean, "_SMALL_MODEL", 0)


def aggregate(aggregator, model, rows, counts=None):
    fold = aggregator.begin({"w": model})
    for row, count in zip(rows, counts or [1] * len(rows), strict=True):
        fold.add(flox.Update({"w": row}, count))
    result = fold.result()["w"]
    assert result.dtype == model.dtype
    return result


@pytest.mark.parametrize("endpoints", [1_000, 5_000])
@pytest.mark.parametrize("aggregator", [WeightedMean(), TrimmedMean(0), PrivateMean(1, 0)], ids=str)
def test_the_mean_step_of_many_endpoints_that_each_move_few_values(aggregator, endpoints):
    rows = np.ones((endpoints, 100), np.float32)
    rows[np.arange(endpoints), np.arange(endpoints) % 100] += 0.001
    step = aggregate(aggregator, np.ones(100, np.float32), rows).astype(float) - 1
    assert step == pytest.approx(np.full(100, 0.001 / 100), rel=0.01)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", ["random", "rising"])
def test_the_mean_of_10000_very_unequal_endpoints_is_the_nearest_to_the_exact_one(dtype, order):
    rng = np.random.default_rng(0)
    counts = (10 ** rng.uniform(0, 12, 10_000)).astype(int).tolist()
    counts = sorted(counts) if order == "rising" else counts
    rows = (1.5 + rng.normal(size=(10_000, 2)) * [0.05, 3 * last_place(dtype)]).astype(dtype)
    mean = aggregate(WeightedMean(), np.zeros(2, dtype), rows, counts)
    for found, column in zip(mean, rows.T, strict=True):
        assert abs(Fraction(float(found)) - exact_mean(column, counts)) < 0.6 * last_place(dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("counts", [[1, 10**12, 10**12], [10**12, 1, 10**12], [1, 3, 10**12]])
def test_a_far_update_of_little_weight_costs_no_digits(dtype, counts):
    rows = np.array(
        [[1e9 if count == 1 else 1.1 + 0.1 * i] for i, count in enumerate(counts)], dtype
    )
    (mean,) = aggregate(WeightedMean(), rows[0], rows, counts)
    assert abs(Fraction(float(mean)) - exact_mean(rows[:, 0], counts)) < last_place(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("aggregator", [WeightedMean(), TrimmedMean(0)], ids=str)
def test_the_largest_values_of_both_signs_have_their_mean(aggregator, dtype):
    rng, most = np.random.default_rng(0), float(ml_dtypes.finfo(dtype).max)
    rows = (rng.choice([-1, -0.5, 0, 1, 1], (150, 20)) * most).astype(dtype)
    counts = [1 + index**3 % 1000 * (aggregator == WeightedMean()) for index in range(150)]
    exact = [float(exact_mean(column, counts)) / most for column in rows.T]
    mean = aggregate(aggregator, rows[0], rows, counts).astype(float)
    assert mean / most == pytest.approx(exact, abs=8 * last_place(dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, np.int64])
def test_the_trimmed_mean_of_10000(dtype):
    scale = 2**60 if dtype is np.int64 else 1
    rows = (scale * np.random.default_rng(0).uniform(1.4, 1.6, (10_000, 1))).astype(dtype)
    kept = sorted(map(Fraction, rows[:, 0].tolist()))[2_000:-2_000]
    (mean,) = aggregate(TrimmedMean(0.2), rows[0], rows).tolist()
    assert abs(Fraction(mean) - sum(kept) / 6_000) <= (
        0.5 if scale > 1 else last_place(dtype) * 0.6
    )


def test_krum_tells_apart_updates_that_are_close_together_and_far_from_the_model():
    rows = 1000 + np.array([[7], [100], [3], [1], [0]]) * np.full(50, 1e-9)
    assert aggregate(Krum(1), np.zeros(50), rows).tolist() == rows[3].tolist()


def test_krum_chooses_among_more_updates_than_fit_one_band_of_distances():
    rows = np.random.default_rng(0).normal(size=(1_500, 1))
    scores = np.sort((rows - rows.T) ** 2)[:, 1 : 1_500 - 100 - 1].sum(axis=1)
    assert aggregate(Krum(100), np.zeros(1), rows) == rows[scores.argmin()]


@dataclass(frozen=True)
class Own(FedAvg):
    def step(self, model, aggregate, state):
        return {name: x + (aggregate[name] - x) for name, x in model.items()}, state


class OwnMean:
    def begin(self, model):
        self.model, self.updates = model, []
        return self

    def add(self, update):
        self.updates.append(update.weights)

    def result(self):
        return {
            name: np.mean([weights[name] for weights in self.updates], axis=0).astype(like.dtype)
            for name, like in self.model.items()
        }


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_small_steps_add_up_under_an_aggregator_that_knows_nothing_of_them(dtype):
    server, unit = Server(FedAvg(aggregator=OwnMean()), {"w": np.ones(2, dtype)}), last_place(dtype)
    for _ in range(20):
        server.play([server.shifted(change) for change in (0, unit, 0, 0)])
    assert bits(server.model) == bits({"w": np.full(2, 1 + 5 * unit, dtype)})


def plain_loop(strategy, change, rounds):
    """How far one value moves from 1 by the documented rule, if D is always `change`."""
    moved = u = m = 0.0
    v = getattr(strategy, "tau", 0) ** 2
    for _ in range(rounds):
        if isinstance(strategy, FedAvgM):  # For Flars, so small a change leaves the ratio at 1.
            u = strategy.momentum * u + change
            moved += strategy.learning_rate * u
        elif isinstance(strategy, FedAdam | FedAdagrad):
            m, square = 0.9 * m + 0.1 * change, change**2
            v = {
                FedAdam: 0.99 * v + 0.01 * square,
                FedYogi: v - 0.01 * square * np.sign(v - square),
                FedAdagrad: v + square,
            }[type(strategy)]
            moved += strategy.learning_rate * m / (math.sqrt(v) + strategy.tau)
        else:
            moved += change
    return moved


WAYS = {
    "FedAvg": (FedAvg(), None),
    "FedAvgM": (FedAvgM(0.5, 0.3), None),
    "Flars": (Flars(0.5, 0.3), None),
    "FedAdam": (FedAdam(0.002), None),
    "FedYogi": (FedYogi(0.002), None),
    "FedAdagrad": (FedAdagrad(0.002), None),
    "FedNova": (FedNova(), None),
    "Scaffold": (Scaffold(), None),
    "TrimmedMean": (FedAvg(aggregator=TrimmedMean(0)), None),
    "PrivateMean": (FedAvg(aggregator=PrivateMean(100, 0)), None),
    "own step": (Own(), None),
    "asynchronous": (FedAvg(), ASYNCHRONOUS),
    "balanced": (FedAvg(), BALANCED),
    "balanced FedAvgM": (FedAvgM(0.5, 0.3), BALANCED),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("way", WAYS)
def test_steps_under_half_a_unit_in_the_last_place_add_up(way, dtype):
    (strategy, schedule), unit = WAYS[way], last_place(dtype)
    server = Server(strategy, {"w": np.ones(3, dtype), "scalar": np.ones((), dtype)}, schedule)
    for _ in range(40):
        server.play([server.shifted(change) for change in (0, unit, 0, 0, 0)])
    expected = plain_loop(strategy, unit / 5, 40)
    assert expected > 1.5 * unit
    for tensor in server.model.values():
        assert np.abs(tensor.astype(float) - 1 - expected).max() < 0.51 * unit


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("aggregator", [WeightedMean(), Median()], ids=str)
@pytest.mark.parametrize("schedule", [None, ASYNCHRONOUS], ids=["synchronous", "asynchronous"])
def test_the_steps_of_buffers_add_up_too(schedule, aggregator, dtype):
    unit = last_place(dtype)
    server = Server(FedAdam(aggregator=aggregator), {"b": np.ones(1, dtype)}, schedule, ["b"])
    for _ in range(20):
        server.play([server.shifted(0), server.shifted(unit)])
    assert server.model["b"].astype(float) == 1 + 10 * unit


def test_stale_changes_and_buffers_in_a_short_float_are_damped_and_not_lost():
    model, unit = dict.fromkeys("wb", np.ones(1, ml_dtypes.bfloat16)), 2**-7
    server = Server(FedAvg(), model, ASYNCHRONOUS, ["b"])
    for _ in range(40):
        server.play([server.shifted(unit)], stale={0: (server.model, 15)})
    assert [float(w[0]) for w in server.model.values()] == [1 + 40 * unit / 4] * 2


def test_each_value_keeps_its_own_remainder_across_blocks_tensors_and_dtypes():
    sizes = {"a": (140_001, "f4"), "b": (5, "f2"), "c": (3, "f4"), "d": (132_000, "f2")}
    server = Server(FedAvg(), {name: np.ones(*size) for name, size in sizes.items()})
    rng = np.random.default_rng(0)
    units = {name: rng.integers(0, 4, size) for name, (size, _) in sizes.items()}
    for _ in range(5):
        ahead = {
            n: (w + units[n] * last_place(w.dtype)).astype(w.dtype) for n, w in server.model.items()
        }
        server.play([flox.Update(ahead, 1), flox.Update(server.model, 4)])
    for name, w in server.model.items():
        assert np.array_equal((w - 1) / last_place(w.dtype), units[name])


def test_ordinary_steps_in_float32_add_little_to_a_checkpoint():
    rng = np.random.default_rng(0)
    server = Server(FedAvg(), {"w": rng.normal(size=100_000).astype("f4")})
    server.play([server.shifted(0.01 * rng.normal(size=100_000), count) for count in (1, 2, 4)])
    assert sum(a.nbytes for a in server.latest.strategy_state.values()) < 0.05 * 400_000


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_remainder_does_not_spoil_a_value_that_all_set_to_zero(dtype):
    server = Server(FedAvg(), {"variance": np.full(1, 1.5, dtype)})
    server.play([server.shifted(-last_place(dtype)), server.shifted(0, 2)])
    server.play([server.shifted(-1.5)] * 2)
    assert server.model["variance"] == 0


@pytest.mark.parametrize("way", sorted(WAYS.keys() - {"own step"}))
def test_frozen_values_keep_their_bits_beside_values_that_move(way):
    model = {}
    for dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        frozen = np.array([-0.0, 0.0, 0.1, info.max, -info.max, info.smallest_subnormal, 1], dtype)
        model |= {f"whole {frozen.dtype}": frozen, f"part {frozen.dtype}": frozen}
    strategy, schedule = WAYS[way]
    server = Server(strategy, model, schedule)
    for _ in range(2):
        updates = [
            flox.Update({n: w.copy() for n, w in server.model.items()}, 1 + 99 * i, steps=1 + i)
            for i in range(70)
        ]
        for index, update in enumerate(updates):
            for name in [name for name in model if name.startswith("part")]:
                update.weights[name][-1] += index / 7
        assert not server.play(updates)
    for name, w in server.model.items():
        assert w[:-1].tobytes() == model[name][:-1].tobytes()
    assert server.model["whole float64"][-1] == 1 < server.model["part float64"][-1]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_single_update_becomes_the_model_bit_for_bit(dtype):
    rng = np.random.default_rng(0)
    server = Server(FedAvg(), {"w": (1000 * rng.normal(size=99)).astype(dtype)})
    update = flox.Update({"w": rng.normal(size=99).astype(dtype)}, 3)
    server.play([update])
    assert (bits(server.model), server.latest.strategy_state) == (bits(update.weights), {})


def test_fednova_with_10000_unequal_endpoints():
    rng = np.random.default_rng(0)
    counts, steps = (rng.integers(1, most, 10_000).tolist() for most in (10**9, 100))
    ends = (1 + 1e-5 * rng.random(10_000) * steps).astype("f4")
    server = Server(FedNova(), {"w": np.ones(1, "f4")})
    triples = list(zip(ends, counts, steps, strict=True))
    server.play([flox.Update({"w": np.array([end])}, n, steps=s) for end, n, s in triples])
    per_step = math.fsum((float(end) - 1) / s * n for end, n, s in triples) / sum(counts)
    expected = 1 + per_step * exact_mean(steps, counts)
    assert abs(float(server.model["w"][0]) - expected) < 0.51 * last_place("f4")


def test_scaffolds_c_forgets_variates_that_were_once_large():
    rng = np.random.default_rng(0)
    counts = (10 ** rng.uniform(0, 6, 2_000)).astype(int).tolist()
    large, small = rng.integers(0, 2**20, 2_000) * 8.0, rng.integers(0, 8, 2_000)
    server = Server(Scaffold(), {"w": np.ones(1, "f4")})
    for changes in (large, small - large):
        extras = [{"w": np.array([change], "f4")} for change in changes]
        server.play([server.shifted(0, n, extras=e) for n, e in zip(counts, extras, strict=True)])
    (c,) = server.open().extras(2_000)["w"]
    assert (c.dtype, c) == (np.float32, pytest.approx(float(exact_mean(small, counts)), rel=1e-6))


def test_a_bfloat16_run_moves_by_small_steps_and_resumes_with_the_same_bits(federate):
    configs = {"a": {"delta": 2**-7, "num_samples": 2}, "b": {"delta": 0, "num_samples": 3}}
    options = {"initial_weights": {"w": np.ones(2, ml_dtypes.bfloat16)}}
    whole = federate(DeltaTrainer(), configs, **options).run(40)
    assert whole.weights["w"].astype(float).tolist() == [1.125, 1.125]
    for rounds in (1, 2, 13, 40):
        parts = federate(DeltaTrainer(), configs, folder="parts", **options).run(rounds)
    one, other = (flox.CheckpointManager(r.path / "checkpoints").load() for r in (whole, parts))
    assert bits(one.weights | one.strategy_state) == bits(other.weights | other.strategy_state)
