import gc
import math
import os
import time
from collections import Counter

import numpy as np
import pytest

import flox
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.round_model import RoundModel
from flox.strategies import FedAvg, FedAvgM, Median, Scaffold
from flox.trainers import DeltaTrainer
from tests.controller.scripted import Scripted
from tests.strategies.test_client_drift import SITES, WORK, Quadratic

PAIR = {"a": {"delta": 1, "num_samples": 1}, "b": {"delta": 10, "num_samples": 3}}
quietly = pytest.mark.filterwarnings("ignore::flox.FloxWarning")


def scripted(federate, script, *, trainer=None, strategy=None, **schedule):
    return federate(
        trainer or DeltaTrainer(size=1),
        PAIR,
        backend=Scripted(script),
        strategy=strategy,
        schedule=flox.Asynchronous(**schedule),
    )


def columns(run, *names):
    return [tuple(task.get(name) for name in names) for task in run.tasks]


def test_a_stale_change_is_measured_from_its_own_model_and_damped(federate):
    run = scripted(federate, "aaab", buffer_size=1).run(4)
    assert run.weights["values"] == pytest.approx([3 + 10 / math.sqrt(1 + 3)])
    assert columns(run, "round", "endpoint", "status", "staleness") == [
        (1, "a", "ok", 0),
        (2, "a", "ok", 0),
        (3, "a", "ok", 0),
        (4, "b", "ok", 3),
        (4, "a", "aborted", None),
    ]


def test_a_buffer_is_weighted_by_samples_and_goes_through_the_server_optimizer(federate):
    run = scripted(federate, "aaba", buffer_size=2, strategy=FedAvgM(0.5, 0.9)).run(2)
    second = (3 * 10 / math.sqrt(2) + 1 * 1) / 4
    assert run.weights["values"] == pytest.approx([0.5 * 1 + 0.5 * (0.9 * 1 + second)])
    assert [(row["participants"], row["samples_count"]) for row in run.rounds] == [(1, 2), (2, 4)]


def test_a_too_stale_update_is_rejected_and_its_endpoint_goes_on_at_once(federate):
    with pytest.warns(flox.FloxWarning, match="staleness is 2, and max_staleness is 1"):
        run = scripted(federate, "aabb", buffer_size=1, max_staleness=1).run(3)
    assert columns(run, "endpoint", "status", "staleness")[2:4] == [
        ("b", "rejected", 2),
        ("b", "ok", 0),
    ]
    assert run.weights["values"].tolist() == [12]


class Counting(DeltaTrainer):
    def fit(self, weights, data, config):
        state = flox.current_task().state
        state["tasks"] = state.get("tasks", np.array(0)) + 1
        update = super().fit(weights, data, config)
        update.metrics = {"tasks": int(state["tasks"]), "seed": config["seed"]}
        return update


def test_each_task_in_a_round_has_its_own_seed_and_the_state_of_the_one_before(federate):
    run = scripted(federate, "aaaaaa", trainer=Counting(), buffer_size=3).run(2)
    counts, seeds = zip(*columns(run, "train_tasks", "train_seed")[:6], strict=True)
    assert counts == (1, 2, 3, 4, 5, 6)
    assert len(set(seeds)) == 6


def test_an_early_stop_aborts_what_is_out_and_records_it(federate):
    backend, schedule = Scripted("a"), flox.Asynchronous(buffer_size=1)
    controller = federate(DeltaTrainer(), PAIR, backend=backend, schedule=schedule)
    run = controller.run(9, callbacks=[lambda event: event.stop()])
    assert columns(run, "round", "endpoint", "status") == [(1, "a", "ok"), (1, "b", "aborted")]
    assert backend.aborted == ["b"]


def test_a_slow_endpoint_holds_nobody_up_and_only_its_model_is_kept(federate):
    def count_open_models(event):
        if event.row["round"] == 19:
            gc.collect()
            handouts = [o for o in gc.get_objects() if type(o) is RoundModel]
            counts.append(len(handouts))

    counts, configs = [], {"quick": {}, "asleep": {"sleep": 600}}
    controller = federate(DeltaTrainer(size=1), configs, schedule=flox.Asynchronous(buffer_size=1))
    gc.collect()
    before = sum(type(o) is RoundModel for o in gc.get_objects())
    run = controller.run(20, callbacks=[count_open_models])
    assert run.weights["values"].tolist() == [20]
    assert counts == [before + 1]


def test_a_run_goes_on_after_an_interrupt_with_each_round_and_state_once(federate):
    def interrupt(event):
        if event.row["round"] == 4:
            raise KeyboardInterrupt

    controller = federate(Counting(sleep=0.01), "ab", schedule=flox.Asynchronous(buffer_size=2))
    with pytest.raises(KeyboardInterrupt):
        controller.run(8, callbacks=[interrupt])
    run = controller.run(8)
    assert [row["round"] for row in run.rounds] == list(range(1, 9))
    for name in "ab":
        counts = [
            t["train_tasks"] for t in run.tasks if (t["endpoint"], t["status"]) == (name, "ok")
        ]
        assert counts == list(range(1, len(counts) + 1))


class Faulty(DeltaTrainer):
    def fit(self, weights, data, config):
        match config["endpoint"]:
            case "raises":
                raise RuntimeError("no luck")
            case "exits":
                os._exit(1)
            case "hangs":
                time.sleep(600)
            case "poisons":
                weights["values"][:] = np.nan
        return super().fit(weights, data, config)


