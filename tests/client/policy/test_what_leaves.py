"""The scores, paths and names in the very bytes that a site sends, and its record of them."""

import hashlib
import json
import platform
import sys
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from functools import partial
from pathlib import Path

import pytest

import flox
from flox.client.entry import execute
from flox.client.globus_entry import answer
from flox.client.privacy.scores import with_listed_scores
from flox.core.messages import Request
from flox.core.version import PROTOCOL_VERSION
from flox.trainers import DeltaTrainer, MLPTrainer
from flox.transfer.code.program import Program
from tests.client import site_code
from tests.rigs.wire import Wire

PRIVACY = "privacy: {clip_norm: 1, noise_multiplier: 5}\n"
COUNTS = {"true_positives", "false_positives", "false_negatives"}
pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")


@pytest.fixture
def wire(site, monkeypatch):
    monkeypatch.setenv("FLOX_SITE_POLICY", str(site.policy))
    monkeypatch.setenv("FLOX_STATE_DIR", str(site.folder / "state"))
    with Wire() as executor:
        site.backend = flox.ExecutorBackend(executor)
        yield executor


def scores_in(result):
    tables = (result.get(key, {}) for key in ("metrics", "denominators", "counts", "update_counts"))
    own = {"data_fingerprint", "mean_age", "machine"} & result.keys()
    return {name.partition("/")[0] for table in tables for name in table} | own


@pytest.mark.parametrize(
    ("rules", "of_training", "of_evaluation"),
    [
        (PRIVACY, set(), set()),
        (PRIVACY + "metrics: [accuracy]", {"accuracy"}, {"accuracy"}),
        (PRIVACY + "metrics: [eval_loss, mean_*]", {"mean_age"}, {"loss"}),
        (PRIVACY + "metrics: eval_f1", set(), COUNTS),
        (PRIVACY + "metrics: [data_fingerprint]", {"data_fingerprint"}, {"data_fingerprint"}),
        ("metrics: []", {"data_fingerprint"}, {"data_fingerprint"}),
        ("metrics: [train_loss]", {"data_fingerprint", "loss"}, {"data_fingerprint"}),
    ],
)
def test_only_listed_scores_leave(site, wire, rules, of_training, of_evaluation):
    site.rules(rules)
    site.run(client=site_code.Telling(), config={"evaluate": True})
    training, evaluation = wire.results()
    assert (scores_in(training), scores_in(evaluation)) == (of_training, of_evaluation)
    assert training["metrics_withheld"] and evaluation["metrics_withheld"]
    assert (training["samples_count"], training["steps"], evaluation["samples_count"]) == (
        60,
        2,
        10,
    )


def test_a_star_lists_all_that_leaves_without_the_rule(site, wire):
    for rules in ("", PRIVACY + "metrics: '*'"):
        site.rules(rules)
        site.run(client=site_code.Telling(), config={"evaluate": True})
    free, listed = wire.results()[:2], wire.results()[2:]
    assert scores_in(free[1]) == {"loss", "accuracy", "data_fingerprint", *COUNTS}
    assert list(map(scores_in, listed)) == list(map(scores_in, free))
    assert not any("metrics_withheld" in result for result in wire.results())


@pytest.mark.parametrize(("listed", "leaves"), [("[]", False), ("[auc]", True)])
def test_histograms_need_to_be_both_allowed_and_listed(site, wire, listed, leaves):
    site.rules(f"{PRIVACY}allow_auc: true\nmetrics: {listed}")
    site.run(config={"evaluate": True, "auc": True})
    assert ("histogram" in wire.sent[-1][0]) == leaves


def ask_everything(site, wire, monkeypatch):
    """All that the site answers to a controller that knows none of its paths."""
    monkeypatch.chdir(site.data)
    monkeypatch.setenv("HOME", str(site.folder))
    (site.data / "link.npy").symlink_to(site.secret / "x_train.npy")
    for path_dir, trainer, config in [
        (".", None, {"evaluate": True}),
        ("~", None, {}),
        ("..", None, {}),
        ("missing", None, {}),
        (".", None, {"x_train_filename": "link.npy"}),
        (".", MLPTrainer([3, 2]), {}),
        (".", site_code.Modest(), {}),
    ]:
        controller = site.controller(trainer, path_dir=path_dir, config=config)
        controller.check()
        with suppress(flox.FloxError):
            controller.run(1)
    piece = {"name": "set", "digest": "a", "state_dir": None}
    model = {"name": "set", "pieces": ["a"], "patience": 0, "state_dir": None}
    messages = [{"op": "get", **piece}, {"op": "run", "model": model}, {"protocol": 0}]
    answers = [answer({"protocol": PROTOCOL_VERSION, **message}) for message in messages]
    return "\n".join([*(text for text, _ in wire.sent), json.dumps(answers)])


