"""Rounds in which several versions of the model are out at once."""

import numpy as np
import pytest

import flox
from flox.backends.globus import limits
from flox.backends.globus.calls import Address, Call, Waiter
from flox.backends.globus.service.connection import Connection
from flox.backends.globus.tasks.monitor import CallMonitor
from flox.backends.globus.tasks.upload import PieceUpload
from flox.core.messages import Request
from flox.transfer.broadcast import Broadcast
from tests.backends.contract_trainers import Corrected, Scoring, Shift
from tests.backends.globus.federating import TEN_KILOBYTES, eventually, statuses
from tests.rigs.globus import on_json

pytestmark = pytest.mark.usefixtures("small_pieces")
AT_ONCE = flox.Asynchronous(buffer_size=1)


@pytest.fixture
def queued(service, engine):
    endpoint = service.add_endpoint(engine)
    endpoint.wait_for_nodes()
    return endpoint


def test_a_cache_keeps_no_model_that_only_another_endpoint_needs(globus, endpoint, queued):
    held = []
    places = {"quick": endpoint, "slow": queued}
    controller = globus.controller(places, Shift(TEN_KILOBYTES), schedule=AT_ONCE)
    controller.run(3, callbacks=[lambda event: held.append(len(globus.cached()))])
    assert held == [2] * 3  # The model and the update.


def test_a_run_that_ends_with_a_task_out_leaves_no_pieces(globus, endpoint):
    def lose_the_silent_ones(arguments):
        endpoint.tasks_to_lose = int('"silent"' in arguments[0].get("request", ""))
        return arguments

    endpoint.rewrite_arguments = on_json(lose_the_silent_ones)
    places = dict.fromkeys(["quick", "silent"], globus.backend(endpoint))
    run = globus.controller(places, Shift(TEN_KILOBYTES), schedule=AT_ONCE).run(2)
    assert statuses(run, "silent") == ["aborted"]
    eventually(lambda: not globus.cached())


def test_a_model_that_made_way_for_a_newer_one_is_sent_again(globus, endpoint):
    old, new = (Broadcast({"w": np.full(TEN_KILOBYTES, fill, np.float32)}) for fill in (1, 2))
    request = Request("1", "train", {"round": 1}, run_id="run", state_dir=str(globus.folder))
    connection = Connection.acquire(globus.client)
    site = connection.site(Address(endpoint.id, "{}", None))

    def is_sent(model):
        monitor = CallMonitor(task=None, connection=connection, report=None)
        with PieceUpload.of(connection, site, request, model) as upload:
            upload.send_pieces(monitor)
            assert upload.source["name"] not in [name for _, name in site.stale]
        return monitor.bytes_sent > 0

    try:
        assert list(map(is_sent, [old, old, new, old])) == [True, False, True, True]
    finally:
        connection.release()


def test_a_preempted_task_runs_again_on_its_old_model(impatient, globus, service, endpoint, queued):
    queued.failures = [""] * 3 + ["ManagerLost"]  # Three pieces, then the task.
    controller = globus.controller(
        {"quick": endpoint, "slow": queued}, Shift(TEN_KILOBYTES), schedule=AT_ONCE
    )

    def swap_after_two_rounds(event):
        if event.row["round"] == 2:
            eventually(lambda: len(service.tasks.states()) == 4)
            endpoint.wait_for_nodes()
            queued.resume()

    with pytest.warns(flox.FloxWarning, match="needed a retry"):
        run = controller.run(3, callbacks=[swap_after_two_rounds])
    slow = [(task["status"], task["staleness"]) for task in run.tasks if task["endpoint"] == "slow"]
    assert slow == [("lost", 2), ("ok", 2)]
    assert run.weights["w"][:4] == pytest.approx(np.arange(4) + 2 + 3**-0.5)


@pytest.mark.parametrize("way", ["pieces", "store"])
def test_endpoints_score_each_model_while_older_ones_train(globus, endpoint, tmp_path, way):
    store = tmp_path / "store" if way == "store" else None
    places = {name: globus.backend(endpoint, store=store) for name in "abc"}
    options = {"config": {"evaluate": True}, "schedule": flox.Asynchronous(buffer_size=2)}
    first = []
    run = globus.controller(places, Scoring(TEN_KILOBYTES), **options).run(
        3, callbacks=[lambda event: first.append(event.weights["w"][0])]
    )
    assert [row["eval_score"] for row in run.rounds] == pytest.approx(first)
    assert {task["status"] for task in run.tasks} <= {"ok", "aborted"}


@pytest.mark.parametrize("way", ["pieces", "store"])
def test_a_strategys_extras_travel_with_the_model(globus, endpoint, tmp_path, way):
    backend = globus.backend(endpoint, store=tmp_path / "store" if way == "store" else None)
    options = {"config": {"tasks_per_endpoint": 2}, "strategy": flox.strategies.Scaffold()}
    run = globus.controller({"a": backend}, Corrected(TEN_KILOBYTES), **options).run(2)
    assert [task["train_offset"] for task in run.tasks] == [0, 0, 1, -1]


def test_an_endpoint_that_keeps_getting_work_does_not_starve_another(
    globus, service, endpoint, queued, monkeypatch
):
    monkeypatch.setattr(limits, "SUBMIT_BYTES", 1)  # Each call fills a submit, as a piece does.
    monkeypatch.setattr("flox.backends.globus.service.sender._BATCHING_DELAY", 0)
    order = [endpoint.id, queued.id, endpoint.id, endpoint.id]
    calls = [Call(Address(id, "{}", None), {"op": "greet"}) for id in order]
    connection = Connection.acquire(globus.client)
    try:
        with connection._lock:
            for call in calls:
                connection.send(call, Waiter())
        eventually(lambda: all(call.id for call in calls))
    finally:
        connection.release()
    assert [request.endpoint for request in service.requests_to("submit")] == order
