"""The plans, from times that the endpoints make up, so that no test depends on a real clock."""

import os
import time

import numpy as np
import pytest

import flox
from flox.aggregation.round_fold import FoldInputs
from flox.controller.dispatch.attempt import Attempt
from flox.strategies import FedAvgM, FedNova, WeightedMean
from flox.strategies.balanced import GradualFold
from flox.trainers.settings import TrainingSettings


class Walker(flox.Trainer):
    """Each step adds `slope`."""

    needs_data = False

    def initial_weights(self, seed):
        return {"x": 0.0}

    def fit(self, weights, data, config):
        steps = config["local_steps"]
        moved = {"x": weights["x"] + steps * config.get("slope", 0)}
        return flox.Update(moved, config.get("rows", 3200), steps=steps)


class Boasting(flox.Client):
    def on_model_send(self, fit_results, training_data=None, config=None, **measurements):
        training = config["local_steps"] * config["step"] + config.get("warm_up", 0) * (
            config["round"] == 1
        )
        if training > config.get("dies_after", 1e9):
            os._exit(9)
        return {
            "training_runtime": training,
            "task_runtime": training + config.get("fixed", 0),
            **config.get("facts", {}),
        }


@pytest.fixture(autouse=True)
def believing_controller(monkeypatch):
    seconds = property(lambda attempt: attempt.reply.result.get("task_runtime", 0))
    monkeypatch.setattr(Attempt, "seconds", seconds)


@pytest.fixture
def plans(federate):
    """Each endpoint's planned steps, by round. Every round is a resume."""

    def run(configs, rounds=3, config=None, **schedule):
        schedule = flox.Synchronous(balance=True, **schedule)
        controller = federate(
            Walker(), configs, client=Boasting(), schedule=schedule, config=config
        )
        for number in range(1, rounds + 1):
            tasks = controller.run(number, progress=False).tasks
        assert all(t["steps"] == t["planned_steps"] for t in tasks if t["status"] == "ok")
        return {
            name: [t["planned_steps"] for t in tasks if t["endpoint"] == name] for name in configs
        }

    return run


def test_all_get_the_time_that_the_quickest_needs(plans, tmp_path):
    configs = {"fast": {"step": 1}, "slow": {"step": 4}, "far": {"step": 1, "fixed": 30}}
    assert plans(configs) == {"fast": [8, 100, 100], "slow": [8, 25, 25], "far": [8, 70, 70]}
    assert {t["planned_seconds"] for t in flox.Run.open(tmp_path / "run").tasks[3:]} == {100}


def test_the_first_guess_comes_from_cores_and_is_never_more_than_was_configured(plans):
    configs = {"big": {"threads": 4}, "huge": {"threads": 99}, "brief": {"local_steps": 3}}
    assert plans(configs, 1, {"step": 1}) == {"big": [32], "huge": [64], "brief": [3]}


def test_epochs_that_end_before_the_plan_set_the_configured_work(federate):
    class Loading(Walker):
        """As if its own loader made 5 batches of the 3,200 rows."""

        def fit(self, weights, data, config):
            settings = TrainingSettings.from_config(config)
            steps = min(settings.local_steps, 5 * settings.most_passes)
            return flox.Update(weights, 3200, steps=steps)

    schedule, config = flox.Synchronous(balance=True), {"epochs": 2, "threads": 1}
    run = federate(Loading(), schedule=schedule, config=config).run(3)
    assert [(t["planned_steps"], t["steps"]) for t in run.tasks] == [(8, 8), (200, 10), (10, 10)]


def test_a_queue_counts_as_overhead_and_is_shared_out_within_a_backend(
    shared_workers, tmp_path, monkeypatch
):
    waits = {"near": 0, "early": 10, "late": 50}
    monkeypatch.setattr(Attempt, "overheads", lambda attempt: (waits[attempt.member.name], 0))
    endpoints = [flox.Endpoint("near", backend=flox.LocalBackend(1))]
    endpoints += [flox.Endpoint(name, backend=shared_workers) for name in ("early", "late")]
    options = {"client": Boasting(), "config": {"step": 1}, "output_dir": tmp_path}
    run = flox.Controller(
        endpoints, Walker(), schedule=flox.Synchronous(balance=True), **options
    ).run(3)
    planned = {task["endpoint"]: task["planned_steps"] for task in run.tasks}
    assert planned == {"near": 100, "early": 70, "late": 70}


def test_a_tiny_site_that_starves_the_others_is_named(plans):
    with pytest.warns(flox.FloxWarning, match="leaves 2 of the 101 configured steps.*'tiny'"):
        plans({"tiny": {"rows": 20}, "large": {}}, 2, {"step": 1})


