"""Whatever an endpoint sends, each decoder gives a value or one of flox's own refusals."""

import json
from contextlib import closing, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flox.backends.globus.calls import CallError
from flox.backends.globus.service.function import read_report
from flox.client.operations.evaluate import Evaluate
from flox.client.operations.train import Train
from flox.core.encoding import decode
from flox.core.errors import WeightsError
from flox.core.messages import Reply
from flox.core.version import PROTOCOL_VERSION
from flox.workers.scratch import Scratch

NUMBERS = st.integers(-2, 40) | st.sampled_from([2**31, 2**63, 10**400]) | st.floats()
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
MODEL = {"w": np.zeros(2, np.float32)}


def some_of(*keys):
    return st.dictionaries(st.sampled_from(keys), JSON, max_size=2)


@given(
    changes=some_of("dtype", "shape", "data_offsets")
    | st.fixed_dictionaries({"shape": st.lists(NUMBERS, max_size=4)}),
    size=st.sampled_from([0, 8, 8, 8, 16]),
)
def test_any_header_gives_tensors_that_fill_the_body_or_is_refused(changes, size):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, size]} | changes})
    with suppress(WeightsError):
        weights = decode(len(header).to_bytes(8, "little") + header.encode() + bytes(size))
        assert weights["w"].nbytes == size


@given(some_of("protocol", "status", "error", "traceback", "result", "state_version", "foreseen"))
def test_any_reply_has_fields_of_the_right_types(changes):
    reply = Reply.decode(json.dumps(json.loads(Reply("ok").encode()) | changes))
    assert reply.status in ("ok", "rejected")
    assert [type(reply.error), type(reply.traceback), type(reply.result)] == [str, str, dict]


@given(some_of("samples_count", "metrics", "steps", "counts"))
def test_any_result_is_sound_or_is_refused(changes):
    result = {"samples_count": 1} | changes
    with suppress(WeightsError):
        update = Train().accept(result, MODEL, MODEL)
        assert all(
            type(n) is int and 0 < n <= 10**12 for n in (update.samples_count, update.steps or 1)
        )
        assert type(update.metrics) is dict
    with suppress(WeightsError):
        assert np.isfinite(
            list(map(float, Evaluate().accept(result, {}, MODEL).counts.values()))
        ).all()


@pytest.fixture(scope="module")
def scratch():
    with closing(Scratch()) as scratch:
        yield scratch


@given(
    fields=some_of("protocol", "data", "failure", "module", "executable", "unimportable", "flox"),
    report=some_of("result", "exception", "reason"),
)
def test_any_globus_result_is_an_answer_or_a_fault(scratch, fields, report):
    text = "11\n" + json.dumps({"protocol": PROTOCOL_VERSION} | fields)
    for candidate in ({"result": text}, report):
        with suppress(CallError):
            assert read_report(candidate, scratch).fields["protocol"] == PROTOCOL_VERSION
