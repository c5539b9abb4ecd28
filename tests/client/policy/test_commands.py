"""`flox site`, as a data officer runs it."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, rdp

import flox
from flox.trainers import DeltaTrainer

LOCKED = "allowed_code: [flox.trainers:MLPTrainer]\n"
BUDGET = "privacy: {clip_norm: 1, noise_multiplier: 5, max_epsilon: 2}\n"


def epsilon(updates, noise_multiplier=5):
    return rdp.RdpAccountant().compose(GaussianDpEvent(noise_multiplier), updates).get_epsilon(1e-5)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_check_says_what_may_run_and_leave_and_changes_nothing(site):
    site.rules(f"{LOCKED}{BUDGET}metrics: [accuracy]\nalias: north\nmin_samples: 20")
    before = files_in(site.folder)
    code, said = site.command("check")
    assert code == 0
    for words in [
        "Only this code, as it is installed here: flox.trainers:MLPTrainer.",
        "cut to a norm of 1, with noise of deviation 5 in each value",
        "Only these scores: accuracy.",
        "the alias 'north'",
        f"{site.data} has 60 training rows",
        "fewer than min_samples, so no evaluation is answered",
        "The site is ready.",
    ]:
        assert words in said
    assert "fingerprint" not in said
    assert files_in(site.folder) == before


def test_check_is_frank_about_a_lax_policy(site):
    site.policy.write_text("send_tracebacks: true")
    code, said = site.command("check", site.data)
    assert code == 0
    for words in ["ANY code", "ANY folder", "exactly as they are", "All losses", "NO task is"]:
        assert words in said


@pytest.mark.parametrize(
    ("rules", "problem"),
    [
        ("min_samples: 61", "fewer training rows than min_samples"),
        ("allowed_code: [flox.trainers:MlpTrainer]", "is listed, but cannot be loaded"),
        ("expires: 2020-01-01", "left the study"),
        ("privacy: {clip_norm: 1, noise_multiplier: 1, max_epsilon: 1}", "no further update"),
        ("min_sample: 5", "policy.yaml, line 4: min_sample: unknown key"),
    ],
)
def test_check_finds_what_would_refuse_a_round(site, rules, problem):
    site.rules(rules)
    code, said = site.command("check")
    assert (code, problem in said) == (1, True)
    with pytest.raises(flox.FloxError, match="refused by the site policy"):
        site.run()


def test_check_tries_the_data_in_each_folder(site):
    site.rules(LOCKED)
    for name in ("short", "linked"):
        (site.data / name).mkdir()
        np.save(site.data / name / "y_train.npy", np.zeros(60))
    np.save(site.data / "short" / "x_train.npy", np.zeros((59, 2)))
    (site.data / "linked" / "x_train.npy").symlink_to(site.secret / "x_train.npy")
    code, said = site.command("check")
    assert code == 1
    assert "short/x_train.npy has 59 rows" in said
    assert "linked/x_train.npy is in none of" in said


def test_check_shows_the_columns_that_a_study_may_use(site):
    site.rules("allow_shipped_code: false\ncolumns: [age, weight]\nmin_cell_count: 10")
    (site.data / "ward.csv").write_text("name,Age\nJane Roe,61\nJohn Doe,47\n")
    code, said = site.command("check")
    assert code == 0
    for words in [
        "exact statistics of age, weight",
        "at least 10 rows",
        "ward.csv has 2 rows. Columns for a study: Age (number).",
        "It lacks these listed columns: weight.",
        "lists no trainer",
    ]:
        assert words in said


def test_a_command_without_a_policy_says_how_to_name_one(site):
    code, said = site.command("log", "--policy", site.folder / "absent.yaml")
    assert (code, "absent.yaml cannot be read" in said) == (1, True)


def test_the_log_shows_each_task_and_the_details_behind_an_error(site):
    run = site.run()
    error = site.controller(path_dir=site.data / "absent\x1b[2J").check().rows[0]
    code, said = site.command("log")
    digest = site.audit()[0]["update_digest"][:12]
    assert code == 0
    assert re.search(rf"round 1 train ok: 60 rows, .* SHA-256 {digest}, loss", said)
    assert f"{run.tasks[0]['train_loss']:.4f}" in said
    assert "5 tasks, of which 0 refused. 1 model left" in said
    code, details = site.command("log", error["problem"][-16:])
    assert (code, "absent" in details, "Traceback" in details) == (0, True, True)
    assert "\x1b" not in said + details


def test_the_log_opens_with_lines_of_the_first_release_and_torn_ones(site):
    site.run()
    old = {"time": "2026-12-01T10:00:00+00:00", "id": "0" * 16, "kind": "train", "run": "abc"}
    old |= {"endpoint": "ward", "round": 7, "status": "ok", "files": [], "bytes_out": 1200}
    with (site.folder / "logs" / "audit.jsonl").open("a") as log:
        log.write(json.dumps(old) + '\n{"time": "2026-')
    code, said = site.command("log")
    assert code == 0
    assert "run abc round 7 train ok: 1.2 kB" in said
    assert "Line 3 of the log is damaged" in said
    assert "2 models left" in said


def test_the_budget_says_how_many_updates_are_left_and_that_is_so(site):
    site.rules(BUDGET)
    site.controller(DeltaTrainer()).run(2)
    figures = json.loads(site.command("budget", "--json")[1])
    assert (figures["updates"], figures["epsilon"]) == (2, pytest.approx(epsilon(2)))
    total = 2 + figures["updates_left"]
    assert epsilon(total) <= 2 < epsilon(total + 1)
    said = site.command("budget")[1]
    assert f"Run {site.audit()[0]['run']}: 2 updates" in said
    assert f"the whole budget is an epsilon of {epsilon(total, 2.5):.4g}" in said
    site.controller(DeltaTrainer()).run(figures["updates_left"])
    site.refuses("max_epsilon", DeltaTrainer())


def test_the_budget_says_what_the_log_has_and_the_ledger_lacks(site):
    site.run(DeltaTrainer())
    site.rules(BUDGET)
    site.run(DeltaTrainer())
    code, said = site.command("check")
    assert (code, "LEAVES OUT 1 model" in said) == (0, True)
    site.ledger.unlink()
    code, said = site.command("check")
    assert (code, "LEAVES OUT 2 models" in said, "Restore the ledger" in said) == (1, True, True)


def test_the_shipped_policys_budgets_are_meaningful(site):
    shipped = Path(__file__).parents[3] / "endpoints/globus/locked-down/site_policy.yaml"
    text = shipped.read_text()
    record, endpoint = re.findall(r"# (privacy: .*)", text)
    site.rules(endpoint)
    figures = json.loads(site.command("budget", "--json")[1])
    assert figures["max_epsilon"] <= 10
    assert f"It allows {figures['updates_left']} updates" in text
    site.rules(record)
    assert json.loads(site.command("budget", "--json")[1])["max_epsilon"] == 3


def test_purge_removes_a_runs_state_but_not_the_ledger_the_log_or_another_study(site, federate):
    class Keeping(DeltaTrainer):
        def fit(self, weights, data, config):
            flox.current_task().state["kept"] = np.ones(3)
            return super().fit(weights, data, config)

    root = Path(os.environ["FLOX_STATE_DIR"])
    site.rules("privacy: {clip_norm: 1, noise_multiplier: 5}")
    for _ in range(2):
        site.run(Keeping())
    first, second = (line["run"] for line in site.audit())
    pieces = [root / "cache/pieces/v1" / f"{run}-1-abc" for run in (first, "another")]
    for folder in (*pieces, root / "state/v1/another"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "file").write_text("weights")
    records = files_in(site.folder / "logs")

    def left():
        names = {path.name.partition("-")[0] for path in root.glob("**/v1/*")}
        return names & {first, second, "another"}

    assert first in site.command("purge", "--dry-run")[1]
    assert site.command("purge", "unknown")[0] == 1
    assert left() == {first, second, "another"}
    assert site.command("purge", first)[0] == 0
    assert left() == {second, "another"}
    with (site.folder / "logs" / "audit.jsonl").open("a") as log:
        log.write(json.dumps({"run": "with-hyphen"}) + "\n")
    records = files_in(site.folder / "logs")
    (root / "state/v1/with-hyphen").mkdir()
    assert site.command("purge")[0] == 0
    assert left() == {"another"} and not (root / "state/v1/with-hyphen").exists()
    assert files_in(site.folder / "logs") == records


def test_purge_of_everything_spares_records_that_lie_among_the_state(site, monkeypatch):
    monkeypatch.setenv("FLOX_STATE_DIR", str(root := site.folder / "state"))
    files = [root / "state/v1/a/ledger", root / "state/v1/b/1", root / "ledgers/b/e.jsonl"]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text("x")
    site.policy.write_text(f"ledger: {files[0]}")
    assert site.command("purge", "--all")[0] == 0
    assert [file.exists() for file in files] == [True, False, True]


def test_check_finds_that_a_site_with_only_tables_cannot_read_them(site, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['pyarrow'] = None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (site.data / "table.csv").write_text("x,y\n" + "1,2\n" * 9)
    assert site.command("check")[0] == 0
    for array in site.data.glob("*.npy"):
        array.unlink()
    code, said = site.command("check")
    assert (code, "The site has only tables" in said, ".[tables]" in said) == (1, True, True)
