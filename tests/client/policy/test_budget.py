"""The budget that a site owns, for noise that it adds to whole updates."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, rdp

import flox
from flox.client.policy.reading import read_policy
from flox.client.privacy.ledger import EndpointLedger, LedgerError
from flox.privacy.accounting import NoisySteps
from flox.trainers import DeltaTrainer
from tests.client import site_code


def epsilon(updates, noise_multiplier=5, delta=1e-5):
    accountant = rdp.RdpAccountant()
    for _ in range(updates):
        accountant.compose(GaussianDpEvent(noise_multiplier))
    return accountant.get_epsilon(delta)


def allowing(updates):
    limit = (epsilon(updates) + epsilon(updates + 1)) / 2
    return f"privacy: {{clip_norm: 1, noise_multiplier: 5, max_epsilon: {limit}}}\n"


def test_the_budget_lasts_across_runs_whatever_the_controller_calls_things(site, tmp_path):
    site.rules(allowing(3))
    first = site.controller(DeltaTrainer()).run(2)
    assert [task["site_epsilon"] for task in first.tasks] == pytest.approx([epsilon(1), epsilon(2)])

    other = flox.Endpoint(
        "../new", backend=site.backend, path_dir=site.data, state_dir=tmp_path / "fresh"
    )
    second = flox.Controller([other], DeltaTrainer(), output_dir=tmp_path / "second", seed=7)
    said = r"'\.\./new': refused by the site policy \(max_epsilon\): the privacy budget is spent"
    with pytest.warns(flox.FloxWarning, match=said):
        second.run(2)
    assert [(c["endpoint"], c["round"]) for c in site.charges()] == [
        ("ward", 1),
        ("ward", 2),
        ("../new", 1),
    ]
    assert [c["id"] for c in site.charges()] == [
        a["id"] for a in site.audit() if a["update_digest"]
    ]
    (row,) = site.controller().check().rows
    assert "the privacy budget is spent" in row["problem"]
    assert row["policy"]["privacy"]["epsilon"] == pytest.approx(epsilon(3))

    site.rules(allowing(4))
    assert second.run(2).tasks[-1]["site_epsilon"] == pytest.approx(epsilon(4))


def test_every_task_of_an_endpoint_is_charged(site):
    site.rules(allowing(3))
    with pytest.warns(flox.FloxWarning, match="max_epsilon"):
        run = site.run(config={"tasks_per_endpoint": 5})
    assert [task["status"] for task in run.tasks].count("ok") == len(site.charges()) == 3


def test_an_isolated_task_is_charged_once(site):
    site.rules(allowing(1))
    site.run(DeltaTrainer(), config={"isolate": True})
    site.refuses("max_epsilon", DeltaTrainer(), config={"isolate": True})
    assert len(site.charges()) == 1


def test_what_does_not_train_on_the_data_costs_nothing(site):
    site.rules(allowing(1))
    assert site.controller().check().ok
    with pytest.raises(flox.FloxError, match="DataError"):
        site.run(path_dir=site.data / "absent")
    site.run(config={"evaluate": True})
    assert len(site.charges()) == 1


def test_a_failure_or_a_rehearsal_is_no_free_question_about_the_data(site):
    class Own(flox.trainers.MLPTrainer):  # Its own `fit` makes FedNova rehearse.
        def fit(self, weights, data, config):
            if data[1].max() > config.get("bound", 1):
                raise ValueError("a label is above the bound")
            return super().fit(weights, data, config)

    site.rules(allowing(9))
    with pytest.raises(flox.FloxError, match="ValueError"):
        site.run(Own([2, 2]), config={"bound": 0}, schedule=flox.Synchronous(retries=1))
    assert len(site.charges()) == 2
    site.run(Own([2, 2]), strategy=flox.strategies.FedNova())
    assert len(site.charges()) == 4


@pytest.mark.parametrize("delta", [np.nan, np.inf, 3e38])
def test_an_update_that_overflows_leaves_as_any_other(site, delta):
    class Overflowing(DeltaTrainer):
        def fit(self, weights, data, config):
            return {"values": np.full(4, delta, np.float32)}

    site.rules("privacy: {clip_norm: 1, noise_multiplier: 0}")
    values = site.run(Overflowing(size=4)).weights["values"]
    assert values.tolist() == pytest.approx([0.5 * np.isfinite(delta)] * 4)
    assert ("only noise was sent" in site.command("log")[1]) == (not np.isfinite(delta))


def test_a_limit_that_is_set_later_counts_what_left_before(site):
    site.rules("privacy: {clip_norm: 1, noise_multiplier: 5}")
    site.controller(DeltaTrainer()).run(2)
    site.rules(allowing(2))
    assert "the privacy budget is spent" in site.refuses("max_epsilon", DeltaTrainer())


def test_updates_without_noise_leave_no_budget(site):
    site.rules("privacy: {clip_norm: 1, noise_multiplier: 0}")
    assert site.run(DeltaTrainer()).tasks[0].get("site_epsilon") is None
    site.rules(allowing(100))
    assert "had no noise" in site.refuses("max_epsilon", DeltaTrainer())


@pytest.mark.parametrize("how", ["write", "remove", "move"])
@pytest.mark.parametrize("file", ["ledger", "log", "policy"])
def test_listed_code_cannot_be_aimed_at_the_sites_own_files(site, how, file):
    log = site.folder / "logs" / "audit.jsonl"
    site.policy.write_text(
        f"audit_log: {log}\nledger: {site.ledger}\n{allowing(5)}"
        "allowed_code: [tests.client.site_code:Saving]"
    )
    site.run(site_code.Saving(), config={"notes": str(site.folder / "notes"), "how": "write"})
    target = {"ledger": site.ledger, "log": log, "policy": site.policy}[file]
    before = target.read_bytes()
    config = {"notes": str(target), "how": how, "to": str(site.folder / "elsewhere")}
    assert "no task may touch" in site.refuses("data_roots", site_code.Saving(), config=config)
    assert target.read_bytes().startswith(before)


def test_nothing_leaves_while_the_ledger_is_damaged_or_cannot_be_written(site):
    site.rules(allowing(9))
    site.controller(DeltaTrainer()).run(2)
    site.ledger.write_text(site.ledger.read_text().partition("\n")[2])
    assert "damaged at line 1" in site.refuses("ledger", DeltaTrainer())
    site.ledger.unlink()
    site.ledger.mkdir()
    assert "cannot be written" in site.refuses("ledger", DeltaTrainer())


def test_all_links_to_a_policy_share_the_ledger_beside_it(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "study.yaml").write_text(allowing(1))
    (tmp_path / "other.yaml").write_text(allowing(1))
    (tmp_path / "elsewhere" / "link.yaml").symlink_to(tmp_path / "study.yaml")
    names = ["study.yaml", "elsewhere/link.yaml", "other.yaml"]
    assert [read_policy(str(tmp_path / name)).ledger for name in names] == [
        tmp_path / "study.ledger.jsonl",
        tmp_path / "study.ledger.jsonl",
        tmp_path / "other.ledger.jsonl",
    ]


def test_a_line_that_was_torn_anywhere_loses_no_other(tmp_path):
    ledger = EndpointLedger(tmp_path / "ledger.jsonl")
    for noise in (1.0, 2.0):
        ledger.add([NoisySteps(noise)], {}, len)
    first, second = ledger.path.read_bytes().splitlines(keepends=True)
    for written in range(len(second)):
        ledger.path.write_bytes(torn := first + second[:written])
        ledger.add([NoisySteps(3.0)], {}, len)
        is_whole = written == len(second) - 1
        assert [c.noise[0].noise_multiplier for c in ledger.charges()] == [1, *[2] * is_whole, 3]
        assert ledger.path.read_bytes().startswith(torn)


@pytest.mark.parametrize("line", [0, 1, 2])
@pytest.mark.parametrize("damage", [b"\0" * 40, b"{}", b"[1]", b'{"format": 2}'])
def test_a_whole_line_that_is_damaged_never_passes_for_unspent(tmp_path, line, damage):
    ledger = EndpointLedger(tmp_path / "ledger.jsonl")
    for _ in range(3):
        ledger.add([NoisySteps(1.0)], {}, len)
    lines = ledger.path.read_bytes().splitlines()
    lines[line] = damage
    ledger.path.write_bytes(b"\n".join([*lines, b""]))
    with pytest.raises(LedgerError, match=f"line {line + 1}"):
        ledger.charges()


def test_format_1_opens(tmp_path):
    (tmp_path / "p.yaml").write_text("privacy: {clip_norm: 1, noise_multiplier: 9}")
    (tmp_path / "p.ledger.jsonl").write_text(
        '{"format": 1, "number": 1, "time": "2026-12-31T02:00:00+00:00", "run": "a1", '
        '"noise": [{"noise_multiplier": 5.0, "steps": 1, "sample_rate": null}]}\n'
    )
    assert read_policy(str(tmp_path / "p.yaml")).budget().spent() == pytest.approx(epsilon(1))


def test_100_kills_of_two_controllers_at_once_never_overspend(tmp_path):
    script = Path(__file__).with_name("killing.py")
    done = subprocess.run([sys.executable, script, tmp_path, "100"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    history = json.loads(done.stdout)
    assert len(history) == 100
    for moment in history:
        assert moment["left"] <= moment["charged"] <= moment["allowed"]
    # The controllers did train, and often met at the limit.
    assert history[-1]["left"] >= 20
    assert sum(moment["charged"] == moment["allowed"] for moment in history) >= 10
