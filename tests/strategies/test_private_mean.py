import json

import dp_accounting
import numpy as np
import pytest
from scipy import stats

import flox
from flox.strategies import (
    FedAvg,
    FedAvgM,
    FedNova,
    Flars,
    OortSelector,
    PrivateMean,
    RandomSelector,
    Scaffold,
)
from flox.trainers import DeltaTrainer, MLPTrainer
from tests.client.site_code import Buffered
from tests.strategies.test_server_optimizers import Shifter, Stepper


def private(clip_norm=1, noise_multiplier=0, strategy=FedAvg, **options):
    return strategy(aggregator=PrivateMean(clip_norm, noise_multiplier, **options))


def library_epsilon(noise_multiplier, rounds, delta=1e-5):
    event = dp_accounting.SelfComposedDpEvent(
        dp_accounting.GaussianDpEvent(noise_multiplier), rounds
    )
    return dp_accounting.rdp.RdpAccountant().compose(event).get_epsilon(delta)


def test_whole_updates_are_clipped_weigh_equally_and_a_failure_counts_as_zero(federate):
    configs = {
        "large": {"num_samples": 10**6, "shift": {"a": [30], "b": [40]}},
        "small": {"num_samples": 1, "shift": {"a": [1], "b": [0]}},
        "failed": {},
        "huge": {"num_samples": 1, "shift": {"a": [1.7e308], "b": [1.7e308]}},
    }
    model = {"a": np.ones(1), "b": np.ones(1)}
    with pytest.warns(flox.FloxWarning, match="norm is not finite"):
        run = federate(Shifter(), configs, strategy=private(5), initial_weights=model).run(1)
    assert [w.item() for w in run.weights.values()] == pytest.approx([1 + 4 / 4, 1 + 4 / 4])
    assert run.rounds[0]["epsilon"] == float("inf")


def test_the_divisor_is_the_number_selected(federate):
    options = {"strategy": private(9), "selector": RandomSelector(2)}
    assert federate(DeltaTrainer(size=1), "abcde", **options).run(1).weights["values"] == 1


def test_buffers_that_training_changes_are_refused_by_name_before_any_budget_is_spent(federate):
    with pytest.raises(flox.FloxError, match=r"PrivateMean refuses .*: 'variance', 'batches'. Use"):
        federate(Stepper(), strategy=private(0.5, 1, strategy=FedAvgM)).run(1)
    run = federate(DeltaTrainer(), strategy=private(0.5, 1, strategy=FedAvgM)).run(1)
    assert run.rounds[0]["epsilon"] == pytest.approx(library_epsilon(1, 1))


def test_constant_buffers_get_no_noise_and_one_endpoint_that_changes_them_counts_as_zero(federate):
    configs = {"good": {"changed": ["w"]}, "bad": {"changed": ["w", "mean"]}}
    with pytest.warns(flox.FloxWarning, match=r"'bad' .*rejected.*: 'mean'. Use"):
        weights = federate(Buffered(), configs, strategy=private(10**4, 1e-5)).run(1).weights
    assert weights["w"].mean() == pytest.approx(1 + 5 / 2, abs=0.01)
    assert (weights["mean"], weights["batches"]) == (0, 0)


def test_the_noise_is_gaussian_with_the_stated_deviation_and_no_seed_repeats_it(federate):
    first, second = (
        federate(DeltaTrainer(delta=0, size=200_000), "abcd", strategy=private(2, 3), folder=name)
        .run(1)
        .weights["values"]
        for name in "xy"
    )
    # Each bound is more than six standard errors wide, as this chance cannot be seeded.
    assert first.std() == pytest.approx(2 * 3 / 4, rel=0.01)
    assert stats.kstest(first, "norm", args=(0, 1.5)).statistic < 0.008
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.015


def test_epsilon_is_the_librarys_with_no_credit_for_sampling(federate):
    options = {"strategy": private(1, 1.3, delta=1e-6), "selector": RandomSelector(1)}
    federate(DeltaTrainer(), "abcd", **options).run(2)
    run = federate(DeltaTrainer(), "abcd", **options).run(3)
    expected = [library_epsilon(1.3, rounds, 1e-6) for rounds in (1, 2, 3)]
    assert [row["epsilon"] for row in run.rounds] == pytest.approx(expected, rel=1e-12)


def test_a_model_that_was_seen_before_a_crash_is_charged_and_so_is_its_rerun(federate):
    def crash(weights, round):
        if round == 2:
            raise KeyboardInterrupt
        return {}

    with pytest.raises(KeyboardInterrupt):
        federate(DeltaTrainer(), strategy=private(1, 2), evaluate_fn=crash).run(2)
    run = federate(DeltaTrainer(), strategy=private(1, 2)).run(2)
    expected = [library_epsilon(2, 1), library_epsilon(2, 3)]
    assert [row["epsilon"] for row in run.rounds] == pytest.approx(expected)


def test_max_epsilon_stops_the_run_before_it_is_passed_and_may_be_raised(federate):
    def run_with(rounds_allowed):
        strategy = private(1, 2, max_epsilon=library_epsilon(2, rounds_allowed) + 0.01)
        controller = federate(DeltaTrainer(), strategy=strategy, evaluate_fn=lambda *_: {"n": 1})
        with pytest.warns(flox.FloxWarning, match=f"stops before round {rounds_allowed + 1}"):
            return controller.run(99, rounds_per_eval=50).rounds

    assert [row["test_n"] for row in run_with(3)] == [None, None, 1]
    assert len(run_with(3)) == 3
    assert len(run_with(5)) == 5


@pytest.mark.parametrize("content", [None, "{", {"releases": []}])
def test_a_run_whose_spending_is_unknown_does_not_go_on(federate, content):
    controller = federate(DeltaTrainer(), strategy=private(1, 2))
    ledger = controller.run(1).path / "privacy.json"
    if isinstance(content, dict):
        content = json.dumps(json.loads(ledger.read_text()) | content)
    ledger.unlink() if content is None else ledger.write_text(content)
    with pytest.raises(flox.FloxError, match=r"spent is unknown.*privacy\.json"):
        controller.run(2)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"strategy": private(strategy=Flars)}, "Flars"),
        ({"strategy": private(strategy=Scaffold)}, "Scaffold"),
        ({"strategy": private(strategy=FedNova)}, "FedNova"),
        ({"schedule": flox.Synchronous(balance=True)}, "balance"),
        ({"schedule": flox.Asynchronous(buffer_size=1)}, "Asynchronous"),
        ({"selector": OortSelector(1)}, "OortSelector"),
        ({"config": {"tasks_per_endpoint": 2}}, "tasks_per_endpoint"),
        ({"config": lambda round: {"tasks_per_endpoint": 2}}, "tasks_per_endpoint"),
    ],
)
def test_what_would_leak_around_the_noise_is_refused(federate, options, named):
    with pytest.raises(flox.FloxError, match=f"PrivateMean cannot be used with {named}"):
        federate(MLPTrainer([2, 2]), **{"strategy": private(), **options}).run(1)


def test_a_budget_too_small_for_one_round_is_refused(federate):
    with pytest.raises(flox.FloxError, match="one round already costs"):
        federate(DeltaTrainer(), strategy=private(1, 1, max_epsilon=0.1))