@quietly
def test_each_fault_costs_only_its_own_update(federate):
    names = ["good", "raises", "exits", "hangs", "poisons"]
    schedule = flox.Asynchronous(buffer_size=2, timeout=2, retries=0)

    def stop_once_all_have_failed(event):
        if {task["endpoint"] for task in flox.Run.open(event.path).tasks} == set(names):
            event.stop()

    controller = federate(Faulty(sleep=0.1), names, backend=flox.LocalBackend(5), schedule=schedule)
    run = controller.run(1000, callbacks=[stop_once_all_have_failed])
    assert set(columns(run, "endpoint", "status")) >= {
        ("raises", "error"),
        ("exits", "lost"),
        ("hangs", "timeout"),
        ("poisons", "rejected"),
    }
    assert {task["endpoint"] for task in run.tasks if task["status"] == "ok"} == {"good"}
    failed = [t for t in run.tasks if t["status"] not in ("ok", "aborted")]
    assert max(Counter((task["endpoint"], task["round"]) for task in failed).values()) == 1


def test_when_all_fail_the_error_says_why(federate):
    with pytest.raises(flox.FloxError, match=r"(?s)0 of 1 endpoint succeeded.*no luck"):
        federate(Faulty(), ["raises"], schedule=flox.Asynchronous(buffer_size=3)).run(2)


def test_scaffold_reaches_the_optimum(federate):
    options = {"strategy": Scaffold(), "schedule": flox.Asynchronous(buffer_size=2)}
    controller = federate(
        Quadratic(), SITES, backend=Scripted(["flat", "steep"] * 80), config=WORK, **options
    )
    assert controller.run(80, progress=False).weights["x"] == pytest.approx(0.8, abs=1e-5)


def test_a_quick_liar_has_one_vote_in_a_robust_aggregator(federate):
    configs = {"liar": {"delta": -100}, "a": {"sleep": 0.1}, "b": {"sleep": 0.1}}
    options = {
        "strategy": FedAvg(aggregator=Median()),
        "schedule": flox.Asynchronous(buffer_size=3),
    }
    assert federate(DeltaTrainer(size=1), configs, **options).run(2).weights["values"] == 2


def test_stale_buffers_are_damped_toward_the_models(federate):
    class Buffered(DeltaTrainer):
        def initial_weights(self, seed):
            return {"mean": np.zeros(1), "batches": np.array(0)}

        def buffer_names(self):
            return {"mean"}

    weights = scripted(federate, "aaab", trainer=Buffered(), buffer_size=1).run(4).weights
    assert (weights["mean"], weights["batches"]) == (3 + (10 - 3) / 2, 3)


def test_a_strategy_observes_an_update_beside_the_model_that_it_began_with(federate):
    class Watching(FedAvg):
        def observe(self, endpoint, update, start, state):
            seen.append((endpoint, start["values"].item()))

    seen = []
    scripted(federate, "aab", buffer_size=1, strategy=Watching()).run(3)
    assert seen == [("a", 0), ("a", 1), ("b", 0)]


def test_a_selector_chooses_among_the_idle_and_only_its_choice_gets_work(federate):
    class Taking:
        def select(self, endpoints, seed, state):
            offered.append(list(endpoints))
            return {1: ["a", "b"], 2: ["c"]}[len(offered)]

    offered, schedule = [], flox.Asynchronous(buffer_size=2)
    options = {"backend": Scripted("aabc"), "selector": Taking(), "schedule": schedule}
    run = federate(DeltaTrainer(), "abc", **options).run(2)
    assert offered == [["a", "b", "c"], ["a", "c"]]
    assert [task["endpoint"] for task in run.tasks] == ["a", "a", "b", "c"]


@quietly
def test_an_endpoint_that_keeps_failing_is_asked_ever_more_rarely(federate):
    script = [
        name for n in range(1, 17) for name in ["raises"] * (n in (1, 2, 4, 8, 16)) + ["good"]
    ]
    schedule = flox.Asynchronous(buffer_size=1, retries=0)
    run = federate(Faulty(), ["good", "raises"], backend=Scripted(script), schedule=schedule).run(
        16
    )
    assert [task["round"] for task in run.tasks if task["endpoint"] == "raises"] == [1, 2, 4, 8, 16]


@quietly
def test_an_evaluation_does_not_wait_for_ever_behind_a_hung_task(shared_workers, tmp_path):
    class Scored(Faulty):
        def evaluate(self, weights, data, config):
            return flox.Evaluation(1, {})

    endpoints = [flox.Endpoint("good", backend=shared_workers)]
    endpoints.append(flox.Endpoint("hangs", backend=flox.LocalBackend(1)))
    schedule = flox.Asynchronous(buffer_size=1, timeout=1)
    options = {"schedule": schedule, "config": {"evaluate": True}, "output_dir": tmp_path}
    run = flox.Controller(endpoints, Scored(), **options).run(2)
    assert [row["eval_participants"] for row in run.rounds] == [2, 2]
    assert ("hangs", "timeout") in columns(run, "endpoint", "status")


def test_tasks_that_ended_are_not_kept_until_their_deadlines(federate):
    def attempts():
        gc.collect()
        return sum(type(o) is Attempt for o in gc.get_objects())

    counts, schedule = [attempts()], flox.Asynchronous(buffer_size=2, timeout=3600)
    callback = lambda event: event.row["round"] == 59 and counts.append(attempts())  # noqa: E731
    federate(DeltaTrainer(), "ab", schedule=schedule).run(60, callbacks=[callback], progress=False)
    assert counts[1] - counts[0] < 40
