"""A user's aggregator: what it is given, and what it takes over from one that it wraps."""

import json
from dataclasses import replace

import numpy as np
import pytest

import flox
from flox.strategies import (
    FedAdam,
    FedAvg,
    FedAvgM,
    FedNova,
    Krum,
    Median,
    PrivateMean,
    WeightedMean,
)
from flox.trainers import DeltaTrainer
from tests.controller.scripted import Scripted
from tests.rigs.processes import flox_command
from tests.strategies.rounds import ASYNCHRONOUS, BALANCED, Server

STRATEGIES = [FedAvg, FedAvgM, FedAdam, FedNova]
SCHEDULES = [None, BALANCED, ASYNCHRONOUS]


class PlainMean:
    """Uses nothing of flox, and notes all that it is given."""

    def __init__(self):
        self.models, self.seen = [], []

    def begin(self, model):
        self.models.append(model)
        return PlainFold(self.seen)


class PlainFold:
    def __init__(self, seen):
        self.seen, self.updates = seen, []

    def add(self, update):
        self.seen.append(update.weights)
        self.updates.append(update)

    def result(self):
        counts = [update.samples_count for update in self.updates]
        return {
            name: np.average([update.weights[name] for update in self.updates], 0, counts)
            for name in self.updates[0].weights
        }


class MeanOfChanges(PlainMean):
    takes_changes = True


class Passing:
    """Passes everything on, through a fold of its own, and declares nothing."""

    def __init__(self, inner):
        self.inner = inner

    def begin(self, model):
        return PassingFold(self.inner.begin(model))


class PassingFold:
    def __init__(self, fold):
        self.add, self.result = fold.add, fold.result


class Declared(Passing):
    @property
    def wraps(self):
        return self.inner


class Forwarding(Passing):
    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name) if "inner" in vars(self) else object().missing


def three_rounds(strategy, schedule):
    server = Server(strategy, {"w": np.full(2, 100.0), "b": np.full((), 50.0)}, schedule, ["b"])
    for _ in range(3):
        older = {name: array - 1 for name, array in server.model.items()}
        updates = [server.shifted(1, 1, 2), server.shifted(-2, 3, 3), server.shifted(0.5, 2, 5)]
        assert not server.play(updates, {1: (older, 3)} if schedule is ASYNCHRONOUS else None)
    return server.model


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("own", [PlainMean, MeanOfChanges])
def test_it_gets_what_it_declared_under_every_strategy_and_schedule(own, strategy, schedule):
    model = three_rounds(strategy(aggregator=(mean := own())), schedule)
    for name, expected in three_rounds(strategy(), schedule).items():
        assert model[name] == pytest.approx(expected, abs=1e-9)
    centres = {"w": 0, "b": 0} if own is MeanOfChanges else {"w": 100, "b": 50}
    assert len(mean.seen) >= 9
    for weights in [*mean.models, *mean.seen]:
        assert all(np.abs(weights[name] - centre).max() < 10 for name, centre in centres.items())


class Capped(WeightedMean):
    """Its result does not shift with the updates, whatever its parent's does."""

    def begin(self, model):
        fold = PassingFold(super().begin(model))
        mean = fold.result
        fold.result = lambda: {name: np.minimum(a, 100.25) for name, a in mean().items()}
        return fold


@pytest.mark.parametrize("schedule", [None, ASYNCHRONOUS])
@pytest.mark.parametrize("strategy", [FedAvg, FedNova])
def test_its_result_is_the_next_model(strategy, schedule):
    server = Server(strategy(aggregator=Capped()), {"w": np.full(1, 100.0)}, schedule)
    server.play([server.shifted(1, steps=2), server.shifted(3, steps=9)])
    assert server.model["w"] == 100.25


def test_changes_keep_short_floats_small_steps_and_leave_integers_alone():
    model = {"w": np.ones(1, "f2"), "n": np.array([7])}
    server = Server(FedAvg(aggregator=(mean := MeanOfChanges())), model)
    for _ in range(8):
        nudged = {"w": np.nextafter(server.model["w"], np.float16(2)), "n": np.array([9])}
        server.play([flox.Update(nudged, 1), flox.Update(server.model | {"n": np.array([9])}, 3)])
    assert server.model["w"] == 1 + 2 * 2.0**-10 and server.model["n"] == 9
    assert (mean.seen[0]["w"].dtype, mean.seen[0]["n"]) == (np.float32, 9)


