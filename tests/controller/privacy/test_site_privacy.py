"""What a coordinator sees of sites that have real policies with `privacy`."""

import warnings
from contextlib import ExitStack

import numpy as np
import pytest
import yaml

import flox
from flox.privacy.accounting import NoisySteps, epsilon_of
from flox.strategies import RandomSelector
from flox.trainers import DeltaTrainer, MLPTrainer

pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """For each of two sites, a worker and the file of its policy."""
    found = {}
    with ExitStack() as held, pytest.MonkeyPatch.context() as patch:
        for name in ("north", "south"):
            policy = tmp_path_factory.mktemp(name) / "policy.yaml"
            policy.write_text("send_tracebacks: false")
            patch.setenv("FLOX_SITE_POLICY", str(policy))
            backend = held.enter_context(flox.LocalBackend(1))
            endpoints = [flox.Endpoint(name, backend=backend)]
            flox.Controller(endpoints, DeltaTrainer(), output_dir=policy.parent / "first").run(1)
            found[name] = backend, policy
        yield found


@pytest.fixture
def study(workers, tmp_path):
    """Build a controller from each site's rules."""
    for name in workers:
        (tmp_path / name).mkdir()
        for split in ("train", "test"):
            np.save(tmp_path / name / f"x_{split}.npy", np.ones((20, 2)))
            np.save(tmp_path / name / f"y_{split}.npy", np.arange(20) % 2)

    def build(north, south, **options):
        endpoints = []
        for (name, (backend, policy)), rules in zip(workers.items(), (north, south), strict=True):
            paths = {"ledger": f"{tmp_path / name}.jsonl", "data_roots": [str(tmp_path / name)]}
            policy.write_text(yaml.safe_dump(paths | rules))
            endpoints.append(flox.Endpoint(name, backend=backend, path_dir=tmp_path / name))
        return flox.Controller(
            endpoints, MLPTrainer([2, 2]), output_dir=tmp_path / "run", **options
        )

    return build


def spent_by(updates):
    return epsilon_of([NoisySteps(5, updates)], 1e-5)


def enough_for(updates):
    budget = round(spent_by(updates) + 0.02, 2)
    return {"privacy": {"clip_norm": 0.1, "noise_multiplier": 5, "max_epsilon": budget}}


def test_a_run_stops_with_its_last_model_scored_when_every_budget_is_spent(study, capsys):
    options = {"config": {"evaluate": True}, "evaluate_fn": lambda weights, round: {"n": round}}
    controller = study(enough_for(2), enough_for(3), **options)
    for _ in range(2):
        with pytest.warns(match="before round 4, .* of endpoints 'north', 'south' is spent"):
            run = controller.run(9, rounds_per_eval=5)
        assert "Stopped after round 3" in capsys.readouterr().out
        assert [(row["participants"], row["test_n"]) for row in run.rounds[1:]] == [
            (2, None),
            (1, 3),
        ]
        last = [(task["round"], task["kind"], task["status"]) for task in run.tasks[-4:]]
        assert last == [(3, "evaluate", "ok")] * 2 + [(4, "train", "rejected")] * 2
    assert all(np.array_equal(w, run.weights_at(3)[name]) for name, w in run.weights.items())
    report = run.write_report(shareable=True).read_text()
    assert all(f"epsilon {spent_by(updates):.4g} of a budget" in report for updates in (2, 3))

    assert len(study(enough_for(2), enough_for(4), **options).run(9).rounds) == 4


@pytest.mark.parametrize(
    "options", [{"selector": RandomSelector(1)}, {"schedule": flox.Asynchronous(buffer_size=1)}]
)
def test_a_run_goes_on_while_any_site_has_budget_left(study, options):
    run = study(enough_for(1), enough_for(6), **options).run(20)
    updates = [task["endpoint"] for task in run.tasks if task["status"] == "ok"]
    assert (updates.count("north"), updates.count("south"), len(run.rounds)) == (1, 6, 7)


def test_a_budget_that_allows_no_round_at_all_is_an_error(study):
    rules = {"privacy": {"clip_norm": 1, "noise_multiplier": 1, "max_epsilon": 0.1}}
    with pytest.raises(flox.FloxError, match="round 1 failed"):
        study(rules, rules).run(2)


def test_a_site_that_has_left_is_said_to_have_always_refused(study):
    with pytest.warns(match=r"never contributed: south \(always refused\)"):
        study({}, {"expires": "2001-01-01"}).run(1, progress=False)


def test_scores_cover_the_sites_whose_policy_lists_them(study):
    row = study({}, {"metrics": ["accuracy"]}, config={"evaluate": True}).run(1).rounds[0]
    assert (row["eval_samples_count"], row["eval_samples_count/f1"]) == (40, 20)
    assert row["eval_participants/loss"] == 1 and "eval_participants/accuracy" not in row


def test_a_check_words_the_rules(study):
    north = enough_for(3) | {"expires": "2999-05-01T12:00:00+00:00"}
    study(north, {}).run(2)
    south = {"privacy": {"level": "record", "noise_multiplier": 1.5}, "metrics": ["loss", "f1"]}
    report = study(north, south).check()
    budget = north["privacy"]["max_epsilon"]
    for text in (" ".join(str(report).split()), report._repr_html_()):
        assert f"has spent epsilon {spent_by(2):.4g} of a budget of {budget:g}, at delta" in text
        assert "sends no losses or metrics" in text and "only these metrics: loss, f1" in text
        assert "refuses every task from 2999-05-01 12:00 UTC on" in text
        assert "must use DP-SGD, with a noise multiplier of at least 1.5" in text
        assert "data_roots: 1 folder" in text and "None" not in text


def test_data_that_changed_while_its_fingerprint_was_withheld(study, tmp_path):
    study({}, {}).run(1)
    np.save(tmp_path / "north" / "x_train.npy", np.zeros((20, 2)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "not all rounds saw the same data")
        assert study(enough_for(9), {}).run(3).record["changes"] == []
    with pytest.warns(match="cannot compare the data of endpoint .*'north'"):
        study(enough_for(9), {}).run(3)
    with pytest.warns(match="data of endpoint 'north' has changed since round 1"):
        study({}, {}).run(4)
