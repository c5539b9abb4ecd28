"""What a strategy gives each endpoint, and what a task's config holds."""

import json

import numpy as np
import pytest

import flox
from flox.callbacks import Profiler
from flox.strategies import FedAvg, FedProx, Scaffold
from flox.trainers import DeltaTrainer


class Reporting(DeltaTrainer):
    corrects_gradients = reports_steps = True

    def fit(self, weights, data, config):
        task = flox.current_task()
        assert task.config is config
        if task.correction:
            task.correction.gradient_sums.update(task.correction.offsets)
        seen = json.dumps({key: value for key, value in config.items() if key != "weights"})
        return flox.Update(weights, 1, {"config": seen}, steps=1)


def configs(run, endpoint):
    return [json.loads(t["train_config"]) for t in run.tasks if t["endpoint"] == endpoint]


class Giving(FedAvg):
    def __init__(self, given):
        self.given = given

    def endpoint_config(self, endpoint, round, state):
        return self.given


class Counting(FedAvg):
    def config(self):
        return {"for_all": 1, "order": "strategy"}

    def endpoint_config(self, endpoint, round, state):
        own = {"order": "own", "epochs": round, "updates_so_far": state.get("updates", 0)}
        return own if endpoint == "a" else None

    def observe(self, endpoint, update, start, state):
        state["updates"] = state.get("updates", np.array(0)) + 1


def test_each_endpoint_gets_its_own_keys_from_the_state_also_after_a_resume(federate):
    for rounds in (2, 3):
        endpoints = {"a": {"epochs": 9, "order": "endpoint"}, "b": {"epochs": 9}}
        run = federate(Reporting(), endpoints, strategy=Counting()).run(rounds)
    keys = ("epochs", "updates_so_far", "order", "for_all")
    assert [[c[key] for key in keys] for c in configs(run, "a")] == [
        [1, 0, "own", 1],
        [2, 2, "own", 1],
        [3, 4, "own", 1],
    ]
    assert [[c.get(key) for key in keys] for c in configs(run, "b")] == [
        [9, None, "strategy", 1]
    ] * 3


def test_its_rows_are_divided_among_an_endpoints_shares(federate):
    strategy = Giving({"num_samples": 7})
    run = federate(Reporting(), {"a": {"tasks_per_endpoint": 2}}, strategy=strategy).run(1)
    assert [config["num_samples"] for config in configs(run, "a")] == [4, 3]
    strategy = Giving({"num_samples": 1})
    with pytest.raises(flox.FloxError, match="too few for its 2 tasks"):
        federate(Reporting(), {"a": {"tasks_per_endpoint": 2}}, strategy=strategy, folder="b").run(
            1
        )


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"round": 5}, "may not set 'round'"),
        ({"tasks_per_endpoint": 2}, "may not set 'tasks_per_endpoint'"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"mine": {1, 2}}, "must travel as JSON"),
        ([1], "must be a dict"),
    ],
)
def test_a_bad_one_names_the_strategy_and_the_endpoint(federate, given, cause):
    with pytest.raises(flox.FloxError, match=f"Giving.endpoint_config for endpoint 'a'.*{cause}"):
        federate(Reporting(), strategy=Giving(given)).run(1)


@pytest.mark.filterwarnings("ignore:balancing leaves")
@pytest.mark.parametrize("strategy", [FedProx(), Scaffold()])
def test_floxs_own_instructions_are_not_in_the_config(federate, strategy):
    options = {"strategy": strategy, "schedule": flox.Synchronous(balance=True)}
    controller = federate(Reporting(), {"a": {"tasks_per_endpoint": 2}}, **options)
    seen = configs(controller.run(2, callbacks=[Profiler(every=1)]), "a")
    assert len(seen) == 4
    assert not [key for config in seen for key in config if key.startswith("flox")]


class Bulky(DeltaTrainer):
    def fit(self, weights, data, config):
        return flox.Update(weights, 1, extras={"ballast": np.zeros(config["bytes"], np.uint8)})


@pytest.mark.parametrize("limit", [1000, 2**25])
def test_a_strategy_sets_the_limit_on_extras(federate, limit):
    strategy = type("Limited", (FedAvg,), {"max_extras_bytes": limit})()
    sizes = {"within": {"bytes": limit}, "past": {"bytes": limit + 100}}
    with pytest.warns(flox.FloxWarning, match="'past' .* this model allows"):
        run = federate(Bulky(size=1), sizes, strategy=strategy).run(1)
    assert {t["endpoint"]: t["status"] for t in run.tasks} == {"within": "ok", "past": "rejected"}