@pytest.mark.parametrize(
    "rules",
    [
        "stores: [FOLDER/store, 'file://FOLDER/other']",
        "allowed_code: [flox.trainers:MLPTrainer, tests.client.site_code:absent, a.b:Modest]",
        PRIVACY + "expires: 2020-01-01",
        "stores: FOLDER/a\n- FOLDER/b",
        "FOLDER/misplaced: 1",
        "min_samples: FOLDER",
    ],
)
def test_no_path_and_no_host_name_leaves(site, wire, monkeypatch, rules):
    monkeypatch.setattr(platform, "node", lambda: "ward7.hospital.example")
    flox.client.machine.hardware.machine_facts.cache_clear()
    site.rules(rules.replace("FOLDER", str(site.folder)) + "\nalias: north")
    try:
        sent = ask_everything(site, wire, monkeypatch)
    finally:
        flox.client.machine.hardware.machine_facts.cache_clear()
    assert len(wire.sent) >= 14
    places = [site.folder.parent.name, sys.prefix, str(Path(flox.__file__).parent), "ward7"]
    assert [place for place in places if place in sent] == []


def test_send_tracebacks_lets_paths_leave(site, wire, monkeypatch):
    site.rules("send_tracebacks: true")
    sent = ask_everything(site, wire, monkeypatch)
    assert all(str(path) in sent for path in (site.data, site.folder / "state", sys.executable))


def test_an_alias_stands_for_the_host_name(site):
    site.rules("alias: St. Mary's")
    (task,) = site.run(client=site_code.Telling()).tasks
    assert task["endpoint_platform_name"] == task["machine"] == "St. Mary's"
    assert site.controller().check().rows[0]["host"] == "St. Mary's"


def test_a_shareable_report_may_name_an_endpoint_after_its_alias(site):
    site.rules("alias: ward")
    assert ">ward<" in site.run().write_report(shareable=True).read_text()


def test_the_log_has_what_was_asked_and_what_left(site, wire, monkeypatch):
    monkeypatch.setenv("FLOX_REQUESTER", "coordinator@uni.example")
    site.rules(PRIVACY + "metrics: [loss]\nallowed_code: [flox.trainers:MLPTrainer]")
    run = site.run(config={"epochs": 3, "api_key": "hunter2", "note": "x" * 100})
    (line,), ((_, update),) = site.audit(), wire.sent
    assert line["update_digest"] == hashlib.sha256(update).hexdigest()
    assert line["metrics"] == {"loss": run.tasks[0]["train_loss"]}
    assert (line["samples_count"], line["config"]["epochs"]) == (60, 3)
    assert line["requester"] == "coordinator@uni.example"
    assert [2, 2] in line["code"]["arguments"]["trainer"].values()
    assert "hunter2" not in json.dumps(line)


def test_a_huge_config_does_not_fill_the_log(site):
    site.run(DeltaTrainer(), config={"note": "x" * 500_000})
    assert len(json.dumps(site.audit())) < 50_000


@pytest.mark.parametrize("mistake", ["min_sample: 5", "min_samples: [", "\tprivacy: 1"])
def test_a_refusal_under_an_invalid_policy_is_in_its_log(site, mistake):
    site.rules(mistake)
    site.refuses("FLOX_SITE_POLICY", config={"epochs": 3})
    (line,) = site.audit()
    assert (line["status"], line["kind"], line["config"]["epochs"]) == ("rejected", "train", 3)
    assert str(site.policy) in line["withheld"][0]


def test_a_refusal_under_a_policy_that_is_gone_shows_in_the_log_later(site):
    site.policy.unlink()
    site.refuses("FLOX_SITE_POLICY", config={"note": "while it was gone"})
    site.rules("")
    assert "while it was gone" in site.command("log", "--json")[1]


