"""A new operation: what its reply may hold, and what a site makes of its kind of release."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest

import flox
from flox.client.entry import execute
from flox.client.operations import OPERATIONS
from flox.client.operations.base import Operation, Output, ReplySize
from flox.client.policy.releases import RELEASES
from flox.controller.dispatch.round_model import RoundModel
from flox.core.messages import Reply, Request
from flox.display.watcher import Watcher
from flox.transfer.code.program import Program


@dataclass(frozen=True)
class Ones(Operation):
    kind = "ones"
    release = "raw rows"
    takes_model = True

    size: int = 1
    limit: int = 80

    def reply_size(self, model, extras):
        return ReplySize(8, self.limit)

    def perform(self, inputs):
        return Output({"samples_count": 5}, {"values": np.ones(self.size, "f4")})

    def accept(self, result, arrays, model):
        return arrays["values"].tolist()


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """The status of an operation at an endpoint in this process, and its value or error."""
    monkeypatch.setitem(OPERATIONS, "ones", Ones)

    def ask(operation, policy=None):
        if policy:
            (tmp_path / "policy.yaml").write_text(policy)
            monkeypatch.setenv("FLOX_SITE_POLICY", str(tmp_path / "policy.yaml"))
        weights = {"values": np.zeros(1, "f4")}
        with (
            ThreadPoolExecutor(1) as thread,
            flox.ExecutorBackend(thread) as backend,
            closing(RoundModel(0, weights)) as model,
        ):
            endpoints = [flox.Endpoint("a", backend=backend)]
            federation = flox.Controller(endpoints, flox.trainers.DeltaTrainer())._federation
            exchange = federation.exchange("run", Watcher(), retries=0)
            attempt = exchange.attempt(operation, federation.roster.members["a"], {}, model)
            (end,) = [(a.reply.status, a.value or a.reply.error) for a in exchange.ask([attempt])]
            return end

    return ask


def test_a_reply_may_have_any_size_within_the_declared_limit(ask):
    assert [ask(Ones(size)) for size in (3, 20)] == [("ok", [1] * 3), ("ok", [1] * 20)]
    assert ask(Ones(21)) == ("rejected", "the update has 84 bytes, and this model allows 80")
    assert ask(Ones(limit=0))[0] == "rejected"


def test_a_site_refuses_a_kind_of_release_that_it_does_not_know(ask):
    status, error = ask(Ones(), "min_samples: 1")
    assert status == "rejected" and "releases 'raw rows', for which this site has no rules" in error


def test_arrays_cannot_leave_under_a_kind_that_has_none(ask, monkeypatch):
    monkeypatch.setattr(Ones, "release", "scores")
    status, error = ask(Ones(), "min_samples: 1")
    assert status == "rejected" and "a release of 'scores' may hold no arrays" in error


def test_a_new_operation_that_releases_an_update_gets_the_sites_rules(ask, monkeypatch):
    monkeypatch.setattr(Ones, "release", "update")
    assert ask(Ones(), "privacy: {clip_norm: 0.25, noise_multiplier: 0}") == ("ok", [0.25])
    assert "must rest on 6 rows" in ask(Ones(), "min_samples: 6")[1]


def test_every_built_in_operation_has_rules():
    assert {operation.release for operation in OPERATIONS.values()} == RELEASES.keys()


@pytest.mark.parametrize(
    ("kind", "arguments", "policy", "status", "cause"),
    [
        ("sing", {}, None, "error", "has no operation 'sing'"),
        ("train", {"masked": True}, None, "error", "with the arguments ['masked']"),
        ("sing", {}, "min_samples: 1", "rejected", "this site knows no operation 'sing'"),
        ("train", {"rules": [["os:system", {}]]}, None, "error", "no gradient rule 'os:system'"),
    ],
)
def test_what_an_endpoint_does_not_know_is_named(
    tmp_path, monkeypatch, kind, arguments, policy, status, cause
):
    if policy:
        (tmp_path / "policy.yaml").write_text(policy)
        monkeypatch.setenv("FLOX_SITE_POLICY", str(tmp_path / "policy.yaml"))
    program = Program({"client": flox.Client(), "trainer": flox.trainers.DeltaTrainer()})
    text, update = execute(Request("t", kind, {}, arguments).encode(), program, dict)
    reply = Reply.decode(text)
    assert (reply.status, update) == (status, []) and cause in reply.error


def test_no_fingerprint_leaves_with_a_task_that_counts_no_rows(tmp_path, monkeypatch):
    class Own(flox.Client):
        pass

    (tmp_path / "rows.csv").write_text("1,2")
    (tmp_path / "policy.yaml").write_text("min_samples: 30")
    monkeypatch.setenv("FLOX_SITE_POLICY", str(tmp_path / "policy.yaml"))
    program = Program({"client": Own(), "trainer": flox.trainers.DeltaTrainer()})
    request = Request("t", "local", {"path_dir": str(tmp_path)}, is_recorded=True)
    reply = Reply.decode(execute(request.encode(), program, dict)[0])
    assert (reply.status, reply.result) == ("ok", {"site_policy": True})
