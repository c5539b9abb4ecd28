"""`best.safetensors` is the round that `KeepBest.round` names, however the run was resumed."""

import shutil

import pytest
import safetensors.numpy

import flox
from flox.callbacks import KeepBest
from flox.trainers import DeltaTrainer


@pytest.fixture
def play(federate):
    """Runs with losses of 9 but for `dips`. The model after a round holds that round's number."""

    def play(folder, rounds, dips, *callbacks, every=10):
        def scores(weights, round):
            return {"loss": dips.get(round, 9), "accuracy": round == 2}

        options = {"evaluate_fn": scores, "checkpoints": flox.Checkpoints(every=every)}
        controller = federate(DeltaTrainer(size=1), folder=folder, **options)
        return controller.run(rounds, callbacks=callbacks, progress=False)

    return play


@pytest.fixture
def killed(play, tmp_path):
    """The directory as a kill after a round leaves it."""

    def killed(at, dips):
        def copy(event):
            if event.row["round"] == at:
                shutil.copytree(event.path, tmp_path / "killed")
                event.stop()

        play(tmp_path / "run", 20, dips, KeepBest(), copy)
        return tmp_path / "killed"

    return killed


def held(folder):
    return safetensors.numpy.load_file(folder / "best.safetensors")["values"][0]


def test_a_replay_that_differs_goes_back_to_the_earlier_best(play, killed):
    folder, keeper, seen = killed(15, {4: 2, 12: 1.5, 13: 1}), KeepBest(), []
    assert held(folder) == 13

    def look(event):
        seen.append((keeper.round, held(folder)))

    play(folder, 20, {4: 2, 17: 1}, look, keeper)
    assert seen == [(4, 4)] * 7 + [(17, 17)] * 3


def test_no_model_is_best_when_the_run_goes_back_to_its_start(play, killed):
    folder, seen = killed(5, {4: 2}), []
    play(folder, 1, {}, lambda event: seen.extend(folder.glob("best.*")), KeepBest())
    assert (seen, held(folder)) == ([], 1)


def test_a_damaged_checkpoint_takes_its_best_model_with_it(play, tmp_path):
    folder, keeper = play(tmp_path / "run", 9, {2: 2, 9: 1}, KeepBest(), every=1).path, KeepBest()
    (folder / "checkpoints" / "round-000009" / "model.safetensors").unlink()
    with pytest.warns(flox.FloxWarning, match="Going back to round 8"):
        play(folder, 10, {2: 2}, keeper, every=1)
    assert (keeper.round, held(folder)) == (2, 2)


def test_a_round_played_again_without_the_callback_is_not_taken_for_the_stored_one(play, killed):
    folder, keeper = killed(15, {4: 2, 13: 1}), KeepBest()
    play(folder, 16, {4: 2, 13: 0.5})
    with pytest.warns(flox.FloxWarning, match="round 13 was the best, but its model is gone"):
        play(folder, 17, {4: 2}, keeper)
    assert (keeper.round, held(folder)) == (4, 4)


def test_another_metric_does_not_inherit_the_file(play, tmp_path):
    folder, keeper = play(tmp_path / "run", 9, {4: 2}, KeepBest()).path, KeepBest("test_accuracy")
    with pytest.warns(flox.FloxWarning, match="round 2 was the best"):
        play(folder, 10, {4: 2}, keeper)
    assert keeper.round == held(folder)


def test_an_overwritten_file_is_restored_and_few_models_are_stored(play, tmp_path):
    dips = {number: -number for number in range(8)}
    folder = play(tmp_path / "run", 9, dips, KeepBest(), every=2).path
    (folder / "best.safetensors").write_bytes(b"mine")
    play(folder, 10, dips, KeepBest(), every=2)
    assert held(folder) == 7
    assert flox.CheckpointManager(folder / "checkpoints" / "best").rounds() == [4, 6, 7]


def test_a_file_with_no_stored_round_is_the_best_of_the_table(play, killed):
    folder, keeper = killed(15, {4: 2}), KeepBest()
    shutil.rmtree(folder / "checkpoints" / "best")
    play(folder, 16, {4: 2}, keeper)
    assert (keeper.round, held(folder)) == (4, 4)


def test_such_a_file_is_given_up_if_its_round_is_played_again(play, killed):
    folder, keeper = killed(15, {4: 2, 13: 1}), KeepBest()
    shutil.rmtree(folder / "checkpoints" / "best")
    with pytest.warns(flox.FloxWarning, match="round 4 was the best, but its model is gone"):
        play(folder, 16, {4: 2}, keeper)
    assert (keeper.round, held(folder)) == (10, 10)


def test_two_cannot_share_the_file(play, tmp_path):
    with pytest.raises(flox.FloxError, match="only one KeepBest can write"):
        play(tmp_path / "run", 3, {}, KeepBest(), KeepBest("test_accuracy"))


def test_the_round_that_is_scored_after_a_stop_can_be_the_best(federate):
    def stop_at_3(event):
        if event.row["round"] == 3:
            event.stop()

    keeper = KeepBest()
    controller = federate(DeltaTrainer(size=1), evaluate_fn=lambda weights, round: {"loss": -round})
    run = controller.run(9, rounds_per_eval=2, callbacks=[keeper, stop_at_3])
    assert (keeper.round, held(run.path)) == (3, 3)
