"""The codec, against plain arithmetic on what went in."""

import pickle
import subprocess
import tracemalloc
import zlib
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from flox import Quantization
from flox.compression.base import left_over
from flox.compression.compressor import Compressor
from flox.core.encoding import encode
from flox.core.errors import SettingsError, WeightsError
from tests.rigs.other_python import other_python

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def noise(size, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(size).astype(dtype)


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


def encoded(start, end, step=1, seed=0, exact=(), residual=None):
    codec = Quantization(step)
    return codec.encode(start, end, exact=set(exact), seed=seed, residual=residual or {})


def sent(start, end, **options):
    return Quantization().decode(start, encoded(start, end, **options))


@pytest.mark.parametrize(("step", "least"), [(0.01, 3.4), (1, 14), (4, 75)])
def test_gaussian_changes_take_the_bytes_that_are_expected(step, least):
    start, end = {"w": noise(150_001)}, {"w": noise(150_001, 1)}
    size = len(encoded(start, end, step))
    assert start["w"].nbytes / size > least
    assert size == pytest.approx(Quantization(step).expected_bytes(start, set()), rel=0.15)


@pytest.mark.parametrize("step", [0.01, 0.3, 1])
def test_a_fine_step_is_within_one_step_and_right_on_average(step):
    change = np.random.default_rng(0).standard_t(2, 2000)
    change[7] = 300
    start, end = {"w": np.zeros(2000)}, {"w": change}
    errors = np.array([sent(start, end, step=step, seed=seed)["w"] - change for seed in range(200)])
    width = step * rms(change)
    assert 0.9 * width < np.abs(errors).max() < 1.005 * width
    assert np.abs(errors.mean(axis=0)).max() < 5 * 0.5 * width / np.sqrt(200)


@pytest.mark.parametrize("step", [1.5, 4, 100])
@pytest.mark.parametrize("kind", ["gaussian", "signs", "equal"])
def test_a_coarse_step_gets_nearer_and_its_residual_holds_all_the_rest(step, kind):
    change = {"gaussian": noise(3000), "signs": np.sign(noise(3000)), "equal": np.full(3000, 0.3)}
    change, model, residual = change[kind].astype(np.float64), {"w": np.zeros(3000)}, {}
    for number in range(30):
        meant = {"w": model["w"] + change}
        owed = change + residual.get("w", 0)
        model = sent(model, meant, step=step, seed=number, residual=residual)
        residual = left_over(meant, model, residual)
        assert rms(residual.get("w", 0)) < rms(owed)
    assert model["w"] + residual.get("w", 0) == pytest.approx(30 * change, abs=1e-9)
    assert step > 4 or rms(residual.get("w", 0)) < 12 * rms(change)


def test_the_smallest_tensors_keep_a_fine_step():
    sizes = {"wide": 30_000, "first": 400, "second": 1000, "third": 1000}
    end = {name: noise(size, size) for name, size in sizes.items()}
    decoded = sent({name: np.zeros_like(tensor) for name, tensor in end.items()}, end, step=4)
    assert [name for name in end if rms(decoded[name] - end[name]) < 0.5] == ["first", "second"]


def test_an_exact_tensor_that_moves_a_little_takes_fewer_bytes():
    start = {"variance": 1 + noise(5000) ** 2}
    end = {"variance": start["variance"] * (1 + noise(5000, 1) / 100)}
    payload = encoded(start, end, exact=["variance"])
    assert len(payload) < 0.7 * end["variance"].nbytes
    assert encode(Quantization().decode(start, payload)) == encode(end)


@pytest.mark.parametrize("step", [1, 2, 4])
def test_a_residual_is_kept_whole_up_to_a_step_of_two_and_fades_beyond(step):
    start, end = {"w": np.zeros(3000)}, {"w": noise(3000, dtype=np.float64)}
    _, decoded, residual = Compressor(Quantization(step)).encode_step(start, end, 0, {})
    share = {1: 0, 2: 1, 4: 0.8}[step]
    assert residual.get("w", np.zeros(3000)) == pytest.approx(share * (end["w"] - decoded["w"]))


@pytest.mark.parametrize("step", [1, 4])
def test_buffers_integers_and_tiny_tensors_are_exact(step):
    def model(seed):
        whole = np.random.default_rng(seed).integers(0, 2**62, 500)
        floats = {"variance": noise(5000, seed), "bias": noise(255, seed), "w": noise(256, seed)}
        shapes = {"scalar": np.array(seed, np.float32), "empty": np.zeros((0, 3), np.float32)}
        return floats | shapes | {"counts": whole, "flags": whole % 2 == 0}

    end, decoded = model(1), sent(model(0), model(1), step=step, exact=["variance"])
    assert [n for n in end if not np.array_equal(decoded[n], end[n])] == ["w"]
    assert [(n, a.dtype, a.shape) for n, a in decoded.items()] == [
        (n, a.dtype, a.shape) for n, a in end.items()
    ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_what_did_not_change_keeps_its_bits_and_costs_nothing(dtype):
    start = {"frozen": noise(300_000, dtype=dtype), "table": noise((5000, 64), dtype=dtype)}
    start["frozen"][0] = start["table"][0, 0] = -0.0
    end = {name: tensor.copy() for name, tensor in start.items()}
    end["table"][[70, 4000]] += noise((2, 64), 1, dtype)
    decoded = sent(start, end)
    assert len(encoded(start, end)) < 600
    assert decoded["frozen"].tobytes() == start["frozen"].tobytes()
    others = [np.delete(model["table"], [70, 4000], axis=0).tobytes() for model in (decoded, start)]
    assert others[0] == others[1]
    assert np.abs(decoded["table"].astype(float) - end["table"].astype(float)).max() < 0.1


@settings(max_examples=60)
@given(st.data(), st.sampled_from([np.float16, np.float32, np.float64]), st.sampled_from([0.01, 4]))
def test_any_finite_values_stay_finite(data, dtype, step):
    finite = {"allow_nan": False, "allow_infinity": False}
    start, end = ({"w": data.draw(arrays(dtype, 300, elements=finite))} for _ in range(2))
    assert np.isfinite(sent(start, end, step=step)["w"]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, 1e-44])
def test_what_cannot_be_rounded_arrives_as_it_is(value):
    start, end = {"w": np.zeros(300, np.float32)}, {"w": np.zeros(300, np.float32)}
    end["w"][5] = value
    assert sent(start, end)["w"].tobytes() == end["w"].tobytes()


def test_every_damaged_payload_is_rejected():
    start, end = ({"w": noise(400, seed), "b": noise(3, seed)} for seed in (0, 1))
    payload, decode = encoded(start, end), Quantization().decode
    for place in range(len(payload)):
        flipped = payload[:place] + bytes([payload[place] ^ 1]) + payload[place + 1 :]
        for damaged in (payload[:place], payload + bytes(place + 1)):
            with pytest.raises(WeightsError, match="compressed change"):
                decode(start, damaged)
        with suppress(WeightsError):  # A few bits are only padding.
            assert encode(decode(start, flipped)) == encode(decode(start, payload))


def test_a_payload_is_never_inflated_past_the_model():
    model, bomb = {"w": noise(1000)}, zlib.compress(bytes(10**8), 1)
    payload = encoded(model, model)[:5] + (len(bomb).to_bytes(8, "little") + bomb) * 10
    tracemalloc.start()
    with pytest.raises(WeightsError, match="past the model's size"):
        Quantization().decode(model, payload)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def test_an_older_numpy_rounds_and_decodes_to_the_same_bits():
    kinds = [np.float16, np.float32, np.float64]
    models = [{k.__name__: noise(70_000, seed, k) for k in kinds} for seed in (0, 1)]
    plain = [{name: tensor.tobytes() for name, tensor in model.items()} for model in models]
    script = """
import pickle, sys, numpy as np, flox
start, end = ({n: np.frombuffer(b, n) for n, b in m.items()} for m in pickle.load(sys.stdin.buffer))
for codec in map(flox.Quantization, (0.3, 4)):
    payload = codec.encode(start, end, exact=set(), seed=5, residual={})
    sys.stdout.buffer.writelines(a.tobytes() for a in codec.decode(start, payload).values())
"""
    done = subprocess.run(
        [other_python(), "-c", script], input=pickle.dumps(plain), capture_output=True, check=True
    )
    here = [a.tobytes() for step in (0.3, 4) for a in sent(*models, step=step, seed=5).values()]
    assert done.stdout == b"".join(here)


@pytest.mark.parametrize("step", [0, -1, 0.001, 101, float("nan"), "1", True])
def test_a_step_out_of_range_is_refused(step):
    with pytest.raises(SettingsError, match="step must be"):
        Quantization(step)
