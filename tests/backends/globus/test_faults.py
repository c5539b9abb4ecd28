"""Whatever befalls one endpoint gets a status and a reason, and costs no other its update."""

import subprocess
import sys
import time

import pytest
from globus_compute_sdk.serialize import DillDataBase64, JSONData, PureSourceTextInspect
from parsl.executors.high_throughput.errors import ManagerLost

import flox
from flox.backends.globus.calls import CallError
from flox.backends.globus.service import function
from flox.backends.globus.service.errors import TRIES
from tests.backends.contract_trainers import Remembering
from tests.backends.globus.federating import error_of, eventually, statuses
from tests.rigs.globus import on_json


@pytest.fixture
def bad(service, engine):
    return service.add_endpoint(engine)


@pytest.fixture
def beside_a_good_one(globus, endpoint):
    def run(bad, *, rounds=1, trainer=None, config=None, **schedule):
        backends = {"good": globus.backend(endpoint), "bad": globus.backend(bad)}
        backends["good"].timed_rounds, backends["bad"].timed_rounds = [], [1]
        controller = globus.controller(
            backends,
            trainer,
            configs={"bad": config},
            schedule=flox.Synchronous(**{"retries": 0, **schedule}),
        )
        with pytest.warns(flox.FloxWarning, match="'bad'"):
            finished = controller.run(rounds)
        assert statuses(finished, "good") == ["ok"] * rounds
        return finished

    return run


def test_an_offline_endpoint_that_refuses(bad, beside_a_good_one):
    bad.go_offline(refuse=True)
    run = beside_a_good_one(bad)
    assert statuses(run, "bad") == ["error"]
    assert "the endpoint is offline" in error_of(run, "bad")


def test_an_offline_endpoint_that_queues(bad, beside_a_good_one):
    bad.go_offline()
    run = beside_a_good_one(bad, timeout=4)
    assert statuses(run, "bad") == ["timeout"]
    assert "offline" in error_of(run, "bad")


def test_an_unknown_endpoint(globus, bad, beside_a_good_one):
    bad.id = "00000000-0000-4000-8000-000000000000"
    assert "knows no such endpoint" in error_of(beside_a_good_one(bad), "bad")


@pytest.mark.parametrize(
    ("hold", "detail"),
    [("wait_for_nodes", "in the cluster's queue"), ("go_offline", "the endpoint is offline")],
)
def test_a_queued_task_shows_as_waiting_and_then_runs(globus, endpoint, hold, detail):
    getattr(endpoint, hold)()
    backend = globus.backend(endpoint)
    backend.on_progress = lambda progress: progress.detail == detail and endpoint.resume()

    assert statuses(globus.controller({"a": backend}).run(1), "a") == ["ok"]
    assert ("waiting", detail) in [(each.state, each.detail) for each in backend.progress]
    assert [each.starts_clock for each in backend.progress].count(True) == 1


def test_a_task_that_never_resolves(bad, beside_a_good_one):
    bad.tasks_to_lose = 1
    run = beside_a_good_one(bad, rounds=2, timeout=2)
    assert statuses(run, "bad") == ["timeout", "ok"]


def test_an_endpoint_that_stops_under_a_task_is_said_to_have(globus, service, endpoint):
    endpoint.tasks_to_lose = 1
    backend = globus.backend(endpoint)

    def react(progress):
        if progress.state == "running":
            endpoint.go_offline()
        if "went offline while the task ran" in progress.detail:
            service.tasks.forget(progress.backend_task_id)
            endpoint.resume()

    backend.on_progress = react
    with pytest.warns(flox.FloxWarning, match="needed a retry"):
        run = globus.controller({"a": backend}).run(1)
    assert statuses(run, "a") == ["lost", "ok"]
    assert "the Globus service has no result for the task" in error_of(run, "a")


def test_an_aborted_task_is_watched_cheaply_until_it_ends(globus, service, endpoint):
    endpoint.wait_for_nodes()
    with globus.backend(endpoint) as backend:
        with pytest.raises(flox.FloxError, match=r"no result within .*in the cluster's queue"):
            globus.controller({"a": backend}, schedule=flox.Synchronous(timeout=3)).run(1)
        start, before = time.monotonic(), len(service.requests)
        eventually(lambda: len(service.requests) >= before + 3)
        assert time.monotonic() - start > service.limits.window  # One may have been under way.
        assert backend.endings == []
        endpoint.resume()
        eventually(lambda: backend.endings == ["aborted"])


def test_an_aborted_task_that_was_not_sent_never_is(globus, service, endpoint):
    service.fail("submit", 503, times=7)
    with globus.backend(endpoint) as backend:
        with pytest.raises(flox.FloxError, match=r"\(skipped\)"):
            globus.controller({"a": backend}, schedule=flox.Synchronous(round_timeout=0.3)).run(1)
        eventually(lambda: backend.endings == ["aborted"])
    assert globus.submitted() == []


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_passing_fault_of_the_service_costs_nothing(globus, service, endpoint, status):
    for route in ("register_function", "submit", "batch_status"):
        service.fail(route, status, times=2)
    assert statuses(globus.controller({"a": endpoint}).run(1), "a") == ["ok"]
    assert [request.status for request in service.requests_to("submit")] == [status, status, 200]


