"""Training under SecureMean, against plain FedAvg and a plain loop."""

import collections
import json
import math
import statistics

import ml_dtypes
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import flox
from flox import strategies
from flox.cli.demo import prepare
from flox.privacy.accounting import NoisySteps, epsilon_of
from flox.strategies import FedAvg, SecureMean
from tests.client.site_code import Noisy
from tests.rigs.processes import flox_command
from tests.secure.rig import Shifting, loss_of, mean_change, rows_of


def test_the_model_and_the_scores_are_those_of_a_plain_loop(secure):
    run = secure(config={"evaluate": True}).run(2)
    expected = mean_change(1, range(4)) + mean_change(2, range(4))
    np.testing.assert_allclose(run.weights["w"], expected, atol=1e-6, rtol=0)
    assert run.weights["frozen"].tolist() == [0.1] * 3
    rows = list(map(rows_of, range(4)))
    loss = np.average([loss_of({"endpoint_index": n}) for n in range(4)], weights=rows)
    last = run.rounds[-1]
    assert (last["train_loss"], last["eval_loss"]) == pytest.approx((loss, loss), rel=1e-12)
    assert last["samples_count"] == last["eval_samples_count"] == sum(rows)
    assert [last[f"eval_seen at {n}"] for n in range(3)] == [rows[0] + rows[3], rows[1], rows[2]]


@pytest.mark.parametrize("rows", [(1, 1, 1), (1, 2, 9_000_000), (3_000_000, 5_000_000, 8_000_001)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_any_sample_counts_and_dtypes_give_what_fedavg_does(secure, rows, dtype):
    start = {
        "w": np.zeros(50, dtype),
        "frozen": np.array([-0.0, 1e30]),
        "batches": np.array([2**62 + 1, -3, 0]),
        "empty": np.zeros((0, 2), np.float32),
    }

    class Any(Shifting):
        def initial_weights(self, seed):
            return start

    configs = {n: {"rows": count} for n, count in enumerate(rows)}
    masked = secure(3, Any(), configs=configs).run(1).weights
    plain = secure(3, Any(), configs=configs, strategy=FedAvg(), folder="plain").run(1).weights
    assert masked["w"].dtype == dtype
    tolerance = max(1e-6 if dtype != np.float64 else 1e-8, float(ml_dtypes.finfo(dtype).eps))
    np.testing.assert_allclose(masked["w"].astype(float), plain["w"].astype(float), atol=tolerance)
    assert masked["batches"].tolist() == plain["batches"].tolist()
    assert masked["frozen"].tolist() == plain["frozen"].tolist()


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "FedYogi", "FedAdagrad", "FedProx"])
def test_server_optimizers_and_fedprox_on_real_data(service, tmp_path, name):
    prepare(tmp_path)
    backend, models = flox.ExecutorBackend(service), []
    endpoints = [
        flox.Endpoint(f"s{n}", backend=backend, path_dir=tmp_path / f"data/site-{n}")
        for n in range(4)
    ]
    for aggregator in (SecureMean(), strategies.WeightedMean()):
        options = {"mu": 0.5} if name == "FedProx" else {}
        controller = flox.Controller(
            endpoints,
            flox.trainers.MLPTrainer([64, 10]),
            strategy=getattr(strategies, name)(aggregator=aggregator, **options),
            output_dir=tmp_path / type(aggregator).__name__,
            max_samples_count=300,
        )
        models.append(controller.run(2).weights)
    for tensor, plain in models[1].items():
        np.testing.assert_allclose(models[0][tensor], plain, atol=1e-5)


def test_real_workers_that_keep_nothing_give_the_same_bits(secure):
    with flox.LocalBackend(2, isolate=True) as backend:
        isolated = secure(3, backend=backend, folder="isolated").run(1)
    assert isolated.weights["w"].tobytes() == secure(3).run(1).weights["w"].tobytes()


def test_a_round_takes_three_calls_after_two_to_set_up(secure, service):
    secure().run(3)
    calls = collections.Counter((call.site, call.round) for call in service.calls)
    assert calls == {(str(n), r): 5 if r == 1 else 3 for n in range(4) for r in (1, 2, 3)}


