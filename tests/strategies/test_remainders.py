"""Large tensors, over several rounds, against master weights in float64."""

import ml_dtypes
import numpy as np
import pytest

import flox
from flox.core.weights import BLOCK_ELEMENTS, copy_of
from flox.strategies import FedAvg, FedAvgM, FedNova, TrimmedMean
from tests.strategies.rounds import Server, bits

SIZE = 2 * BLOCK_ELEMENTS + 5
SHORT_AND_USUAL = [np.float32, np.float16, ml_dtypes.bfloat16]


def next_up(tensor, units):
    return (
        (tensor.view(f"u{tensor.itemsize}") + units)
        .astype(f"u{tensor.itemsize}")
        .view(tensor.dtype)
    )


@pytest.mark.parametrize("dtype", SHORT_AND_USUAL)
@pytest.mark.parametrize(
    "strategy", [FedAvg(), FedAvgM(1, 0), FedNova(), FedAvg(aggregator=TrimmedMean(0))], ids=type
)
def test_small_steps_add_up_wherever_in_a_tensor_they_are(strategy, dtype):
    index = np.arange(SIZE)
    creeps = {
        "early": index < BLOCK_ELEMENTS,
        "late": index > BLOCK_ELEMENTS,
        "scattered": index % 97 == 0,
        "frozen": index < 0,
    }
    start = np.random.default_rng(0).uniform(1.1, 1.6, SIZE).astype(dtype)
    server = Server(strategy, dict.fromkeys(creeps, start))
    for _ in range(4):
        ahead = {name: next_up(w, creeps[name]) for name, w in server.model.items()}
        server.play(
            [flox.Update(w, 1, steps=1) for w in (server.model, ahead, *[server.model] * 2)]
        )
    assert bits(server.model) == bits({name: next_up(start, creeps[name]) for name in creeps})


@pytest.mark.parametrize("dtype", SHORT_AND_USUAL)
@pytest.mark.parametrize("every", [1, 97])
def test_pruning_gives_zeros_and_leaves_the_other_remainders(dtype, every):
    creeps, pruned = np.arange(SIZE) % every == 0, np.arange(SIZE) % 3 == 0
    start = np.full(SIZE, 1.5, dtype)
    server = Server(FedAvg(), {"w": start})
    for prunes in (False, True, True):
        ends = [next_up(server.model["w"], creeps * units) for units in (0, 1, 0)]
        for end in ends if prunes else ():
            end[pruned] = 0
        server.play([flox.Update({"w": end}, 1) for end in ends])
    assert np.array_equal(server.model["w"], np.where(pruned, 0, next_up(start, creeps)))


@pytest.mark.parametrize("strategy", [FedAvg(), FedAvgM(), FedNova()], ids=type)
def test_a_round_changes_neither_the_updates_nor_the_checkpoint_before(strategy):
    server = Server(strategy, {"w": np.ones(SIZE, "f4"), "b": np.ones(SIZE, "f4")}, buffers="b")
    for _ in range(3):
        updates = [server.shifted(change, steps=2) for change in (0, 2e-7, 0)]
        given = [server.model, server.latest.strategy_state, *(u.weights for u in updates)]
        copies = list(map(copy_of, given))
        server.play(updates)
        assert list(map(bits, given)) == list(map(bits, copies))


def test_remainders_find_their_tensors_in_a_model_of_another_order():
    server = Server(FedAvg(), {name: np.ones(3, "f2") for name in "ab"})
    for _ in range(4):
        ahead = server.model | {"a": next_up(server.model["a"], 1)}
        server.play([flox.Update(ahead, 1), flox.Update(server.model, 3)])
        first = next(iter(server.model))
        server.model[first] = server.model.pop(first)
    assert (server.model["a"][0], server.model["b"][0]) == (1 + 2**-10, 1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_finite_short_float_comes_through_with_its_bits(dtype):
    every = np.arange(2**16, dtype="u2").view(dtype)
    with np.errstate(invalid="ignore"):
        model = {"w": np.tile(every[np.isfinite(every)], 3)}
    server = Server(FedAvg(), model)
    server.play([flox.Update(model, count) for count in (1, 2)])
    assert (bits(server.model), server.latest.strategy_state) == (bits(model), {})
