"""What may leave the site, and what it keeps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flox
from flox.client.entry import execute
from flox.core.messages import Request
from flox.trainers import DeltaTrainer
from flox.transfer.code.program import Program
from tests.backends.contract_trainers import Scoring, Shift
from tests.client import site_code


@pytest.mark.parametrize(
    "options",
    [
        {"config": {"num_samples": 49}},
        {"config": {"local_steps": 7, "batch_size": 7}},
        {"config": {"tasks_per_endpoint": 2}},
    ],
)
def test_no_update_comes_from_too_few_rows(site, options):
    site.rules("min_samples: 50")
    site.refuses("min_samples", **options)
    assert not any(task.get("train_loss") for task in flox.Run.open(site.folder / "run").tasks)


def test_a_balanced_rounds_steps_are_raised_to_reach_min_samples(site):
    site.rules("min_samples: 50")
    options = {
        "schedule": flox.Synchronous(balance=True),
        "config": {"batch_size": 2, "threads": 1},
    }
    assert site.run(**options).tasks[0]["steps"] == 25


def test_too_few_rows_are_refused_before_a_trainer_can_quote_them(site):
    np.save(site.data / "y_train.npy", np.array(["Jane Roe"] * 60))
    site.rules("min_samples: 61")
    site.refuses("min_samples")
    site.rules("send_tracebacks: true")
    with pytest.raises(flox.FloxError, match="labels are strings") as raised:
        site.run()
    assert "Jane" not in str(raised.value)


@pytest.mark.parametrize(
    ("rules", "options"),
    [
        ("min_samples: 50", {"config": {"tasks_per_endpoint": 2}}),
        ("privacy: {clip_norm: 1, noise_multiplier: 1}", {"strategy": flox.strategies.Scaffold()}),
        ("privacy: {clip_norm: 1, noise_multiplier: 1}", {"trainer": Scoring()}),
    ],
)
def test_check_foresees_a_refusal(site, rules, options):
    site.rules(rules)
    assert "refused by the site policy" in site.controller(**options).check().rows[0]["problem"]
    site.refuses(rules.partition(":")[0], **options)


def test_the_name_of_a_state_confirms_no_guess_of_its_content(site):
    def version():
        path = site.run(config={"keep_local_model": True}).path / "checkpoints"
        return flox.CheckpointManager(path).load().endpoint_states["ward"]

    assert version() != version()


def test_no_score_or_row_count_comes_from_too_few_rows(site):
    site.rules("min_samples: 60")
    with pytest.warns(flox.FloxWarning, match=r"gave no scores .*\(min_samples\)"):
        run = site.run(config={"evaluate": True})
    assert [(t["status"], t["samples_count"]) for t in run.tasks] == [
        ("ok", 60),
        ("rejected", None),
    ]
    site.rules("min_samples: 61")
    (row,) = site.controller().check().rows
    assert (row["samples_count"], "(min_samples)" in row["problem"]) == (None, True)


@pytest.mark.parametrize("rule", ["", "send_tracebacks: false"])
def test_a_traceback_stays_at_the_site(site, rule):
    site.rules(rule)
    with pytest.raises(flox.FloxError) as raised:
        site.run(site_code.Calling(site_code.gossip), schedule=flox.Synchronous(retries=0))
    (line,) = site.audit()
    assert f"KeyError. The site keeps the details, as {line['id']}" in str(raised.value)
    assert "Jane Roe" in line["error"] and "Traceback" in line["traceback"]
    kept = b"".join(path.read_bytes() for path in site.folder.glob("run/*.*"))
    assert b"Jane" not in kept and b"Traceback" not in kept


def test_rejections_and_profiles_stay_at_the_site_too_and_need_no_audit_log(site, capfd):
    class Misshapen(DeltaTrainer):
        def fit(self, weights, data, config):
            return {"Jane Roe": np.array([None])} if config["round"] == 2 else weights

    site.policy.write_text("send_tracebacks: false")
    site.backend = flox.LocalBackend(1)  # A new worker, whose output is captured.
    with pytest.raises(flox.FloxError, match=r"\(rejected\): WeightsError\. The site keeps"):
        site.controller(Misshapen()).run(2, callbacks=[flox.callbacks.Profiler(every=1)])
    assert [path.stem for path in site.folder.glob("run/profiles/*")] == ["round-000001-controller"]
    assert "Jane Roe" in capfd.readouterr().err


def test_an_isolated_task_that_dies_has_its_line(site):
    request = Request("t", "train", {"isolate": True, "act": "exit", "round": 1}).encode()
    program = Program({"client": flox.Client(), "trainer": Shift()})
    execute(request, program, lambda: Shift().initial_weights(0))
    assert [line["status"] for line in site.audit()] == ["lost"]


def test_the_audit_log_says_what_ran_what_it_read_and_what_left(site):
    run = site.run(config={"evaluate": True})
    lines = site.audit()
    assert [(line["kind"], line["endpoint"], line["round"]) for line in lines] == [
        ("train", "ward", 1),
        ("evaluate", "ward", 1),
    ]
    assert "flox.trainers.mlp:MLPTrainer" in lines[0]["code"]["names"]
    assert lines[1]["files"] == [str(site.data / f"{part}_test.npy") for part in "xy"]
    assert [line["bytes_out"] for line in lines] == [task["bytes_received"] for task in run.tasks]


def test_nothing_runs_that_cannot_be_logged(site):
    site.policy.write_text(f"audit_log: {site.data}")
    site.refuses("audit_log")

    class Blocking(DeltaTrainer):
        def fit(self, weights, data, config):
            log.parent.rename(log.parent.with_name("moved"))
            log.mkdir(parents=True)
            return weights

    log = site.folder / "logs" / "audit.jsonl"
    site.rules("")
    site.refuses("audit_log", Blocking())


def test_a_site_clips_and_adds_its_own_noise(site):
    site.rules("privacy: {clip_norm: 100, noise_multiplier: 0.002}")
    weights = site.run(site_code.Buffered()).weights
    assert weights["w"].mean() == pytest.approx(1 + 100 / 100_000**0.5, abs=0.005)
    assert weights["w"].std() == pytest.approx(0.2, rel=0.02)
    assert (weights["mean"], weights["batches"]) == (0, 0)


def test_a_private_site_lets_nothing_around_its_noise(site):
    site.rules("privacy: {clip_norm: 1, noise_multiplier: 1}")
    site.refuses("privacy", site_code.Buffered(), config={"extras": True})
    site.refuses("privacy", strategy=flox.strategies.Scaffold())
    site.rules("")
    controller = site.controller(config={"keep_local_model": True})
    controller.run(1)
    site.rules("privacy: {clip_norm: 1, noise_multiplier: 1}")
    with pytest.raises(flox.FloxError, match=r"\(privacy\): the local model"):
        controller.local_weights("ward")


def test_state_from_one_policy_does_not_leave_through_another(site, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOX_SITE_POLICY", str(site.policy))
    with ThreadPoolExecutor(1) as thread:
        site.backend = flox.ExecutorBackend(thread)
        first = site.controller(DeltaTrainer(), config={"keep_local_model": True})
        first.run(1)
        assert first.local_weights("ward")
        (tmp_path / "second.yaml").write_text("min_samples: 1")
        monkeypatch.setenv("FLOX_SITE_POLICY", str(tmp_path / "second.yaml"))
        with pytest.raises(flox.FloxError, match="saved under another policy file"):
            first.local_weights("ward")


def test_under_privacy_no_model_is_kept_without_noise(site):
    site.rules("privacy: {clip_norm: 1, noise_multiplier: 5}")
    controller = site.controller(config={"keep_local_model": True})
    controller.run(1)
    site.rules("")
    with pytest.raises(flox.FloxError, match="keep_local_model"):
        controller.local_weights("ward")