def test_a_result_of_another_structure_is_named():
    class Short(PlainMean):
        def begin(self, model):
            fold = super().begin(model)
            fold.result = dict
            return fold

    server = Server(FedAvg(aggregator=Short()), {"w": np.ones(1)})
    with pytest.raises(flox.FloxError, match="the aggregator's result: missing tensor 'w'"):
        server.play([server.shifted(1)])


@pytest.mark.parametrize("wrapper", [Passing, Declared, Forwarding])
def test_a_wrapped_mean_still_takes_several_updates_of_an_endpoint(federate, wrapper):
    run = federate(
        DeltaTrainer(size=1),
        {"a": {"delta": 1}, "b": {"delta": 10}},
        backend=Scripted("aaa"),
        strategy=FedAvg(aggregator=wrapper(WeightedMean())),
        schedule=flox.Asynchronous(buffer_size=3, timeout=5),
    ).run(1)
    assert run.weights["values"] == 1
    assert [task["endpoint"] for task in run.tasks if task["status"] == "ok"] == ["a"] * 3


@pytest.mark.parametrize("wrapper", [Passing, Declared, Forwarding])
def test_a_wrapped_krum_still_needs_its_updates(federate, wrapper):
    with pytest.raises(flox.FloxError, match="needs 4 updates"):
        federate(DeltaTrainer(), "abc", strategy=FedAvg(aggregator=wrapper(Krum(1)))).run(1)


@pytest.mark.parametrize("inner", [WeightedMean(), Median(), Krum(0), PrivateMean(9, 0)])
def test_a_built_in_fold_gives_one_result_and_none_of_nothing(inner):
    fold = inner.begin({"w": np.zeros(1)})
    with pytest.raises(flox.FloxError, match="was given no update"):
        fold.result()
    for value in (2.5, 1.5, 3.5):
        fold.add(flox.Update({"w": np.array([value])}, 1))
    assert [fold.result()["w"], fold.result()["w"]] == [2.5, 2.5]
    with pytest.raises(flox.FloxError, match=r"after its result\(\) was taken"):
        fold.add(flox.Update({"w": np.zeros(1)}, 1))


@pytest.mark.parametrize("wrapper", [Declared, Forwarding])
def test_a_wrapper_passes_changes_on_to_one_that_takes_them(wrapper):
    three_rounds(FedAvg(aggregator=wrapper(mean := MeanOfChanges())), None)
    assert [weights["w"][0] for weights in mean.seen] == pytest.approx([1, -2, 0.5] * 3)


def test_a_wrapper_that_would_pass_weights_for_changes_is_refused(federate):
    with pytest.raises(flox.FloxError, match=r"Passing holds a MeanOfChanges.*takes changes"):
        federate(DeltaTrainer(), strategy=FedAvg(aggregator=Passing(MeanOfChanges())))


class ItsOwnFold(PlainFold):
    def __init__(self):
        super().__init__([])

    def begin(self, model):
        self.updates = []
        return self


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_it_may_be_its_own_fold(schedule):
    model = three_rounds(FedAvg(aggregator=ItsOwnFold()), schedule)
    assert model["w"] == pytest.approx(three_rounds(FedAvg(), schedule)["w"], abs=1e-9)


class Hidden:
    """Names no attribute that flox could look at."""

    def __init__(self, inner):
        self.begin = lambda model: PassingFold(inner.begin(model))


class Inheriting(PrivateMean):
    def begin(self, model):
        return PassingFold(super().begin(model))


def inheriting(mean):
    return Inheriting(mean.clip_norm, mean.noise_multiplier, max_epsilon=mean.max_epsilon)


def nested(mean):
    return Declared(Declared(mean))


