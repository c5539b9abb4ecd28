"""Healthy federations: their results, and what they cost in requests and memory."""

import ast
import json
import sys
import threading
import time

import pytest

import flox
from flox.backends.globus import limits
from flox.backends.globus.service import function
from flox.datasets.digits import load_digits
from tests.backends.contract_trainers import Shift
from tests.backends.globus.federating import Federator
from tests.rigs.globus import Limits, Service, on_json


def test_digits_give_the_same_bits_as_on_local_workers(globus, service, engine, tmp_path):
    folders = flox.datasets.split(*load_digits(), tmp_path / "data", endpoints=3)

    def train(name, make_backend):
        endpoints = [
            flox.Endpoint(folder.name, backend=make_backend(), path_dir=folder)
            for folder in folders
        ]
        config = {"threads": 1, "batch_size": 32, "learning_rate": 0.1}
        trainer = flox.trainers.MLPTrainer([64, 32, 10])
        return flox.Controller(endpoints, trainer, config=config, output_dir=tmp_path / name).run(3)

    local = train("local", lambda: None)
    remote = train("globus", lambda: globus.backend(service.add_endpoint(engine)))

    assert remote.rounds[-1]["train_loss"] < remote.rounds[0]["train_loss"]
    assert {name: array.tobytes() for name, array in remote.weights.items()} == {
        name: array.tobytes() for name, array in local.weights.items()
    }


def test_a_round_takes_one_submit_for_each_endpoint(globus, service, engine):
    places = {f"site-{number}": service.add_endpoint(engine) for number in range(8)}
    threads = []

    def count_threads(event):
        threads.append(sorted(t.name for t in threading.enumerate() if "globus-" in t.name))

    run = globus.controller(places, flox.trainers.DeltaTrainer()).run(3, callbacks=[count_threads])

    assert globus.submitted() == [1] * 24
    assert next(iter(service.functions.values())).code.endswith(function.SOURCE)
    assert len(service.functions) == 1
    assert len({task["backend_task_id"] for task in run.tasks}) == 24
    shared = [name for name in threads[0] if name != "flox-globus-task"]
    assert shared == ["flox-globus-poller", "flox-globus-restarts", "flox-globus-sender"]
    assert not [thread for thread in threading.enumerate() if thread.name in shared]


def test_tasks_for_one_endpoint_share_a_submit(globus, endpoint, monkeypatch):
    monkeypatch.setattr(
        "flox.backends.globus.service.sender._BATCHING_DELAY", 2.0
    )  # Even on a loaded machine.
    globus.controller(dict.fromkeys("abcde", endpoint)).run(1)
    assert globus.submitted() == [5]


# In the real window, the last submit waits 20 s for the budget, which must not count as its time.
@pytest.mark.parametrize(("window", "rounds", "timeout"), [(limits.WINDOW, 1, 19), (1, 3, None)])
def test_thirty_endpoints_stay_inside_the_rate_limit(
    engine, tmp_path, monkeypatch, window, rounds, timeout
):
    monkeypatch.setattr(limits, "WINDOW", window)
    with Service(Limits(window=1) if window == 1 else Limits()) as service:
        places = {f"site-{number}": service.add_endpoint(engine) for number in range(30)}
        schedule = flox.Synchronous(timeout=timeout, retries=0)
        run = Federator(service, tmp_path).controller(places, schedule=schedule).run(rounds)

        assert [row["participants"] for row in run.rounds] == [30] * rounds
        assert {request.status for request in service.requests} == {200}
        assert len(service.requests_to("submit")) == 30 * rounds


def test_a_second_run_registers_nothing_and_keeps_to_the_first_ones_budget(globus, service, engine):
    places = {f"site-{number}": service.add_endpoint(engine) for number in range(14)}
    for folder in "abc":
        globus.controller(places, folder=folder).run(1)
    assert len(service.functions) == 1
    assert {request.status for request in service.requests} == {200}