def test_a_study_lasts_to_the_end_of_its_last_day(site):
    site.rules(f"expires: {date.today() + timedelta(1)}")
    site.run()
    yesterday = date.today() - timedelta(1)
    site.rules(f"expires: {yesterday}")
    assert f"left the study at {yesterday + timedelta(1)}T00:00" in site.refuses("expires")
    assert "expires" in site.controller().check().rows[0]["problem"]
    assert site.audit()[-1]["status"] == "rejected"


@pytest.mark.parametrize(("hours", "is_over"), [(1, False), (-1, True)])
def test_a_time_counts_in_its_own_zone(site, wire, hours, is_over):
    end = datetime.now(timezone(timedelta(hours=-9 * hours))) + timedelta(hours=hours)
    site.rules(f"expires: {end:%Y-%m-%d %H:%M}{end.isoformat()[-6:]}")
    assert ("failure" in answer({"protocol": PROTOCOL_VERSION, "op": "greet"})) == is_over


def test_a_task_that_outlasts_the_study_sends_nothing(site):
    class Late(DeltaTrainer):
        def fit(self, weights, data, config):
            import time

            time.sleep(max(0, end.timestamp() - time.time()) + 0.01)
            return super().fit(weights, data, config)

    site.run()  # The worker has started.
    end = datetime.now(timezone.utc) + timedelta(seconds=1.5)
    site.rules(f"expires: {end:%Y-%m-%dT%H:%M:%S.%f}Z")
    site.refuses("expires", Late())
    assert site.audit()[-1]["update_digest"] is None


def test_under_privacy_the_steps_do_not_count_a_label(site, wire):
    import torch

    loss = partial(torch.nn.functional.cross_entropy, ignore_index=0)
    trainer = flox.trainers.TorchTrainer(partial(torch.nn.Linear, 2, 2), loss_fn=loss)
    steps = []
    for rules in ("", PRIVACY):
        site.rules(rules)
        steps.append(site.run(trainer, config={"batch_size": 1}).tasks[0]["steps"])
    assert steps == [30, 60]


@pytest.mark.parametrize("listed", ["", "metrics: [train_loss, data_fingerprint]"])
def test_under_privacy_no_model_is_run_for_scores_that_cannot_leave(site, wire, listed):
    class Failing(MLPTrainer):
        def evaluate(self, weights, data, config):
            raise ValueError("a row has overflowed")

    site.rules(f"{PRIVACY}\n{listed}")
    tasks = site.run(Failing([2, 2]), config={"evaluate": True}).tasks
    assert [(task["status"], task["samples_count"]) for task in tasks] == [("ok", 60), ("ok", 10)]


def test_under_privacy_an_evaluation_keeps_to_the_clients_hooks(site):
    class Scaling(flox.Client):
        def on_model_receive(self):
            self.scale = 2.0

        def on_data_process(self, data, config):
            return data[0] * self.scale, data[1]

    class Scoring(flox.Client):
        def run_evaluation(self, config, trainer):
            return {"samples_count": 7, "metrics": {"loss": 1.0}}

    site.rules(PRIVACY)
    for client, rows in ((Scaling(), 10), (Scoring(), 7)):
        task = site.run(client=client, config={"evaluate": True}).tasks[-1]
        assert (task["status"], task["samples_count"], task.get("loss")) == ("ok", rows, None)


def test_a_missing_extra_is_named(site):
    class Lacking(MLPTrainer):
        def fit(self, weights, data, config):
            from flox.core.errors import MissingExtraError

            raise MissingExtraError("A table", "tables", ModuleNotFoundError(name="pyarrow"))

    with pytest.raises(flox.FloxError, match=r"needs the package 'pyarrow'.*\[tables\]"):
        site.run(Lacking([2, 2]))


def test_the_keys_of_a_result_do_not_show_which_scores_were_withheld():
    full = {"samples_count": 9, "metrics": {"a": 1}, "denominators": {"a": 2}, "counts": {"b": 1}}
    for result in (full, {"samples_count": 9}):
        expected = {"samples_count": 9, "metrics": {}, "metrics_withheld": True}
        assert with_listed_scores(result, ["loss"], "eval_") == expected


def test_a_task_cannot_choose_a_share_that_its_config_does_not_have(site, wire):
    request = Request("t", "train", {"path_dir": str(site.data), "tasks_per_endpoint": 1}, share=7)
    assert "has no share 7" in execute(request.encode(), Program({}), dict)[0]