def test_the_quickest_may_be_the_one_with_the_least_work(plans):
    configs = {
        "small": {"step": 2, "rows": 100, "epochs": 2, "batch_size": 10},
        "large": {"step": 1},
    }
    assert plans(configs, 2) == {"small": [8, 20], "large": [8, 40]}


def test_a_warm_up_is_forgotten(plans):
    configs = {"gpu": {"step": 1, "warm_up": 72}, "cpu": {"step": 5}}
    assert plans(configs) == {"gpu": [8, 50, 100], "cpu": [8, 100, 20]}


def test_an_endpoint_too_far_away_still_takes_a_step(plans):
    assert plans({"near": {"step": 1}, "far": {"step": 1, "fixed": 900}}, 2)["far"] == [8, 1]


@pytest.mark.parametrize("limit", ["timeout", "round_timeout"])
def test_a_plan_keeps_inside_the_deadline(plans, limit):
    assert plans({"a": {"step": 1, "threads": 1}}, 2, **{limit: 50}) == {"a": [8, 40]}


def test_a_plan_keeps_inside_memory_and_walltime(plans):
    facts = {
        "full": {"task_peak_memory": 95, "endpoint_available_memory": 100},
        "ending": {"endpoint_walltime_left": 5000},
        "over": {"endpoint_walltime_left": 500},
        "odd": {"task_peak_memory": "a lot", "endpoint_walltime_left": None},
    }
    planned = plans({name: {"step": 100, "facts": f} for name, f in facts.items()}, 2)
    assert {name: steps[1] for name, steps in planned.items()} == {
        "full": 8,
        "ending": 40,
        "over": 100,
        "odd": 100,
    }


def test_an_endpoint_in_a_slurm_job_reports_its_time_left(federate, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    schedule = flox.Synchronous(balance=True)
    run = federate(Walker(), backend=flox.LocalBackend(1), schedule=schedule).run(1)
    assert 3000 < run.tasks[0]["endpoint_walltime_left"] <= 3600


@pytest.mark.filterwarnings("ignore::flox.FloxWarning")
def test_a_task_that_died_is_followed_by_a_shorter_one(plans):
    configs = {"sound": {"step": 1}, "frail": {"step": 1, "dies_after": 60}}
    assert plans(configs, retries=0)["frail"] == [8, 100, 50]


def moves(federate, slopes, slowness, rounds):
    """How far each round after the trial moves the model."""
    configs = {
        "fast": {"step": 1, "slope": slopes[0]},
        "slow": {"step": slowness, "slope": slopes[1]},
    }
    options = {"schedule": flox.Synchronous(balance=True), "client": Boasting()}
    controller = federate(Walker(), configs, **options)
    return np.diff([controller.run(n, progress=False).weights["x"] for n in range(1, rounds + 2)])


def test_steps_that_differ_mildly_are_corrected_just_as_by_fednova(federate):
    """100 steps of 3 and 50 of -1: the mean step, 1, times the mean number of steps."""
    assert moves(federate, (3, -1), 2, 1) == pytest.approx([75])


def test_the_fast_do_not_pull_the_model_their_way(federate):
    """100 steps of 1 and 20 of -1 would move it by 40 a round. The stretch is 1.8."""
    left = 1 - 0.25 / 0.8
    assert moves(federate, (1, -1), 5, 12) == pytest.approx(40 * left ** np.arange(1, 13))


def test_very_unequal_steps_converge_where_fednova_diverges(federate):
    class Settling(Walker):
        def fit(self, weights, data, config):
            gap = (weights["x"] - config["centre"]) * 0.5 ** config["local_steps"]
            return flox.Update({"x": config["centre"] + gap}, 1, steps=config["local_steps"])

    def end(folder, slow_steps, **options):
        configs = {
            "fast": {"step": 1, "local_steps": 100},
            "slow": {"step": 10, "local_steps": slow_steps},
        }
        options |= {"client": Boasting(), "config": {"centre": 1}, "folder": folder}
        return federate(Settling(), configs, **options).run(20, progress=False).weights["x"]

    assert end("balanced", 100, schedule=flox.Synchronous(balance=True)) == pytest.approx(
        1, abs=1e-4
    )
    with_momentum = {"schedule": flox.Synchronous(balance=True), "strategy": FedAvgM(1, 0.5)}
    assert end("momentum", 100, **with_momentum) == pytest.approx(1, abs=0.01)
    assert abs(end("nova", 10, strategy=FedNova())) > 1000


def test_a_round_without_the_slowest_pays_only_part_of_what_is_owed():
    model = {"x": np.zeros(1)}
    state = {"rate": np.array(0.2), "owed/x": np.ones(1)}
    fold = GradualFold(FoldInputs(WeightedMean(), model, {"x"}, state=state))
    fold.add("a", flox.Update(model, 1, steps=100), model, 0)
    assert [fold.unrounded().offsets["x"], fold.state["owed/x"]] == pytest.approx([0.25, 0.75])