def test_the_endpoints_python_is_asked_once_and_only_for_code_that_needs_it(globus, endpoint):
    class Local(Shift):
        pass

    operations = []
    endpoint.rewrite_arguments = on_json(lambda args: operations.append(args[0]["op"]) or args)
    globus.controller(dict.fromkeys("ab", endpoint), folder="portable").run(1)
    globus.controller(dict.fromkeys("ab", endpoint), Local()).run(2)
    assert operations == ["run"] * 2 + ["greet"] + ["run"] * 4


@pytest.mark.skipif(sys.version_info < (3, 11), reason="code is parsed for an older Python")
def test_code_is_parsed_in_the_first_round_only_and_by_one_thread_at_a_time(
    globus, endpoint, monkeypatch
):
    parse, parsing, crowds, totals = ast.parse, set(), [], []

    def slow_parse(*arguments, **options):
        parsing.add(threading.current_thread())
        time.sleep(0.05)
        crowds.append(len(parsing))
        parsing.remove(threading.current_thread())
        return parse(*arguments, **options)

    monkeypatch.setattr(ast, "parse", slow_parse)
    controller = globus.controller(dict.fromkeys("abc", endpoint))
    controller.run(2, callbacks=[lambda _: totals.append(len(crowds))])
    assert set(crowds) == {1} and totals[0] == totals[1]


def test_user_endpoint_config_reaches_the_service(globus, endpoint):
    backend = globus.backend(endpoint, user_endpoint_config={"workers": 3})
    globus.controller({"a": backend}).run(1)
    assert endpoint.user_endpoint_config == {"workers": 3}


def test_a_long_task_is_polled_at_a_steady_pace(globus, service, endpoint):
    globus.controller({"a": endpoint}, flox.trainers.DeltaTrainer(sleep=2)).run(1)
    polls = [request.time for request in service.requests_to("batch_status")]
    windows = (polls[-1] - polls[0]) / service.limits.window
    assert 3 <= len(polls) <= 5 + 13 * windows


def test_check_says_how_the_model_will_travel(globus, service, engine, tmp_path):
    pytest.importorskip("fsspec")
    offline = service.add_endpoint(engine)
    offline.go_offline(refuse=True)
    places = {
        "plain": service.add_endpoint(engine),
        "stored": globus.backend(service.add_endpoint(engine), store=tmp_path / "store"),
        "offline": offline,
    }
    report = globus.controller(places, Shift(12_500_000)).check()
    plain, stored, unreached = report.rows

    assert not report.ok and plain["ok"] and stored["ok"]
    assert (plain["transfer"], plain["requests_per_round"]) == ("7 pieces", 10)
    assert plain["state_shared"] and plain["seconds_per_round"] > 0 and plain["python"]
    assert (stored["transfer"], stored["requests_per_round"]) == (f"store {tmp_path}/store", 2)
    assert not list((tmp_path / "store").iterdir())
    assert not unreached["reachable"] and "offline" in unreached["problem"]
    assert max(request.request_bytes for request in service.requests) < 100_000


MEASURE_MEMORY = """
import gc, json, threading, tracemalloc
held = {}

def measure(event):
    if event.row["round"] in (20, 100):
        gc.collect()
        held[event.row["round"]] = tracemalloc.get_traced_memory()[0]
    if event.row["round"] == 10:
        tracemalloc.start()

endpoints = [flox.Endpoint(id, backend=GlobusBackend(id)) for id in sys.argv[1:]]
controller = flox.Controller(endpoints, flox.trainers.DeltaTrainer(size=50_000), output_dir="run")
controller.run(100, callbacks=[measure], progress=False)
print(json.dumps([held[20], held[100], [thread.name for thread in threading.enumerate()]]))
"""


def test_memory_is_flat_over_a_hundred_rounds(engine, tmp_path):
    with Service(Limits(window=0.2)) as service:
        ids = [service.add_endpoint(engine).id for _ in range(2)]
        output = Federator(service, tmp_path).run_script(MEASURE_MEMORY, *ids)
    early, late, threads = json.loads(output.splitlines()[-1])

    # Keeping each round's results would take 32 MB.
    assert late - early < 1_000_000
    assert not [name for name in threads if name.endswith(("-sender", "-poller"))]
    assert len(threads) <= 4
