import os
import time

from flox.core.files.atomic import draft_of, remove_abandoned_drafts
from flox.trainers import DeltaTrainer
from tests.rigs.processes import run_script


def test_only_drafts_whose_writer_is_gone_are_removed(tmp_path):
    script = """
        from pathlib import Path
        from flox.core.files.atomic import draft_of
        draft_of(Path("drafts/file")).touch()
        (draft_of(Path("drafts/folder")) / "inner").mkdir(parents=True)
    """
    (folder := tmp_path / "drafts").mkdir()
    run_script(tmp_path, script)
    mine = draft_of(folder / "mine")
    fresh, stale = (folder / f".elsewhere.00000000-ab-1-{number}.draft" for number in (0, 1))
    for path in (mine, fresh, stale, folder / "notes.draft"):
        path.touch()
    for path in (mine, stale, folder / "notes.draft"):
        os.utime(path, (time.time() - 3600,) * 2)
    assert len(list(folder.iterdir())) == 6
    remove_abandoned_drafts(folder)
    assert set(folder.iterdir()) == {mine, fresh, folder / "notes.draft"}


def test_the_drafts_of_a_killed_controller_are_removed_even_from_a_finished_run(federate):
    folder = federate(DeltaTrainer()).run(2).path
    for name in ("checkpoints/round-000003", "checkpoints/best/round-000003"):
        draft_of(folder / name).mkdir(parents=True)
    for name in ("model.safetensors", "profiles/one.txt", "journal/globus-v1/entry.json"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        draft_of(folder / name).touch()
    federate(DeltaTrainer()).run(2)
    assert not list(folder.rglob("*.draft"))
