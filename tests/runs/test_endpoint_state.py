"""Endpoint state is there for every checkpoint, and a site that lost it has a way back in."""

import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import flox
from flox.client.state.folder import StateFolder
from flox.core.messages import Request
from flox.core.state_versions import StateVersion
from flox.runs.checkpoints import CheckpointManager


class Visits(flox.Trainer):
    """Counts in its state the tasks that this endpoint has had."""

    needs_data = False

    def initial_weights(self, seed):
        return {"w": np.zeros(1)}

    def fit(self, weights, data, config):
        state = flox.current_task().state
        state["visits"] = state.get("visits", np.array(0)) + 1
        return flox.Update({"w": weights["w"] + 1}, 1, {"visits": int(state["visits"])})


class Recording(ThreadPoolExecutor):
    def __init__(self):
        super().__init__(1)
        self.requests = []

    def submit(self, function, *arguments, **options):
        self.requests += [text for text in arguments if str(text).startswith('{"protocol"')]
        return super().submit(function, *arguments, **options)


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOX_STATE_DIR", str(tmp_path / "disk"))
    return tmp_path / "disk"


@pytest.fixture
def executor():
    with Recording() as executor:
        yield executor


@pytest.fixture
def build(federate, state, executor):
    backend = flox.ExecutorBackend(executor)
    return lambda *configs, **options: federate(Visits(), *configs, backend=backend, **options)


def visits(run, name="a"):
    return [t["train_visits"] for t in run.tasks if (t["endpoint"], t["status"]) == (name, "ok")]


def stored(state):
    return {path.stem for path in state.rglob("*.safetensors")}


def named(run):
    manager = CheckpointManager(run.path / "checkpoints")
    return {v for number in manager.rounds() for v in manager.load(number).endpoint_states.values()}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_round_saved_because_the_next_met_a_full_disk_has_its_state(build, tmp_path):
    table = tmp_path / "run" / "tasks.csv"

    def fill_the_disk(weights, round):
        if round == 5 and not (tmp_path / "rows").exists():
            while (tmp_path / "run" / "rounds.csv").read_text().count("\n") < 5:
                time.sleep(0.01)
            table.rename(tmp_path / "rows")
            table.symlink_to("/dev/full")
        return {}

    controller = build(checkpoints=flox.Checkpoints(every=10), evaluate_fn=fill_the_disk)
    with pytest.raises(flox.FloxError, match="No space left"):
        controller.run(8)
    assert CheckpointManager(tmp_path / "run" / "checkpoints").rounds() == [0, 4]
    shutil.copyfile(tmp_path / "rows", tmp_path / "back")
    (tmp_path / "back").replace(table)
    assert visits(controller.run(8)) == [*range(1, 9)]


@pytest.mark.parametrize(
    ("keep", "options"),
    [
        ({"keep_total": None, "every": 3}, {}),
        ({"keep_total": 14}, {}),
        ({"keep_total": 12, "every": 2}, {"selector": flox.strategies.RandomSelector(1)}),
        ({"keep_total": 12}, {"schedule": flox.Asynchronous(buffer_size=3)}),
    ],
    ids=["all", "many", "some endpoints", "asynchronous"],
)
def test_what_checkpoints_name_is_kept_and_little_else(build, state, monkeypatch, keep, options):
    monkeypatch.setattr("flox.client.state.folder._ROUNDS_PER_FOLDER", 4)
    for rounds in (25, 50):
        run = build("ab", checkpoints=flox.Checkpoints(**keep), **options).run(rounds)
        assert named(run) <= stored(state)
    assert len(stored(state) - named(run)) <= 2 * 6


@pytest.mark.parametrize("keep_total", [None, 1000])
def test_a_request_does_not_grow_with_the_checkpoints(build, executor, state, keep_total):
    controller = build(checkpoints=flox.Checkpoints(keep_total=keep_total))
    controller.run(30)
    run = controller.run(40)
    assert max(map(len, executor.requests)) < len(executor.requests[12]) + 30
    assert named(run) == stored(state)


def test_state_that_is_stored_without_subfolders_is_found(build, state, monkeypatch):
    build().run(5)
    monkeypatch.setattr("flox.client.state.folder._ROUNDS_PER_FOLDER", 2)
    assert visits(build().run(7)) == [*range(1, 8)]