def test_a_random_selectors_next_sites_set_up_during_the_round_before(secure, service):
    run = secure(7, selector=strategies.RandomSelector(4)).run(4)
    chosen = [[int(t["endpoint"]) for t in run.tasks if t["round"] == r] for r in range(1, 5)]
    expected = sum(mean_change(r, sites) for r, sites in enumerate(chosen, 1))
    np.testing.assert_allclose(run.weights["w"], expected, atol=1e-6)
    calls = collections.Counter((c.site, c.round) for c in service.calls if c.round > 1)
    assert max(calls.values()) == 3


def test_no_count_or_metric_of_one_site_is_sent_or_recorded(secure, service, tmp_path):
    controller = secure(config={"evaluate": True})
    run = controller.run(2)
    assert controller.evaluate()["eval_participants"] == 4
    for result in (call.reply["result"] for call in service.calls):
        assert not {"samples_count", "steps", "metrics", "counts"} & result.keys()
    assert not any(b"loss" in c.update or b"seen at" in c.update for c in service.calls)
    assert not {"samples_count", "steps", "train_loss", "eval_loss"} & run.tasks[0].keys()
    assert all(task["endpoint_logical_cores"] for task in run.tasks)
    for report in (run.write_report(), run.write_report(shareable=True)):
        assert "secure aggregation" in report.read_text()


