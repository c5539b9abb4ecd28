"""The log says why a task waits, once for each change."""

import logging

import pytest

from flox.backends.globus import limits
from tests.backends.contract_trainers import Shift
from tests.backends.globus.federating import TEN_KILOBYTES, eventually


@pytest.fixture(autouse=True)
def verbose(caplog):
    caplog.set_level(logging.DEBUG, "flox")
    yield
    ours = [record for record in caplog.get_records("call") if record.name.startswith("flox")]
    assert max(record.levelno for record in ours) == logging.INFO


def lines(caplog, text):
    return [message for message in caplog.messages if text in message]


@pytest.mark.parametrize(
    ("hold", "reason", "status"),
    [
        ("wait_for_nodes", "in the cluster's queue", "waiting-for-nodes"),
        ("go_offline", "the endpoint is offline", "waiting-for-ep"),
    ],
)
def test_a_held_task_is_logged_once_with_the_services_status(
    globus, service, endpoint, caplog, hold, reason, status
):
    getattr(endpoint, hold)()
    background = globus.controller({"a": endpoint}).start(1, progress=False)
    try:
        eventually(lambda: lines(caplog, reason))
        polls = len(service.requests_to("batch_status"))
        eventually(lambda: len(service.requests_to("batch_status")) > polls + 3)
    finally:
        endpoint.resume()
        (task,) = background.wait().tasks
    (line,) = lines(caplog, f"call {task['backend_task_id']}: {status}")
    assert len(lines(caplog, reason)) == 1
    assert line.startswith("endpoint 'a', train task ")
    assert not lines(caplog, "went offline while the task ran")
    assert lines(caplog, "logging in to Globus")


def test_failed_requests_are_logged(globus, service, endpoint, caplog):
    service.fail("submit", 429, times=3)
    service.fail("batch_status", 503)
    globus.controller({"a": endpoint}).run(1)
    assert len(lines(caplog, "a submit failed; backing off for")) == 3
    assert len(lines(caplog, "trying again: the Globus service has too many requests")) == 1
    assert lines(caplog, "no news: the Globus service is failing (503")


def test_waiting_for_the_rate_limit_is_logged(globus, endpoint, caplog, monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS", limits.RESERVED_FOR_POLLS + 1)
    monkeypatch.setattr(limits, "WINDOW", 3.21)  # So a limiter of its own, with one submit in it.
    globus.controller({"a": endpoint}).run(1)
    assert lines(caplog, "the Globus rate limit holds the next submit for")


def test_each_piece_is_logged(globus, endpoint, small_pieces, caplog):
    globus.controller({"a": endpoint}, Shift(TEN_KILOBYTES)).run(1)
    assert len(lines(caplog, "the model goes ahead of it in 3 pieces")) == 1
    assert len(lines(caplog, f"sent a piece of the model to endpoint {endpoint.id}")) == 3
    fetched = [line.rpartition(": ")[2] for line in lines(caplog, "fetched piece")]
    assert fetched == [f"fetched piece {number} of 3" for number in (1, 2, 3)]


def test_no_secret_is_logged(globus, endpoint, caplog, tmp_path):
    store, config = f"file://{tmp_path}/store?signature=hunter2", {"worker_init": "TOKEN=hunter2"}
    backend = globus.backend(endpoint, store=store, user_endpoint_config=config)
    globus.controller({"a": backend}).run(1)
    assert lines(caplog, f"uploading the model to file://{tmp_path}/store")
    assert "hunter2" not in caplog.text
