"""The policy's file, and what `check` shows of it."""

import codecs
import os

import pytest

from flox.client.globus_entry import answer
from flox.core.messages import Reply
from flox.core.version import PROTOCOL_VERSION
from flox.trainers import DeltaTrainer


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        ("", "expected keys with values"),
        ("# min_samples: 5", "expected keys with values"),
        ("min_sample: 5", "line 1: min_sample: unknown key 'min_sample'. Did you mean"),
        (
            "min_samples: 50\nmin_samples: 1",
            "line 2: min_samples: the key 'min_samples' is repeated",
        ),
        ("data_roots:\n#  - /data", "data_roots: it has no value"),
        ("data_roots: ['']", "is not a folder"),
        ("data_roots: [/no/such]", "line 1: data_roots[0]: it is not a folder"),
        ("allow_shipped_code: 'false'", "must be true or false"),
        ("allow_shipped_code: true\nallowed_code: [a:b]", "it means nothing"),
        ("allowed_code: [MLPTrainer]", "write it as module:name"),
        ("privacy: {clip_norm: 1}", "'noise_multiplier' is missing"),
        ("privacy: {clip_norm: .inf, noise_multiplier: 1}", "must be a number above 0"),
        ("allowed_code: [s3://key:secret@bucket]", "line 1 has a mistake, which `flox site"),
        ("privacy: {level: rows}", "there is no level 'rows'"),
        ("privacy: {level: record, delta: 1}", "must be a number above 0 and below 1"),
        ("privacy: {level: record, epsilon: 3}", "Did you mean 'max_epsilon'"),
        ("privacy: {max_epsilon: 3}", "'clip_norm' is missing"),
        ("privacy: {clip_norm: 1, noise_multiplier: 0, max_epsilon: 3}", "no update is within"),
        ("max_epsilon: 3", "unknown key 'max_epsilon'"),
        ("metrics:", "it has no value"),
        ("metrics: loss, accuracy", "put several names in brackets"),
        ("expires: 01.02.2030", "year-month-day"),
        ("expires: 2030-02-30", "year-month-day"),
        ("expires: 2030", "year-month-day"),
        ("alias: ''", "1 to 200 characters"),
        ("audit_log: a.jsonl\nledger: a.jsonl", "must be separate files"),
        ("allow_auc: 1", "must be true or false"),
        ("min_samples: [", "not valid YAML"),
    ],
)
def test_a_policy_that_is_missing_or_invalid_refuses_everything(site, content, cause):
    site.policy.unlink() if content is None else site.policy.write_text(content)
    assert cause in site.refuses("FLOX_SITE_POLICY", DeltaTrainer())
    (row,) = site.controller().check().rows
    assert (row["ok"], row["reachable"], cause in row["problem"]) == (False, True, True)
    greeting = answer({"protocol": PROTOCOL_VERSION, "op": "greet"})
    assert cause in Reply.decode(greeting["failure"]).error


@pytest.mark.parametrize(
    "encode", [lambda t: codecs.BOM_UTF8 + t.encode(), lambda t: t.encode("utf-16")]
)
def test_check_shows_a_policy_as_people_save_it(site, encode):
    text = (
        f"data_roots: {os.path.relpath(site.data, site.policy.parent)}/\r\nmin_samples: 1e1\r\n"
        "allowed_code:\r\n- flox.trainers.MLPTrainer\r\nsend_tracebacks: No\r\n"
        "stores: [s3://key:secret@bucket/flox/]"
    )
    site.policy.write_bytes(encode(text))
    report = site.controller().check()
    assert report.ok
    assert report.rows[0]["policy"] == {
        "data_roots": 1,
        "stores": ["s3://bucket/flox"],
        "allow_shipped_code": False,
        "allowed_code": ["flox.trainers:MLPTrainer"],
        "min_samples": 10,
        "send_tracebacks": False,
        "audit_log": False,
    }
    assert "min_samples" in str(report)