def test_no_state_lies_in_the_run_directory_and_a_fork_still_finds_it(
    secure, tmp_path, monkeypatch
):
    class Counting(Shifting):
        def fit(self, weights, data, config):
            state = flox.current_task().state
            state["tasks"] = state.get("tasks", np.array(0)) + 1
            return flox.Update(weights, 5, {"tasks": float(state["tasks"])})

    monkeypatch.delenv("FLOX_STATE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    secure(3, Counting()).run(2).fork(tmp_path / "fork", round=1)
    assert secure(3, Counting()).run(3).rounds[-1]["train_tasks"] == 3
    assert secure(3, Counting(), folder="fork").run(2).rounds[-1]["train_tasks"] == 2
    assert not list(tmp_path.glob("*/state"))


@pytest.mark.parametrize("metric", ["train_loss", "eval_loss"])
def test_callbacks_follow_the_pooled_scores(secure, metric):
    callbacks = [flox.callbacks.KeepBest(metric), flox.callbacks.EarlyStopping(metric, patience=2)]
    run = secure(3, config={"evaluate": True}).run(9, callbacks=callbacks)
    assert len(run.rounds) == 3 and (run.path / "best.safetensors").exists()


def test_neither_a_check_nor_epsilon_gives_a_sites_rows(secure):
    assert {row["samples_count"] for row in secure(3).check().rows} == {None}
    assert 1 < (exact := epsilon_of([NoisySteps(1, 10, 0.05)], 1e-5)) < 10
    tasks = secure(3, Noisy(flox.trainers.DPSGD(1, 1))).run(1).tasks
    assert {task["epsilon"] for task in tasks} == {math.ceil(10 * exact) / 10}


def test_a_rehearsal_sends_no_result(secure, service):
    class Own(Shifting):
        def fit(self, weights, data, config):
            assert flox.current_task().correction
            return super().fit(weights, data, config)

    secure(trainer=Own(), strategy=strategies.FedProx(mu=1, aggregator=SecureMean())).run(1)
    (rehearsal,) = (c for c in service.calls if c.request["arguments"].get("is_rehearsal"))
    assert rehearsal.reply["status"] == "ok"
    assert not rehearsal.update and "samples_count" not in rehearsal.reply["result"]


def test_an_auc_and_many_counts_find_room(secure):
    def scored(index):
        rng = np.random.default_rng(index)
        labels = rng.integers(0, 2, 1500)
        return rng.normal(labels * 0.02 * (index + 1), 0.03), labels

    class Scoring(Shifting):
        def evaluate(self, weights, data, config):
            histogram = flox.LogitHistogram()
            histogram.add(*scored(config["endpoint_index"]))
            return flox.Evaluation(1500, {"odd": np.nan, "note": "text"}, counts=histogram.counts())

    row = secure(3, Scoring(), config={"evaluate": True}).run(1).rounds[0]
    logits, labels = map(np.concatenate, zip(*map(scored, range(3)), strict=True))
    assert row["eval_auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-4)
    assert np.isnan(row["eval_odd"])


def test_training_scores_that_find_no_room_are_missed_once_and_said(secure):
    class Wordy(Shifting):
        def fit(self, weights, data, config):
            metrics = {f"a rather long name, in Übersee, number {n}": n for n in range(100)}
            return flox.Update(weights, 5, metrics)

    with pytest.warns(flox.FloxWarning, match="round 1 had no room"):
        run = secure(3, Wordy()).run(2)
    column = "train_a rather long name, in Übersee, number 99"
    assert [row[column] for row in run.rounds] == [None, 99]


@pytest.mark.parametrize(
    ("size", "cause"), [(np.inf, "'w' has a value that is NaN"), (1e9, "'w' changed too much")]
)
def test_a_site_refuses_an_update_that_would_spoil_the_sum(secure, size, cause):
    with pytest.warns(flox.FloxWarning, match=f"endpoint '2' .*{cause}"):
        run = secure(configs={2: {"size": size}}).run(1)
    np.testing.assert_allclose(run.weights["w"], mean_change(1, [0, 1, 3]), atol=1e-6)


def test_a_sites_own_noise_comes_before_the_mask(secure, service, tmp_path):
    class Still(Shifting):
        def initial_weights(self, seed):
            return {"w": np.zeros(20_000)}

        def fit(self, weights, data, config):
            return flox.Update(weights, 10, {"loss": 1 + config["endpoint_index"]})

    service.policies["0"] = tmp_path / "policy.yaml"
    service.policies["0"].write_text("privacy: {clip_norm: 2, noise_multiplier: 4}")
    with pytest.warns(flox.FloxWarning, match="withholds"):
        run = secure(4, Still()).run(1)
    assert statistics.pstdev(run.weights["w"]) == pytest.approx(8 / 4, rel=0.03)
    assert (run.rounds[0]["train_loss"], run.rounds[0]["train_participants"]) == (3, 3)
    assert len((tmp_path / "policy.ledger.jsonl").read_text().splitlines()) == 1


class Wrapper:
    def __init__(self):
        self.wraps = SecureMean()

    def begin(self, model):
        return self.wraps.begin(model)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": strategies.Scaffold(aggregator=SecureMean())},
        {"strategy": strategies.FedNova(aggregator=SecureMean())},
        {"strategy": strategies.Flars(aggregator=SecureMean())},
        {"strategy": FedAvg(aggregator=Wrapper())},
        {"strategy": FedAvg(aggregator=SecureMean(min_endpoints=5))},
        {"schedule": flox.Synchronous(balance=True)},
        {"schedule": flox.Asynchronous(buffer_size=3)},
        {"selector": strategies.OortSelector(3)},
        {"selector": strategies.RandomSelector(2)},
        {"config": {"tasks_per_endpoint": 2}},
    ],
)
def test_what_needs_single_updates_is_refused_before_any_task(secure, options):
    with pytest.raises(flox.FloxError, match="SecureMean"):
        secure(**options)


def test_a_hidden_secure_mean_never_passes_for_one(secure, service):
    class Hiding:
        def begin(self, model):
            return SecureMean().begin(model)

    with pytest.raises(flox.FloxError, match="no other aggregator can wrap it"):
        secure(strategy=FedAvg(aggregator=Hiding())).run(1)
    assert not service.calls


def test_local_models_are_not_fetched(secure):
    controller = secure(config={"keep_local_model": True})
    controller.run(1)
    for call in (controller.cross_evaluate, lambda: controller.local_weights("0")):
        with pytest.raises(flox.FloxError, match="SecureMean cannot be used with"):
            call()


def test_from_the_federation_file(tmp_path):
    file = prepare(tmp_path)
    strategy = json.dumps({"type": "fedavg", "aggregator": {"type": "secure_mean"}})
    options = ["--rounds", "3", "--output-dir", "run", "--set", f"strategy={strategy}"]
    done = flox_command("run", str(file), *options, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    run = flox.Run.open(tmp_path / "run")
    assert run.rounds[-1]["test_accuracy"] > 0.7 and run.tasks[0]["masked"]
