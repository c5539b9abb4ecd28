"""DP-SGD's own account, and a site that requires it. tests/trainers has the training itself."""

import shutil

import pytest
from opacus.accountants import PRVAccountant

import flox
from flox.trainers import DPSGD, DeltaTrainer
from tests.client.site_code import Noisy


def epsilon(tasks, noise_multiplier=1.0, delta=1e-5, before=()):
    accountant = PRVAccountant()
    accountant.history = list(before)
    for _ in range(10 * tasks):
        accountant.step(noise_multiplier=noise_multiplier, sample_rate=0.05)
    return accountant.get_epsilon(delta)


def between(tasks):
    return (epsilon(tasks) + epsilon(tasks + 1)) / 2


def close_to(*tasks):
    return pytest.approx([epsilon(count) for count in tasks], rel=0.01)


def test_each_endpoint_has_its_epsilon_in_tasks_csv_and_no_loss(federate):
    run = federate(Noisy(DPSGD(1, 1)), "ab").run(2)
    assert [task["epsilon"] for task in run.tasks] == close_to(1, 1, 2, 2)
    assert {(t["delta"], t["dpsgd_noise_multiplier"]) for t in run.tasks} == {(1e-5, 1)}
    assert not any("train_loss" in row for row in (*run.tasks, *run.rounds))


def test_a_round_that_is_run_again_is_charged_again(federate):
    class Crashing(flox.strategies.FedAvg):
        def step(self, *arguments, **keywords):
            if crashes and crashes.pop():
                raise KeyboardInterrupt
            return super().step(*arguments, **keywords)

    for crashes, rounds in (([True], 1), ([True, False], 2)):
        with pytest.raises(KeyboardInterrupt):
            federate(Noisy(DPSGD(1, 1)), strategy=Crashing()).run(rounds)
        assert not crashes
    run = federate(Noisy(DPSGD(1, 1)), strategy=Crashing()).run(2)
    assert [task["epsilon"] for task in run.tasks if task["status"] == "ok"] == close_to(2, 4)


def test_a_fork_of_an_early_round_starts_with_all_that_was_spent(federate, tmp_path):
    kept = flox.Checkpoints(keep_total=None)
    federate(Noisy(DPSGD(1, 1)), checkpoints=kept).run(3).fork(tmp_path / "fork", round=1)
    shutil.rmtree(tmp_path / "run")
    fork = federate(Noisy(DPSGD(1, 1)), folder="fork", checkpoints=kept).run(2)
    assert [task["epsilon"] for task in fork.tasks] == close_to(1, 4)


def test_the_trainers_own_limit_holds(federate):
    said = r"'a': refused by the trainer's DPSGD \(max_epsilon\)"
    with pytest.warns(flox.FloxWarning, match=said):
        assert len(federate(Noisy(DPSGD(1, 1, max_epsilon=between(2)))).run(3).rounds) == 2


def test_a_lost_ledger_does_not_start_the_count_anew(shared_workers, tmp_path):
    endpoint = flox.Endpoint("a", backend=shared_workers, state_dir=tmp_path / "state")
    controller = flox.Controller([endpoint], Noisy(DPSGD(1, 1)), output_dir=tmp_path / "run")
    controller.run(2)
    shutil.rmtree(tmp_path / "state" / "ledgers")
    with pytest.raises(flox.FloxError, match="has 0 of this run's 2 charges"):
        controller.run(3)


def test_an_update_that_bypassed_dp_sgd_is_refused(federate):
    with pytest.raises(flox.FloxError, match="did not come from the trainer's `fit`"):
        federate(Noisy(DPSGD(1, 1)), config={"silent": True}).run(1)


@pytest.mark.parametrize(
    ("trainer", "cause"),
    [
        (DeltaTrainer(), "must be a TorchTrainer(privacy=DPSGD(...))"),
        (Noisy(DPSGD(1, 0.9)), "noise_multiplier must be at least 1"),
        (Noisy(DPSGD(3, 1)), "clip_norm must be at most 2"),
    ],
)
def test_a_site_requires_dp_sgd_and_says_so_in_a_check(site, trainer, cause):
    site.rules("privacy: {level: record, noise_multiplier: 1, clip_norm: 2}")
    assert cause in site.refuses("privacy", trainer)
    assert cause in site.controller(trainer).check().rows[0]["problem"]


def test_the_sites_budget_covers_all_runs_at_its_own_delta(site):
    limit = (epsilon(2, delta=1e-6) + epsilon(3, delta=1e-6)) / 2
    site.rules(
        f"privacy: {{level: record, max_epsilon: {limit}, delta: 1e-6}}\n"
        "allowed_code: [tests.client.site_code:Noisy]"
    )
    trainer = Noisy(DPSGD(1, 1, delta=0.5))
    with pytest.raises(flox.FloxError, match="ValueError"):
        site.run(trainer, config={"fail": True})
    spent = [site.run(trainer).tasks[0]["site_epsilon"] for _ in range(2)]
    assert spent == pytest.approx([epsilon(1, delta=1e-6), epsilon(2, delta=1e-6)], rel=0.01)
    assert "the privacy budget is spent" in site.refuses("max_epsilon", trainer)
    assert len(site.charges()) == 2


def test_a_change_of_level_forgets_nothing(site):
    whole_updates = "privacy: {clip_norm: 1, noise_multiplier: 6, max_epsilon: 50}"
    site.rules(whole_updates)
    site.run(DeltaTrainer())
    site.rules("privacy: {level: record}")
    (task,) = site.run(Noisy(DPSGD(1, 1))).tasks
    assert task["site_epsilon"] == pytest.approx(epsilon(1, before=[(3, 1.0, 1)]), rel=0.01)
    site.rules(whole_updates)
    assert "no noise at the level 'endpoint'" in site.refuses("max_epsilon", DeltaTrainer())
