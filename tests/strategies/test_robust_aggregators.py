import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flox
from flox.aggregation import stack
from flox.strategies import FedAvg, Krum, Median, RandomSelector, TrimmedMean
from flox.trainers import DeltaTrainer

ROBUST = [Median(), TrimmedMean(0.2), Krum(1)]


def aggregate(aggregator, updates):
    """Sample counts differ widely, and must make no difference."""
    fold = aggregator.begin({name: np.zeros_like(w) for name, w in updates[0].items()})
    for index, weights in enumerate(updates):
        fold.add(flox.Update(weights, 1 + 1000 * (index % 3)))
    return fold.result()


def of_numbers(aggregator, numbers, dtype=float):
    return aggregate(aggregator, [{"x": np.array(n, dtype)} for n in numbers])["x"].tolist()


@pytest.mark.parametrize(
    ("aggregator", "numbers", "expected"),
    [
        (Median(), [9, 1, 2], 2),
        (Median(), [9, 1, 2, 5], 3.5),
        (Median(), [7], 7),
        (Median(), [1.7e308, 1.7e308, -1.7e308, 1.7e308], 1.7e308),
        (TrimmedMean(0.2), [100, 1, 2, 6, -50], 3),
        (TrimmedMean(0.2), [100, 1, 2, 5], 27),
        (TrimmedMean(0.29), [-1] * 29 + [0] * 71, 0),
        # The sums over the two nearest are 10, 5, 13, 65 and far more.
        (Krum(1), [0, 1, 3, 7, 100], 1),
        (Krum(1), [1e300, 0, 1, 3, -1e300], 1),
    ],
)
def test_values_worked_out_by_hand(aggregator, numbers, expected):
    assert of_numbers(aggregator, numbers) == expected


@settings(max_examples=25)
@given(count=st.integers(5, 12), seed=st.integers(0, 99), slice_values=st.integers(1, 200))
def test_slices_give_what_the_plain_formulas_give(count, seed, slice_values):
    rows = np.random.default_rng(seed).normal(size=(count, 31))
    updates = [{"a": row[:24].reshape(4, 6), "b": row[24:]} for row in rows]
    distances = np.sort(((rows[:, None] - rows) ** 2).sum(axis=2))
    cut = count // 4
    expected = {
        Median(): np.median(rows, axis=0),
        TrimmedMean(0.25): np.sort(rows, axis=0)[cut:-cut].mean(axis=0),
        Krum(2): rows[distances[:, 1 : count - 3].sum(axis=1).argmin()],
    }
    if count == 5:  # With one neighbour, the closest two tie.
        del expected[Krum(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stack, "SLICE_VALUES", slice_values)
        for aggregator, row in expected.items():
            result = aggregate(aggregator, updates)
            assert np.concatenate([result["a"].ravel(), result["b"]]) == pytest.approx(row)


@pytest.mark.parametrize("aggregator", ROBUST)
def test_tensors_on_which_all_agree_keep_their_bits(aggregator):
    model = {
        "scalar": np.array(0.1, np.float32),
        "empty": np.zeros((0, 3)),
        "count": np.array([2**62 + 1]),
        "mask": np.array([True, False]),
        "half": np.array([65504], np.float16),
        "brain": np.array([0.3, -2], ml_dtypes.bfloat16),
    }
    result = aggregate(aggregator, [model] * 6)
    assert [(w.dtype, w.shape, w.tobytes()) for w in result.values()] == [
        (w.dtype, w.shape, w.tobytes()) for w in model.values()
    ]


@pytest.mark.parametrize("aggregator", ROBUST)
def test_memory_is_not_endpoints_times_model(aggregator):
    model = {"x": np.ones(1_000_000, np.float32)}
    tracemalloc.start()
    try:
        aggregate(aggregator, [model] * 40)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * model["x"].nbytes


@pytest.mark.parametrize("aggregator", ROBUST)
def test_a_liar_with_a_huge_sample_count_does_not_move_the_model(federate, aggregator):
    configs = {"liar": {"delta": -1e6, "num_samples": 10**9}} | {name: {} for name in "abcd"}
    run = federate(DeltaTrainer(size=1), configs, strategy=FedAvg(aggregator=aggregator)).run(2)
    assert run.weights["values"].tolist() == [2]


def test_krum_refuses_too_few_updates(federate):
    strategy = FedAvg(aggregator=Krum(1))
    with pytest.raises(
        flox.FloxError, match="needs 4 updates in each round, but a round has only 3"
    ):
        federate(DeltaTrainer(), "abc", strategy=strategy)
    with pytest.raises(flox.FloxError, match="a round has only 2"):
        federate(DeltaTrainer(), "abcde", strategy=strategy, selector=RandomSelector(2))
    configs = {"broken": {"delta": "x"}} | {name: {} for name in "abc"}
    with pytest.raises(flox.FloxError, match="3 of 4 endpoints succeeded, and it needs 4 updates"):
        federate(DeltaTrainer(), configs, strategy=strategy).run(1)


def test_half_cannot_be_cut_from_each_side():
    with pytest.raises(flox.FloxError, match=r"fraction must be .* below 0\.5"):
        TrimmedMean(0.5)


@pytest.mark.parametrize("count", range(1, 13))
def test_the_median_of_few_large_updates(count):
    rows = np.random.default_rng(count).integers(-9, 9, (count, 5_000)).astype("f4")
    fold = Median().begin({"w": rows[0]})
    for row in rows:
        fold.add(flox.Update({"w": row}, 1))
    assert np.array_equal(fold.result()["w"], np.median(rows, axis=0))