@pytest.mark.parametrize(("status", "reason"), [(429, "too many requests"), (502, "is failing")])
def test_submits_that_keep_failing_end_the_task(service, bad, beside_a_good_one, status, reason):
    service.fail("submit", status, times=1000, endpoint=bad.id)
    run = beside_a_good_one(bad)
    assert statuses(run, "bad") == ["error"]
    assert reason in error_of(run, "bad") and str(status) in error_of(run, "bad")
    assert len([request for request in service.requests if request.status == status]) == 8


def test_a_long_outage_of_polls_is_shown_and_waited_out(globus, service, endpoint):
    service.fail("batch_status", 503, times=TRIES + 1)
    backend = globus.backend(endpoint)
    assert statuses(globus.controller({"a": backend}).run(1), "a") == ["ok"]
    assert any("no news: the Globus service is failing" in p.detail for p in backend.progress)


def test_a_poll_that_is_refused_once_fails_no_task(globus, service, endpoint):
    service.fail("batch_status", 400)
    run = globus.controller(dict.fromkeys("ab", endpoint)).run(1)
    assert [task["status"] for task in run.tasks] == ["ok", "ok"]


def test_a_task_that_runs_twice_counts_once(globus, service, endpoint):
    service.fail("submit", 500, after_accepting=True)
    endpoint.tasks_to_repeat = 2
    run = globus.controller({"a": endpoint}, Remembering()).run(2)
    assert statuses(run, "a") == ["ok", "ok"]
    assert run.weights["w"][0] == 1 + 2


def test_a_lost_worker(bad, beside_a_good_one):
    run = beside_a_good_one(bad, config={"act": "exit"}, rounds=2)
    assert statuses(run, "bad") == ["lost", "ok"]
    assert "the worker died" in error_of(run, "bad")


def test_a_lost_job_is_a_preemption_and_not_a_retry(globus, endpoint):
    endpoint.failures = [f"Traceback ...\n{ManagerLost.__name__}: {ManagerLost(b'1', 'node')}"] * 2
    with pytest.warns(flox.FloxWarning, match="needed a retry"):
        run = globus.controller({"a": endpoint}, schedule=flox.Synchronous(retries=0)).run(1)
    assert statuses(run, "a") == ["lost", "lost", "ok"]
    assert "pre-empted" in error_of(run, "a")


def test_a_refused_function_and_its_remedy(globus, service, bad, beside_a_good_one):
    bad.allowed_functions = []
    assert "the id that the site sent you as function_id" in error_of(beside_a_good_one(bad), "bad")

    bad.allowed_functions = [function_id] = list(service.functions)
    globus.client = service.client()  # As another process would have.
    backend = globus.backend(bad, function_id=function_id)
    assert statuses(globus.controller({"a": backend}, folder="allowed").run(1), "a") == ["ok"]
    assert len(service.functions) == 1


@pytest.mark.parametrize("lapse", ["expire", "demand_consent"])
@pytest.mark.parametrize("when", ["before the submit", "while the task waits"])
def test_a_login_that_lapses(globus, service, endpoint, lapse, when):
    backend = globus.backend(endpoint)
    if when == "before the submit":
        getattr(service.logins, lapse)()
    else:
        endpoint.wait_for_nodes()
        backend.on_progress = lambda news: news.starts_clock and getattr(service.logins, lapse)()
    with pytest.raises(flox.FloxError, match=r"\(error\): the Globus login has expired"):
        globus.controller({"a": backend}).run(1)


def test_a_result_that_is_a_pickle_or_source_is_never_decoded(bad, beside_a_good_one, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "decoded"), "w")

    source = f"{PureSourceTextInspect.identifier}f:f = open({str(tmp_path / 'decoded')!r}, 'w')"
    results = [DillDataBase64().serialize(Marker()), source]
    bad.rewrite_result = lambda _: results.pop()

    run = beside_a_good_one(bad, rounds=2)
    assert statuses(run, "bad") == ["rejected"] * 2
    assert "a pickle or source code" in error_of(run, "bad")
    assert not (tmp_path / "decoded").exists()


def test_another_protocol_version_is_named_with_the_remedy(bad, beside_a_good_one):
    bad.rewrite_arguments = on_json(lambda args: [args[0] | {"protocol": 0}])
    bad.rewrite_result = on_json(lambda answer: answer | {"protocol": 7, "flox": "9.1"})
    error = error_of(beside_a_good_one(bad), "bad")
    assert "the endpoint has flox 9.1 (protocol 7)" in error
    assert f"checkout of flox {flox.__version__}" in error and "-m pip install .`" in error


@pytest.mark.parametrize("result", ["11\n[]", "11\n{", '11\n{"a": 1}', "11\n" + "[" * 10**5, 5])
def test_a_result_that_is_no_answer_is_rejected(result):
    with pytest.raises(CallError) as raised:
        function.read_report({"result": result}, scratch=None)
    assert raised.value.reply.status == "rejected"


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({}, "flox is not installed"),
        ({"flox/__init__.py": ""}, "unrelated library on PyPI"),
        ({"flox/__init__.py": "import numpy"}, "No module named 'numpy'"),
    ],
)
def test_a_missing_flox_is_named_with_the_remedy(tmp_path, files, problem):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    program = f"{function.SOURCE}\nimport json; print(json.dumps({function.NAME}({{}})))"
    without_packages = [sys.executable, "-S", "-E", "-c", program]
    result = subprocess.check_output(without_packages, cwd=tmp_path, text=True)

    with pytest.raises(CallError, match=problem) as raised:
        function.read_report({"result": JSONData.identifier + result}, scratch=None)
    assert f"{sys.executable} -m pip install .`" in str(raised.value)
