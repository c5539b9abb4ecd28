"""Under compression, a group gets one encoded change and returns one encoded sum."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import flox
from flox.core.state_versions import DISCARD_KEY
from tests.groups.trainers import Mixed, Wandering, mean_step

SIZE = 50_000


class Steady(Wandering):
    """Takes the step of round 1 in every round."""

    def fit(self, weights, data, config):
        return flox.Update({"w": weights["w"] + mean_step([1], self.size).astype("f4")}, 1)


def test_a_group_moves_a_twelfth_of_one_model_each_way(build):
    options = {"trainer": Wandering(SIZE), "compression": flox.Quantization()}
    first, _, third = build("aaa", **options).run(3).rounds
    assert 4 * SIZE < first["bytes_sent"] < 4.1 * SIZE
    assert max(third["bytes_sent"], third["bytes_received"]) < 4 * SIZE / 12
    whole = third["bytes_sent"] + third["bytes_received"] + third["bytes_saved"]
    assert whole == pytest.approx(3 * 2 * 4 * SIZE, rel=0.01)

    change = build("aaa", folder="one", **options).run(1).weights["w"]
    change -= Wandering(SIZE).initial_weights(0)["w"]
    exact = mean_step([1, 2, 5], SIZE)
    assert change @ exact / (exact @ exact) == pytest.approx(1, abs=0.02)  # It has no bias.


def test_a_coarse_step_keeps_its_residual_with_the_group_through_a_resume_and_a_miss(
    build, usual_variables
):
    options = {"trainer": Steady(SIZE), "compression": flox.Quantization(2)}
    run = build("aa", **options).run(12)
    step = mean_step([1], SIZE)
    error = run.weights["w"] - Steady(SIZE).initial_weights(0)["w"] - 12 * step
    assert error.std() < 1.5 * step.std()  # Without the group's residual, it grows to 5 steps.

    def wipe(event):
        shutil.rmtree(f"{usual_variables['FLOX_STATE_DIR']}/cache/models", ignore_errors=True)

    build("aa", folder="resumed", **options).run(5)
    resumed = build("aa", folder="resumed", **options).run(12, callbacks=[wipe])
    assert resumed.weights["w"].tobytes() == run.weights["w"].tobytes()
    assert resumed.rounds[-1]["bytes_sent"] > 4 * SIZE


def test_what_stays_exact_alone_stays_exact_in_a_sum(build):
    options = {"trainer": Mixed(), "compression": flox.Quantization()}
    grouped, flat = (build(groups, **options).run(6).weights for groups in ("aaaab-bb", "--------"))
    assert [x.tobytes() for x in grouped.values()] == [x.tobytes() for x in flat.values()]
    assert grouped["half"][0] == np.float16(1 + 2**-10)


@pytest.mark.parametrize(("step", "models"), [(None, [2, 1, 1]), (1, [1, 0, 0])])
def test_a_group_gets_each_model_once_and_keeps_none_after_its_last_task(
    build, usual_variables, step, models
):
    cache, kept = Path(usual_variables["FLOX_STATE_DIR"], "cache"), []
    others = set(cache.rglob("model.safetensors"))
    options = {"compression": step and flox.Quantization(step), "config": {"evaluate": True}}
    run = build("aaa", trainer=Wandering(SIZE), **options).run(
        3, callbacks=[lambda _: kept.append(len(set(cache.rglob("model.safetensors")) - others))]
    )
    assert [row["bytes_sent"] // (4 * SIZE) for row in run.rounds] == models
    assert kept == ([1, 1, 0] if step else [0, 0, 0])


def test_a_group_keeps_the_last_model_for_any_member_that_scores_it(build):
    options = {"trainer": Wandering(SIZE), "compression": flox.Quantization()}
    for scorer in (0, 1):
        run = build("aa", {scorer: {"evaluate": True}}, folder=str(scorer), **options).run(1)
        assert run.tasks[-1]["kind"] == "evaluate" and run.tasks[-1]["bytes_sent"] < SIZE


@pytest.mark.parametrize("groups", ["aa", "--"])
def test_a_lost_residual_fails_a_task_before_it_trains_and_can_be_given_up(
    build, usual_variables, tmp_path, groups
):
    class Noting(Steady):
        def fit(self, weights, data, config):
            (tmp_path / f"trained-{config['round']}").touch()
            return super().fit(weights, data, config)

    options = {"trainer": Noting(SIZE), "compression": flox.Quantization(4)}
    run_id = build(groups, **options).run(1).record["run_id"]
    shutil.rmtree(Path(usual_variables["FLOX_STATE_DIR"], "state", "v1", run_id))
    with pytest.raises(flox.FloxError, match=f"(?s)cannot be read.*{DISCARD_KEY}: 1"):
        build(groups, **options).run(2)
    assert not (tmp_path / "trained-2").exists()
    run = build(groups, config={DISCARD_KEY: 1}, **options).run(2)
    assert run.rounds[-1]["participants"] == 2