def test_a_task_left_queued_by_a_killed_controller_spares_the_resumed_runs_state(
    build, executor, state, tmp_path
):
    controller = build(checkpoints=flox.Checkpoints(every=10))
    controller.run(9)
    orphan = Request.decode(executor.requests[-1])
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "round-000009")
    controller.run(3)
    upkeep = orphan.state_upkeep
    StateFolder(orphan).prune(StateVersion(9, "0", upkeep["place"], upkeep["session"]), upkeep)
    assert visits(controller.run(4)) == [1, 2, 3, 4]


def way_back(controller, rounds):
    with pytest.raises(flox.FloxError, match=r"'a'.*goes on with empty state") as error:
        controller.run(rounds)
    key, number = re.search(r"add `(\w+): (\d+)`", str(error.value)).groups()
    return {key: int(number)}


def test_a_site_that_lost_its_folder_comes_back_as_the_error_says(build, state):
    build().run(3)
    shutil.rmtree(state)
    config = way_back(build(), 4)
    build({"a": config}).run(5)
    run = build({"a": config}).run(7)
    assert visits(run) == [1, 2, 3, 1, 2, 3, 4]
    assert "discard_state_until" in str(run.record["changes"])

    shutil.rmtree(state)  # The key that is left in the config hides no later loss.
    assert way_back(build({"a": config}), 8) == {"discard_state_until": 7}


def test_only_that_endpoint_starts_anew(build):
    build("ab").run(2)
    run = build({"a": {"discard_state_until": 2}, "b": None}).run(4)
    assert (visits(run, "a"), visits(run, "b")) == ([1, 2, 1, 2], [1, 2, 3, 4])


def test_state_cannot_be_discarded_ahead(build):
    with pytest.raises(flox.FloxError, match="would lose its state in every round"):
        build(config={"discard_state_until": 5}).run(3)


def test_a_copy_comes_back_after_the_original_went_on_and_leaves_it_whole(build, state, tmp_path):
    shutil.copytree(build().run(2).path, tmp_path / "copy")
    original = build().run(12)
    config = way_back(build(folder="copy"), 3)
    assert visits(build(folder="copy", config=config).run(20)) == [1, 2, *range(1, 19)]
    assert named(original) <= stored(state)
    assert visits(build().run(13)) == [*range(1, 14)]


def test_a_backup_in_the_originals_place_leaves_the_original_whole(build, tmp_path):
    shutil.copytree(build().run(2).path, tmp_path / "backup")
    build().run(3).path.rename(tmp_path / "original")
    (tmp_path / "backup").rename(tmp_path / "run")
    build().run(12)
    assert visits(build(folder="original").run(4)) == [1, 2, 3, 4]


class Quadratic(Visits):
    """Minimises curvature * (w - centre) ** 2 / 2."""

    corrects_gradients = True

    def fit(self, weights, data, config):
        correction, w, total = flox.current_task().correction, weights["w"], 0
        for _ in range(5):
            gradient = config["curvature"] * (w - config["centre"])
            w, total = w - 0.05 * (gradient + correction.offsets["w"]), total + gradient
        correction.gradient_sums["w"] = total
        return flox.Update({"w": w}, 1, steps=5)


def test_scaffold_finds_the_optimum_after_one_site_gave_its_state_up(federate):
    def run(rounds, **more):
        a, b = {"curvature": 1, "centre": 0, **more}, {"curvature": 3, "centre": 8}
        strategy = flox.strategies.Scaffold()
        return federate(Quadratic(), {"a": a, "b": b}, strategy=strategy).run(rounds)

    run(5)
    optimum = (1 * 0 + 3 * 8) / (1 + 3)
    assert run(35, discard_state_until=5).weights["w"] == pytest.approx([optimum], abs=1e-4)


class KilledWhileSaving(Visits):
    def fit(self, weights, data, config):
        if config.get("die_in") == config["round"]:
            os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        return super().fit(weights, data, config)


@pytest.mark.parametrize("in_run", [True, False])
def test_the_draft_of_a_killed_worker_is_removed_by_the_next_run(
    federate, state, tmp_path, monkeypatch, in_run
):
    if in_run:
        monkeypatch.delenv("FLOX_STATE_DIR")
    options = {"backend": None, "schedule": flox.Synchronous(retries=0)}
    with pytest.raises(flox.FloxError, match="round 2 failed"):
        federate(KilledWhileSaving(), config={"die_in": 2}, **options).run(2)
    assert len(list(tmp_path.rglob("*.draft"))) == 1
    folder = "run" if in_run else "another"
    federate(KilledWhileSaving(), folder=folder, **options).run(2)
    assert not list(tmp_path.rglob("*.draft"))
