"""A controller that cannot hear the service, or is suspended, loses no result that was in time."""

import shutil
import signal
import time

import pytest
import requests

import flox
from flox.backends.globus import limits
from flox.workers import scratch
from tests.backends.contract_trainers import Shift
from tests.backends.globus.federating import PATIENCE, TEN_KILOBYTES, eventually, statuses


@pytest.fixture
def warm(globus, endpoint):
    """The endpoint, with workers that have started."""
    globus.controller(dict.fromkeys("ab", endpoint), folder="warm-up").run(1)
    return endpoint


@pytest.mark.parametrize("limit", ["timeout", "round_timeout"])
def test_a_result_is_used_though_polls_fail_past_the_deadline(globus, service, warm, limit):
    service.fail("batch_status", 503, times=8)  # With the pauses, over four windows.
    schedule = flox.Synchronous(**{limit: 2})
    run = globus.controller(dict.fromkeys("ab", warm), schedule=schedule).run(1)
    assert [task["status"] for task in run.tasks] == ["ok", "ok"]
    assert run.weights["w"].tolist() == [1, 2, 3, 4]


def test_a_task_that_is_unfinished_after_an_outage_is_overdue(globus, service, endpoint):
    service.fail("batch_status", 503, times=5)
    endpoint.tasks_to_lose = 1
    with pytest.raises(flox.FloxError, match=r"\(timeout\)"):
        globus.controller({"a": endpoint}, schedule=flox.Synchronous(timeout=0.5)).run(1)
    assert service.requests_to("batch_status")[-1].status == 200


@pytest.mark.parametrize("limit", ["timeout", "round_timeout"])
def test_an_outage_without_end_is_not_waited_out(globus, service, endpoint, monkeypatch, limit):
    if limit == "timeout":
        monkeypatch.setattr(limits, "LONGEST_OUTAGE", 1)
    else:
        monkeypatch.setattr("flox.controller.dispatch.deadlines._LONGEST_OVERTIME", 0.5)
    service.fail("batch_status", 503, times=10_000)
    with pytest.raises(flox.FloxError, match=r"\(timeout\).*no news"):
        globus.controller({"a": endpoint}, schedule=flox.Synchronous(**{limit: 1})).run(1)


@pytest.mark.parametrize("route", ["submit", "batch_status"])
def test_a_token_that_expired_during_an_outage_gets_its_tries(globus, service, endpoint, route):
    service.fail(route, 503, times=3)
    service.fail(route, 401)
    run = globus.controller({"a": endpoint}, schedule=flox.Synchronous(retries=0)).run(1)
    assert statuses(run, "a") == ["ok"]
    assert [request.status for request in service.requests_to(route)][:4] == [503, 503, 503, 401]


def test_a_network_that_goes_down_between_rounds_is_waited_for(globus, endpoint, monkeypatch):
    def send(session, request, **options):
        if outage:
            raise outage.pop()
        return usual(session, request, **options)

    def cut_the_network(event):
        if event.row["round"] == 1:
            outage.extend(requests.ConnectionError() for _ in range(3))

    outage, usual = [], requests.Session.send
    monkeypatch.setattr(requests.Session, "send", send)
    monkeypatch.setattr("flox.backends.globus.service.api.TRIES", 2)
    controller = globus.controller({"a": endpoint}, schedule=flox.Synchronous(retries=0))
    assert statuses(controller.run(2, callbacks=[cut_the_network]), "a") == ["ok", "ok"]


def test_a_result_that_came_while_the_controller_was_suspended_is_used(globus, service, warm):
    source = """
endpoint = flox.Endpoint("a", backend=GlobusBackend(sys.argv[1]))
schedule = flox.Synchronous(timeout=2)
controller = flox.Controller([endpoint], flox.trainers.DeltaTrainer(), schedule=schedule)
print(controller.run(1, progress=False).tasks[0]["status"])
"""
    warm.wait_for_nodes()
    polls = len(service.requests_to("batch_status"))
    with globus.start_script(source, warm.id) as controller:
        eventually(lambda: len(service.requests_to("batch_status")) > polls)
        controller.send_signal(signal.SIGSTOP)
        warm.resume()
        eventually(lambda: not service.tasks.states())
        time.sleep(2.5)
        controller.send_signal(signal.SIGCONT)
        assert controller.communicate(timeout=PATIENCE)[0] == "ok\n"


def test_pieces_come_in_after_the_temporary_folder_is_removed(
    globus, endpoint, small_pieces, tmp_path, monkeypatch
):
    def clear(progress):
        for folder in memory.glob("flox-*"):
            shutil.rmtree(folder, ignore_errors=True)

    (memory := tmp_path / "shm").mkdir()
    monkeypatch.setattr(scratch, "SHARED_MEMORY", memory)
    monkeypatch.setattr(scratch, "HEAP_BUDGET", 0)
    backend = globus.backend(endpoint)
    backend.on_progress = clear
    run = globus.controller({"a": backend}, Shift(TEN_KILOBYTES)).run(2)
    assert statuses(run, "a") == ["ok", "ok"]
    assert run.weights["w"][:3].tolist() == [2, 3, 4]
