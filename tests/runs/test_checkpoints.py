import numpy as np
import pytest

import flox
from flox import Checkpoint, CheckpointManager, Checkpoints
from flox.trainers import DeltaTrainer
from tests.rigs.processes import run_script


def model(value, size=2):
    return {"w": np.full(size, value, np.float32)}


@pytest.fixture
def manager(tmp_path):
    manager = CheckpointManager(tmp_path / "saved")
    manager.save(Checkpoint(0, model(0)))
    manager.save(Checkpoint(12, model(12), strategy_state={"m": np.array(0.5)}))
    return manager


def test_rounds_are_saved_listed_and_loaded(manager):
    reopened = CheckpointManager(manager.folder)
    assert reopened.rounds() == [0, 12]
    assert reopened.load(0).weights["w"].tolist() == [0, 0]
    assert (reopened.load().round, reopened.load().strategy_state["m"]) == (12, 0.5)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda m: m.load(5), "has no checkpoint of round 5; it has rounds 0, 12"),
        (lambda m: m.save(Checkpoint(12, model(1))), "already has a checkpoint of round 12"),
        (lambda m: m.save(Checkpoint(13, model(1, size=3))), "another structure: tensor 'w'"),
        (lambda m: m.load(like={"v": np.zeros(1)}), "another structure: missing tensor 'w'"),
        (lambda m: CheckpointManager(m.folder / "none").load(), "none has no checkpoint"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(manager, mistake, cause):
    with pytest.raises(flox.FloxError, match=cause):
        mistake(manager)
    assert (manager.rounds(), manager.load().weights["w"][0]) == ([0, 12], 12)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 4, 5, 6, 7]),
        ({"every": 3}, [0, 3, 6, 7]),
        ({"keep_total": 2}, [0, 7]),
        ({"keep_total": 2, "keep_first": False}, [6, 7]),
        ({"keep_total": 1}, [7]),
        ({"keep_total": None}, [0, 1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_a_run_keeps_what_it_is_asked_to(federate, options, kept):
    run = federate(DeltaTrainer(size=1), checkpoints=Checkpoints(**options)).run(7)
    assert CheckpointManager(run.path / "checkpoints").rounds() == kept
    assert len(list((run.path / "checkpoints").iterdir())) == len(kept)
    assert [run.weights_at(number)["values"][0] for number in kept] == kept


def test_a_checkpoint_that_cannot_be_opened_for_now_is_not_given_up(federate, tmp_path):
    federate(DeltaTrainer()).run(2)
    script = """
        import resource
        from pathlib import Path
        import flox
        from flox.runs.directory import RunDirectory

        directory = RunDirectory(Path("run"), flox.Checkpoints())
        directory.checkpoints.rounds = lambda: [0, 1, 2]  # Listing needs a descriptor too.
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            directory.latest_whole(like=None)
        except Exception as error:
            print(error)
    """
    said = run_script(tmp_path, script)
    assert said.startswith("run/checkpoints/round-000002/checkpoint.json cannot be read: Too many")
