import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from flox.core.encoding import MAX_HEADER_BYTES, decode, encode
from flox.core.errors import WeightsError
from flox.core.weights import DTYPE_CODES, as_weights

DTYPES = [name for name in DTYPE_CODES if name != "bfloat16"]
TENSORS = arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0))
WEIGHTS = st.dictionaries(st.text(max_size=8), TENSORS, max_size=5)


def facts(weights):
    return [(name, a.dtype, a.shape, a.tobytes()) for name, a in weights.items()]


def as_bytes(weights):
    return b"".join(encode(as_weights(weights)))


def with_header(table, body=b""):
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + body


@given(WEIGHTS)
def test_order_shapes_dtypes_and_bits_survive(weights):
    decoded = decode(bytearray(as_bytes(weights)))
    assert facts(decoded) == facts(weights)
    assert all(array.flags.aligned and array.flags.writeable for array in decoded.values())


@given(WEIGHTS)
def test_the_safetensors_library_agrees_both_ways(weights):
    assert sorted(facts(safetensors.numpy.load(as_bytes(weights)))) == sorted(facts(weights))
    theirs = safetensors.numpy.save(weights, metadata={"format": "np"})
    assert sorted(facts(decode(theirs))) == sorted(facts(weights))


def test_bfloat16_survives():
    weights = {"w": np.array([[1.5, -3e38]], ml_dtypes.bfloat16)}
    assert facts(decode(as_bytes(weights))) == facts(weights)


@pytest.mark.parametrize(
    "form", [np.asfortranarray, lambda a: a.astype(">f4"), lambda a: np.repeat(a, 2, 1)[:, ::2]]
)
def test_the_layout_in_memory_does_not_change_the_values(form):
    clean = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert facts(decode(as_bytes({"w": form(clean)}))) == facts({"w": clean})


def test_encoding_copies_nothing():
    array = np.zeros(2000, np.float32)
    assert np.shares_memory(np.frombuffer(encode({"w": array})[1], np.uint8), array)


def tensor(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not in the safetensors format"),
        ((MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}", "not in the safetensors format"),
        (with_header([1]), "malformed"),
        (with_header({"w": tensor()}, b"abc"), "holds 3 bytes of tensors instead of 4"),
        (with_header({"w": tensor("F8_E5M2")}, b"abcd"), "unsupported dtype F8_E5M2"),
        (with_header({"w": tensor(shape=[-1, -1])}, b"abcd"), "disagree"),
        (with_header({"w": tensor(), "v": tensor()}, b"abcd"), "overlap"),
        (with_header({"w": tensor(shape=[0, 2**62, 2**62], offsets=[0, 0])}), "malformed"),
    ],
)
def test_malformed_bytes_are_refused(content, cause):
    with pytest.raises(WeightsError, match=cause):
        decode(content)


@given(st.integers(0, 140), st.binary(min_size=1, max_size=4))
def test_damaged_bytes_are_refused_or_still_fill_the_buffer(position, damage):
    content = bytearray(as_bytes({"w": np.ones((2, 2), np.float32), "n": np.array(3)}))
    content[position : position + len(damage)] = damage
    try:
        decoded = decode(content)
    except WeightsError:
        return
    assert sum(array.nbytes for array in decoded.values()) == 24


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (None, "must be a dict of NumPy arrays, not NoneType"),
        ({1: np.zeros(1)}, "1 cannot be the name"),
        ({"w": np.array(["a"])}, "tensor 'w' has dtype <U1"),
        ({"w": [[1], [1, 2]]}, "tensor 'w' is not an array"),
    ],
)
def test_what_is_not_weights_is_refused(weights, cause):
    with pytest.raises(WeightsError, match=cause):
        as_weights(weights)
