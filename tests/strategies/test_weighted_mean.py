import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flox import Update
from flox.strategies import WeightedMean


def mean_of(dtype, *weighted):
    arrays = [(np.array(values, dtype), count) for values, count in weighted]
    fold = WeightedMean().begin({"w": arrays[0][0]})
    for array, count in arrays:
        fold.add(Update({"w": array}, count))
    mean = fold.result()["w"]
    assert isinstance(mean, np.ndarray)
    assert (mean.dtype, mean.shape) == (arrays[0][0].dtype, arrays[0][0].shape)
    return mean


@given(st.lists(st.tuples(st.floats(-1e6, 1e6), st.integers(1, 10**9)), min_size=1, max_size=9))
def test_floats_match_the_exact_mean(weighted):
    exact = sum(Fraction(v) * n for v, n in weighted) / sum(n for _, n in weighted)
    assert float(mean_of(np.float64, *weighted)) == pytest.approx(float(exact), abs=1e-8)


@given(st.data(), st.sampled_from(["int8", "uint8", "int64", "uint64"]))
def test_integers_take_the_exact_mean_rounded_half_to_even(data, dtype):
    values = st.integers(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    counts = st.integers(1, 3) | st.integers(1, 2**53)
    weighted = data.draw(st.lists(st.tuples(values, counts), min_size=1, max_size=5))
    exact = Fraction(sum(v * n for v, n in weighted), sum(n for _, n in weighted))
    assert int(mean_of(dtype, *weighted)) == round(exact)


def test_booleans_go_with_the_weighted_majority():
    assert mean_of(bool, ([True, False], 2), ([False, True], 1)).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_short_floats_do_not_overflow_with_a_million_samples(dtype):
    assert float(mean_of(dtype, (49152, 10**6), (16384, 10**6))) == 32768


def test_short_floats_are_summed_in_float32():
    updates = [(1, 1)] * 3000 + [(2, 1)] * 1000  # In float16, each later step would round to 0.
    assert float(mean_of(np.float16, *updates)) == 1.25


def test_huge_values_of_opposite_signs_do_not_overflow():
    assert mean_of(np.float32, ([3e38, 1], 1), ([-3e38, 3], 1)).tolist() == [0, 2]


def test_a_tensor_on_which_all_agree_keeps_its_bits():
    frozen = np.random.default_rng(0).normal(size=200_000).astype(np.float32)
    assert np.array_equal(mean_of(np.float32, (frozen, 7), (frozen, 13), (frozen, 1001)), frozen)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
def test_an_empty_tensor_stays_empty(dtype):
    assert mean_of(dtype, (np.zeros((0, 3)), 1), (np.zeros((0, 3)), 2)).shape == (0, 3)


@pytest.mark.parametrize(("spread", "models"), [(0, 1), (1, 3)])
def test_a_frozen_model_is_folded_in_one_copy_and_any_other_in_a_few(spread, models):
    updates = [{"w": np.full(1_000_000, 1 + spread * index, np.float32)} for index in range(2)]
    tracemalloc.start()
    fold = WeightedMean().begin(updates[0])
    for count in range(1, 80):
        fold.add(Update(updates[count % 2], count))
    fold.result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (models + 0.1) * updates[0]["w"].nbytes