@pytest.mark.parametrize("wrapper", [Declared, Forwarding, nested, inheriting])
class TestAroundPrivateMean:
    def test_the_budget_is_kept(self, federate, wrapper):
        def epsilons(aggregator, folder):
            strategy = FedAvg(aggregator=aggregator)
            with pytest.warns(flox.FloxWarning, match="max_epsilon is 4"):
                run = federate(DeltaTrainer(), "ab", strategy=strategy, folder=folder).run(50)
            (releases,) = json.loads((run.path / "privacy.json").read_text())["releases"]
            assert releases["count"] == len(run.rounds)
            return [row["epsilon"] for row in run.rounds]

        mean = PrivateMean(1, 2, max_epsilon=4)
        assert epsilons(wrapper(mean), "wrapped") == (bare := epsilons(mean, "bare"))
        assert 1 < len(bare) < 50

    def test_it_divides_by_those_selected_and_refuses_changed_buffers(self, wrapper):
        model = {"w": np.zeros(1), "b": np.zeros(1)}
        server = Server(FedAvg(aggregator=wrapper(PrivateMean(1, 0))), model, buffers=["b"])
        rejected = server.play([flox.Update(model | {"w": np.full(1, 5.0)}, 1), server.shifted(1)])
        assert "changes buffers" in rejected[1]
        assert server.model["w"] == 0.5

    def test_what_would_leak_is_refused(self, federate, wrapper):
        with pytest.raises(flox.FloxError, match="cannot be used with FedNova"):
            federate(DeltaTrainer(), strategy=FedNova(aggregator=wrapper(PrivateMean(1, 1))))


class Late(Passing):
    def begin(self, model):
        fold = PlainFold([])

        def result():
            inner = self.inner.begin(model)
            for update in fold.updates:
                inner.add(update)
            return inner.result()

        fold.result = result
        return fold


class Twice(Declared):
    def begin(self, model):
        self.inner.begin(model)
        return self.inner.begin(model)


class Doubling(Declared):
    def begin(self, model):
        fold = super().begin(model)
        add = fold.add
        fold.add = lambda update: [add(update), add(replace(update))]
        return fold


class Idle(Declared):
    def begin(self, model):
        return WeightedMean().begin(model)


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        (Passing, "the attribute `wraps`"),
        (Hidden, "the attribute `wraps`"),
        (lambda mean: Late(Hidden(mean)), "the attribute `wraps`"),
        (lambda mean: Passing(Declared(mean)), "the attribute `wraps`"),
        (Twice, "begun twice"),
        (Doubling, "more updates than endpoints"),
        (Idle, "did not use it in round 1"),
    ],
)
def test_a_wrapper_under_which_epsilon_would_not_hold_releases_no_model(
    federate, tmp_path, wrapper, cause
):
    strategy = FedAvg(aggregator=wrapper(PrivateMean(1, 2, max_epsilon=4)))
    with pytest.raises(flox.FloxError, match=cause):
        federate(DeltaTrainer(), "ab", strategy=strategy).run(50)
    assert flox.CheckpointManager(tmp_path / "run" / "checkpoints").rounds() in ([], [0])


@pytest.mark.parametrize("wrapper", [Declared, nested])
def test_a_wrapped_aggregators_arguments_are_recorded_and_fixed(federate, wrapper):
    def train(rounds, inner):
        return federate(DeltaTrainer(), strategy=FedAvg(aggregator=wrapper(inner))).run(rounds)

    assert '"delta": 1e-05' in json.dumps(train(1, PrivateMean(1, 2, max_epsilon=3)).record)
    for other in (PrivateMean(1, 2, delta=0.01), WeightedMean()):
        with pytest.raises(flox.FloxError, match="another seed or strategy"):
            train(2, other)
    assert len(train(3, PrivateMean(1, 2, max_epsilon=9)).rounds) == 3


def test_a_federation_file_gives_a_wrapper_its_aggregator(tmp_path):
    (tmp_path / "own.py").write_text(
        "class Passing:\n    def __init__(self, wraps):\n        self.wraps = wraps\n\n"
        "    def begin(self, model):\n        return self.wraps.begin(model)\n"
    )
    (tmp_path / "f.yaml").write_text(
        "trainer: delta\nendpoints: [{name: a}]\nrounds: 1\noutput_dir: out\nstrategy:\n"
        "  type: fedavg\n  aggregator:\n    type: own.py:Passing\n"
        "    wraps: {type: private_mean, clip_norm: 1, noise_multiplier: 2}"
    )
    assert flox_command("run", "f.yaml", cwd=tmp_path).returncode == 0
    assert flox.Run.open(tmp_path / "out").rounds[0]["epsilon"] == pytest.approx(2.17, abs=0.01)
