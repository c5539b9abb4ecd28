"""Remote work survives the controller: what a second one collects, and what it sends again."""

import json
import signal
import time

import pytest

import flox
from flox.display.watcher import Watcher
from flox.transfer.store import PREFIX
from tests.backends.contract_trainers import Shift
from tests.backends.globus.federating import PATIENCE, TEN_KILOBYTES, eventually, statuses
from tests.rigs.globus import on_json

#: Its trainer is in `__main__`, so its pickle differs from one process to the next.
SCRIPT = """
import numpy as np

class Doubler(flox.Trainer):
    needs_data = False

    def initial_weights(self, seed):
        return {"w": np.ones(2_600, np.float32)}

    def fit(self, weights, data, config):
        return flox.Update({"w": weights["w"] * 2 + config["endpoint_index"]}, 1)

limits.PIECE_BYTES_OUT, limits.PIECE_BYTES_BACK = 4_000, 5_000
endpoints = [flox.Endpoint(id, backend=GlobusBackend(id), state_dir=sys.argv[1] + "/" + id)
             for id in sys.argv[2:]]
flox.Controller(endpoints, Doubler(), output_dir="run").run(1, progress=False)
"""


def entries(globus):
    paths = globus.folder.glob("run/journal/globus-v1/*.json")
    return [json.loads(path.read_text()) for path in paths]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_controller_collects_what_is_done_or_running(globus, service, engine, stop):
    received, finished, queued, expired = sites = [service.add_endpoint(engine) for _ in range(4)]
    operations = {site: [] for site in sites}
    for site in sites:
        site.rewrite_arguments = on_json(
            lambda args, seen=operations[site]: seen.append(args[0]["op"]) or args
        )
    state = globus.folder / "state"
    arguments = [state, *(site.id for site in sites)]

    def hold_after_the_greeting(site):
        site.rewrite_result = lambda result: site.wait_for_nodes() or result

    for site in (finished, queued, expired):
        hold_after_the_greeting(site)
    with globus.start_script(SCRIPT, *arguments) as first:
        try:
            eventually(lambda: sorted("reply" in e for e in entries(globus)) == [0, 0, 0, 1])
            first.send_signal(stop)
            first.communicate(timeout=PATIENCE)
        finally:
            first.kill()
    sent = {entry["task_id"] for entry in entries(globus)}
    for site in sites:
        site.rewrite_result = None
    expired.resume()
    eventually(lambda: len(service.tasks.states()) == 2 * 4)  # Three pieces and a task each.
    service.tasks.expire_results()
    finished.resume()
    eventually(lambda: len(service.tasks.states()) == 4)

    time.sleep(service.limits.window)  # The second knows nothing of the first one's requests.
    with globus.start_script(SCRIPT, *arguments) as second:
        try:
            eventually(lambda: sum("reply" in entry for entry in entries(globus)) == 3)
            queued.resume()
            output = second.communicate(timeout=PATIENCE)[0]
        finally:
            second.kill()
    assert second.returncode == 0, output

    run = flox.Run.open(globus.folder / "run")
    assert set(run.weights["w"]) == {2 + 1.5}
    assert [operations[site].count("run") for site in sites] == [1, 1, 1, 2]
    collected = {task["endpoint"] for task in run.tasks if task["backend_task_id"] in sent}
    assert collected == {received.id, finished.id, queued.id}
    assert not (globus.folder / "run/journal").exists()
    eventually(lambda: not list(state.glob("*/cache/pieces/v1/*")))


@pytest.fixture
def interrupted(globus, service, engine, endpoint):
    """Interrupts a round in which "done" has answered and "late" has not. Returns both."""
    late = service.add_endpoint(engine)
    late.wait_for_nodes()
    places = {"done": endpoint, "late": late}

    def interrupt(watcher, name, state, detail=""):
        if sorted("reply" in entry for entry in entries(globus)) == [False, True]:
            patch.undo()
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Watcher, "task_changed", interrupt)
        globus.controller(places).run(1, progress=False)
    late.resume()
    return places


def test_the_same_process_collects_after_an_interrupt(globus, interrupted):
    run = globus.controller(interrupted, schedule=flox.Synchronous(timeout=100)).run(1)
    assert run.weights["w"].tolist() == [1, 2, 3, 4]
    assert globus.submitted() == [1, 1]


def test_another_config_is_other_work(globus, interrupted):
    run = globus.controller(interrupted, configs={"done": {"delta": 3}}).run(1)
    assert run.weights["w"].tolist() == [2, 3, 4, 5]
    assert globus.submitted() == [1, 1, 1]


def test_another_number_of_rounds_is_other_work_as_a_trainer_can_see_it(globus, interrupted):
    globus.controller(interrupted).run(2)
    assert len(globus.submitted()) == 2 + 4


def test_other_code_is_other_work(globus, interrupted):
    trainer = Shift()
    trainer.calls = 10
    run = globus.controller(interrupted, trainer).run(1)
    assert [task["train_calls"] for task in run.tasks] == [11, 11]


@pytest.mark.parametrize("files", ["*.json", "*.safetensors"])
def test_a_damaged_journal_costs_only_time(globus, interrupted, files):
    for path in globus.folder.glob(f"run/journal/globus-v1/{files}"):
        path.write_bytes(path.read_bytes()[:-3] + b"???")
    assert globus.controller(interrupted).run(1).weights["w"].tolist() == [1, 2, 3, 4]


def test_a_round_that_failed_is_not_replayed(globus, endpoint):
    endpoint.rewrite_result = on_json(
        lambda answer: answer | {"reply": answer["reply"].replace('_count": 1', '_count": 0')}
    )
    with pytest.raises(flox.FloxError, match="samples_count is 0"):
        globus.controller({"a": endpoint}).run(1)

    endpoint.rewrite_result = None
    assert statuses(globus.controller({"a": endpoint}).run(1), "a") == ["ok"]


@pytest.mark.parametrize("way", ["pieces", "store"])
def test_a_resumed_run_removes_its_own_leftovers_only(globus, endpoint, small_pieces, way):
    is_store = way == "store"
    place = globus.folder / ("store" if is_store else "state/cache/pieces/v1")

    def run_until(rounds):
        backend = globus.backend(endpoint, store=place if is_store else None)
        return globus.controller({"a": backend}, Shift(TEN_KILOBYTES)).run(rounds)

    run_id = json.loads((run_until(1).path / "run.json").read_text())["run_id"]
    own, anothers = (place / f"{PREFIX * is_store}{id}-update-0" for id in (run_id, "0" * 12))
    for leftover in (own, anothers):
        leftover.touch() if is_store else leftover.mkdir()
    run_until(2)
    eventually(lambda: list(place.iterdir()) == [anothers])
