"""A user endpoint that stops takes its tasks along, while the service calls the endpoint online."""

import json
import os
import time
from types import SimpleNamespace

import pytest

import flox
from flox.backends.globus.calls import Address, Call, CallResult, Waiter
from flox.backends.globus.service import restarts
from tests.backends.globus.federating import error_of, eventually, statuses
from tests.rigs.globus import on_json


@pytest.fixture(autouse=True)
def frequent_greetings(monkeypatch):
    monkeypatch.setattr(restarts, "_GREETING_PAUSE", 1.0)
    monkeypatch.setattr(restarts, "_STARTUP_ALLOWANCE", 0.2)


@pytest.fixture
def start_file(engine):
    """What Globus writes when it starts a user endpoint. This one started an hour ago."""
    file = engine.folder / "endpoint.json"
    file.touch()
    os.utime(file, (time.time() - 3600,) * 2)
    yield file
    file.unlink(missing_ok=True)


def run_with_a_loss(controller):
    with pytest.warns(flox.FloxWarning, match="needed a retry"):
        return controller.run(1)


def test_a_task_is_given_up_only_once_its_user_endpoint_is_newer(globus, endpoint, start_file):
    def restart_after_two_greetings(answer):
        answers.append(answer)
        if len(answers) == 1:
            start_file.unlink()
        if len(answers) == 2:
            start_file.touch()
        return answer

    answers, endpoint.tasks_to_lose = [], 1
    endpoint.rewrite_result = on_json(restart_after_two_greetings)
    run = run_with_a_loss(globus.controller({"a": endpoint}, schedule=flox.Synchronous(retries=0)))

    assert statuses(run, "a") == ["lost", "ok"]
    assert "user endpoint that held the task stopped" in error_of(run, "a")
    old, unknown, new = (answer["uptime"] for answer in answers[:3])
    assert old > 3600 > new and unknown is None


def test_a_user_endpoint_that_cannot_start_again_has_lost_its_tasks(globus, endpoint):
    def react(progress):
        if progress.starts_clock and not backend.endings:
            endpoint.failures = ["Unable to start user endpoint process for flox [exit code: 73]"]

    endpoint.tasks_to_lose = 1
    backend = globus.backend(endpoint)
    backend.on_progress = react
    assert statuses(run_with_a_loss(globus.controller({"a": backend})), "a") == ["lost", "ok"]


def test_a_resumed_run_notices_a_restart_that_came_before_it(globus, endpoint, start_file):
    endpoint.tasks_to_lose = 1
    backend = globus.backend(endpoint)
    background = globus.controller({"a": backend}).start(1, progress=False)
    eventually(lambda: any(progress.starts_clock for progress in backend.progress))
    background.stop()
    time.sleep(1)
    start_file.touch()

    backend = globus.backend(endpoint)
    assert statuses(globus.controller({"a": backend}).run(1), "a")[-1] == "ok"
    assert len({progress.backend_task_id for progress in backend.progress} - {None}) == 2


@pytest.mark.parametrize(
    ("accepted", "seen_waiting", "is_lost"),
    [
        pytest.param(0, None, True, id="taken long before the start"),
        pytest.param(800, None, False, id="it may have caused the start"),
        pytest.param(0, 990, False, id="queued until the start"),
        pytest.param(0, 500, True, id="queued, then taken long before the start"),
        pytest.param(0, 2100, False, id="its status lags behind the greeting's answer"),
        pytest.param(0, 2400, True, id="it still seems to wait long after that answer"),
    ],
)
def test_which_calls_a_start_has_lost(monkeypatch, accepted, seen_waiting, is_lost):
    """The user endpoint started at 1000 s and is greeted at 2000 s. The allowance is 300 s."""
    monkeypatch.undo()
    address, ended = Address("endpoint", "{}", None), []
    call = Call(address, {})
    call.waiters.add(Waiter())
    call.accepted("task", accepted)
    call.seen_waiting_at = seen_waiting or call.seen_waiting_at
    greeting = restarts._Greeting(Call(address, {}), sent_at=2000)
    greeting.call.end(CallResult({"uptime": 1000.0}, 0))
    poller = SimpleNamespace(end=lambda call, _: ended.append(call))
    watch = restarts.RestartWatch(SimpleNamespace(window=10), poller, None, None)
    watch._greetings[address] = greeting
    monkeypatch.setattr(restarts, "time", SimpleNamespace(time=lambda: 2001))

    watch._watch(address, [call])
    assert ended == [call] * is_lost


def test_a_task_that_queued_while_the_endpoint_was_offline_runs_once(
    globus, endpoint, start_file, monkeypatch
):
    def journalled():
        (entry,) = globus.folder.glob("run/journal/**/*.json")
        return json.loads(entry.read_text())["accepted_at"]

    monkeypatch.setattr(restarts, "_STARTUP_ALLOWANCE", 2.0)
    endpoint.go_offline()
    trainer = flox.trainers.DeltaTrainer(sleep=4)  # Long enough for a greeting to be answered.
    background = globus.controller({"a": endpoint}, trainer).start(1, progress=False)
    try:
        eventually(lambda: len(globus.submitted()) >= 3)  # The task, and two greetings.
        start_file.touch()
        endpoint.resume()
        eventually(lambda: journalled() > start_file.stat().st_mtime)  # For a resumed run.
        assert statuses(background.wait(), "a") == ["ok"]
    finally:
        background.stop()
