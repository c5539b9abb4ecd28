"""Whole runs with and without compression, over a backend through which bytes travel."""

import itertools
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import flox
from flox import Quantization, strategies
from flox.backends.base import Outcome
from flox.core.encoding import encode, length_of
from flox.core.errors import SettingsError
from flox.datasets.digits import load_digits
from flox.transfer.encoded import EncodedWeights
from flox.workers.scratch import Scratch
from tests.backends.contract_trainers import Descending
from tests.compression.trainers import Bowl

MODEL_BYTES = 80_000
STEPS = pytest.mark.parametrize("step", [1, 4])


class Link(flox.ExecutorBackend):
    """Threads that stand for far workers. `spoil` may replace the arrays of an update."""

    shares_model = False

    def __init__(self):
        super().__init__(ThreadPoolExecutor(1))
        self.spoil = lambda config, arrays: arrays
        self.endings = []

    def submit(self, task, report):
        def on_the_way_back(news):
            if isinstance(news, Outcome):
                self.endings.append(news.reply.status)
            if isinstance(news, Outcome) and news.update:
                arrays = self.spoil(task.request.config, news.update.open())
                news = replace(news, update=EncodedWeights(bytearray().join(encode(arrays))))
            report(news)

        super().submit(task, on_the_way_back)


@pytest.fixture
def link():
    link = Link()
    with link.executor:
        yield link


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOX_STATE_DIR", str(tmp_path / "site"))
    return tmp_path / "site" / "cache"


@pytest.fixture
def build(federate, link, cache):
    def build(step=None, configs="abc", trainer=None, **options):
        options = {"backend": link, "compression": step and Quantization(step)} | options
        return federate(trainer or Descending(), configs, **options)

    return build


def models_in(cache):
    return list(cache.rglob("model.safetensors"))


def whole_models(tasks):
    return [(t["round"], t["kind"]) for t in tasks if t["bytes_sent"] > MODEL_BYTES]


def same_bits(run, other):
    return all(run.weights[n].tobytes() == other.weights[n].tobytes() for n in run.weights)


@pytest.mark.parametrize(("step", "most_bytes"), [(1, 8500), (4, 4500)])
def test_sites_train_from_and_score_the_checkpointed_model(build, cache, step, most_bytes):
    kept, every = [], flox.Checkpoints(keep_total=None)
    controller = build(step, config={"evaluate": True}, checkpoints=every)
    run = controller.run(4, callbacks=[lambda _: kept.append(len(models_in(cache)))])
    for task in run.tasks:
        model = run.weights_at(task["round"] - (task["kind"] == "train"))
        assert (task["train_checksum"] or task["eval_checksum"]) == zlib.crc32(model["w"])
        assert task["bytes_received"] < most_bytes
    assert max(task["bytes_sent"] for task in run.tasks[3:]) < most_bytes
    assert run.weights["variance"] == pytest.approx(np.linspace(0.01, 1, 300) ** 4, rel=1e-5)
    assert kept == [1, 1, 1, 0]


def test_the_tables_and_the_report_show_the_bytes_saved(build):
    plain, run = build(folder="plain").run(3), build(1).run(3)

    def total(run, *columns):
        return sum(row.get(column) or 0 for row in run.rounds for column in columns)

    spent = [total(one, "bytes_sent", "bytes_received") for one in (plain, run)]
    assert total(run, "bytes_saved") == pytest.approx(spent[0] - spent[1], rel=0.01)
    reports = [(one.path / "report.html").read_text() for one in (plain, run)]
    assert ["traffic saved" in report for report in reports] == [False, True]


@STEPS
def test_the_bits_hold_after_a_resume_and_whatever_befalls_the_cache(
    build, link, cache, shared_workers, step
):
    def spoil_the_cache(event):
        if event.row["round"] == 1:
            shutil.rmtree(cache)
        for path in models_in(cache) if event.row["round"] == 3 else ():
            path.write_bytes((kept := path.read_bytes())[:1000] + bytes(999) + kept[1999:])

    options = {"strategy": strategies.FedAvgM(), "schedule": flox.Synchronous(retries=0)}
    calm = build(step, folder="calm", backend=shared_workers, **options).run(5)
    spoiled = build(step, folder="spoiled", **options).run(5, callbacks=[spoil_the_cache])
    assert "missed" in link.endings
    assert [(t["status"], t["attempt"]) for t in spoiled.tasks] == [("ok", 1)] * 15
    assert {number for number, _ in whole_models(spoiled.tasks)} == {1, 2, 4}
    build(step, **options).run(2)
    assert same_bits(calm, spoiled) and same_bits(calm, build(step, **options).run(5))


def test_a_cache_that_always_misses_is_tried_ever_more_rarely(build, link, cache):
    cache.parent.mkdir()
    cache.touch()  # Nothing can be kept.
    run = build(1, "a").run(12)
    assert len(whole_models(run.tasks)) == 12 and link.endings.count("missed") == 4


def test_a_site_that_missed_rounds_gets_their_changes_unless_the_whole_is_less(build, link):
    class Rarely(strategies.RandomSelector):
        rounds = itertools.count(1)

        def select(self, names, seed, state):
            return names if next(self.rounds) in (1, 5, 25) else ["a"]

    run = build(1, "ab", selector=Rarely(1)).run(25)
    _, after_four, after_twenty = (t for t in run.tasks if t["endpoint"] == "b")
    assert 4 * MODEL_BYTES / 16 < after_four["bytes_sent"] < 4 * MODEL_BYTES / 10
    assert MODEL_BYTES < after_twenty["bytes_sent"] < 1.05 * MODEL_BYTES
    assert "missed" not in link.endings
    for task in (after_four, after_twenty):
        assert len({t["train_checksum"] for t in run.tasks if t["round"] == task["round"]}) == 1


@pytest.mark.filterwarnings("ignore:round 2")
def test_a_failed_or_rejected_task_leaves_the_residual_as_it_was(build, link):
    runs = [
        build(4, {"a": {}, "b": {fault: [2]}}, folder=fault).run(4)
        for fault in ("fails_in", "poisons_in")
    ]
    assert same_bits(*runs) and "missed" not in link.endings
    (rejected,) = (task for task in runs[1].tasks if task["status"] != "ok")
    assert (rejected["endpoint"], rejected["status"]) == ("b", "rejected")
    assert "tensor 'w' is not finite" in rejected["error"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda payload: payload[:-9], "is damaged"),
        (lambda payload: payload.astype(np.float32), "not a list of bytes"),
        (lambda payload: np.zeros(2**25, np.uint8), "this model allows"),
    ],
)
def test_a_damaged_update_is_rejected_by_name(build, link, spoil, cause):
    link.spoil = lambda config, arrays: (
        {name: spoil(a) for name, a in arrays.items()} if config["endpoint"] == "b" else arrays
    )
    with pytest.raises(flox.FloxError, match=f"'b'.*{cause}"):
        build(1, schedule=flox.Synchronous(min_endpoints=3)).run(1)


def test_an_update_of_another_shape_is_told_so(build):
    class Shrinking(Descending):
        def fit(self, weights, data, config):
            return flox.Update(weights | {"w": weights["w"][1:]}, 1)

    with pytest.raises(flox.FloxError, match=r"tensor 'w' has shape \(19999,\)"):
        build(1, trainer=Shrinking()).run(1)


def test_private_mean_clips_what_was_decoded(build):
    strategy = strategies.FedAvg(aggregator=strategies.PrivateMean(2, 0))

    class Unbuffered(Descending):
        def buffer_names(self):
            return []

    run = build(0.01, "a", Unbuffered(), strategy=strategy).run(1)
    moved = np.concatenate([run.weights["w"], run.weights["variance"] - 1])
    assert np.linalg.norm(moved) == pytest.approx(2, rel=1e-3)


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    x, y = load_digits()
    x, folder = x.reshape(len(x), -1) / np.float32(x.max()), tmp_path_factory.mktemp("digits")
    sites = flox.datasets.split(x[:1400], y[:1400], folder, endpoints=4)
    return {site.name: {"path_dir": str(site)} for site in sites}, (x[1400:], y[1400:])


@pytest.mark.parametrize(("step", "least"), [(1, 7), (4, 12)])
@pytest.mark.parametrize(
    "options",
    [
        {"strategy": strategies.Scaffold()},
        {"strategy": strategies.FedAvg(aggregator=strategies.Median())},
        {"schedule": flox.Asynchronous(buffer_size=3)},
    ],
    ids=["scaffold", "median", "asynchronous"],
)
def test_digits_are_learned_in_far_fewer_bytes(build, digits, options, step, least):
    if options.get("strategy") == strategies.FedAvg(aggregator=strategies.Median()):
        least = 7  # Its updates take no coarse step.
    configs, test_data = digits
    options = options | {"test_data": test_data, "config": {"epochs": 2, "learning_rate": 0.2}}
    plain, run = (
        build(
            one, configs, flox.trainers.MLPTrainer([64, 250, 10]), folder=str(one), **options
        ).run(12, rounds_per_eval=12)
        for one in (None, step)
    )
    assert run.rounds[-1]["test_accuracy"] > plain.rounds[-1]["test_accuracy"] - 0.03 > 0.8
    for column in ("bytes_sent", "bytes_received"):
        before, after = (sum(row[column] for row in one.rounds[3:]) for one in (plain, run))
        assert before / after > (least if "strategy" in options else least / 3)


@STEPS
def test_a_median_gets_updates_from_which_it_can_be_told(build, step):
    medians = []

    class Noting(strategies.FedAvg):
        def step(self, model, aggregate, state):
            medians.append(aggregate["w"].copy())
            return super().step(model, aggregate, state)

    controller = build(step, "abcdefg", strategy=Noting(aggregator=strategies.Median()))
    first = controller.run(1).tasks[0]
    exact = np.median([Descending().optimum(index) / 2 for index in range(7)], axis=0)
    assert medians[0] @ exact / (exact @ exact) == pytest.approx(1, abs=0.2)  # Not near 0.
    expected = controller.check().rows[0]["bytes_per_round"]
    assert MODEL_BYTES / 9 > first["bytes_received"] == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("is_far", [True, False])
def test_without_compression_evaluation_and_the_next_training_share_a_model(
    build, link, cache, shared_workers, is_far
):
    backend = link if is_far else shared_workers
    run = build(None, "a", config={"evaluate": True}, backend=backend).run(3)
    assert whole_models(run.tasks) == [(1, "train"), *((n, "evaluate") for n in (1, 2, 3))]
    assert [row["bytes_sent"] // MODEL_BYTES for row in run.rounds] == [2, 1, 1]
    assert same_bits(run, build(None, "a", folder="unscored").run(3))
    assert not models_in(cache)


def test_a_shared_disk_gets_each_model_once(build, shared_workers, monkeypatch):
    sizes, write = [], Scratch.write
    monkeypatch.setattr(Scratch, "write", lambda s, c: sizes.append(len(c)) or write(s, c))
    build(config={"evaluate": True}, backend=shared_workers).run(3)
    assert len(sizes) == 4


def test_a_shared_disk_gets_scaffolds_extras_without_the_model_that_was_scored(
    build, shared_workers, monkeypatch
):
    sizes, write = [], Scratch.write
    monkeypatch.setattr(Scratch, "write", lambda s, c: sizes.append(length_of(c)) or write(s, c))
    options = {"trainer": Bowl(MODEL_BYTES // 4), "strategy": strategies.Scaffold()}
    run = build(config={"evaluate": True}, backend=shared_workers, **options).run(3)
    assert sum(sizes) // MODEL_BYTES == 4 + 3  # The models, and the variates.
    assert same_bits(run, build(folder="far", **options).run(3))


def test_scaffolds_extras_travel_without_the_model_that_was_scored(build, digits):
    configs = {n: c | {"evaluate": True} for n, c in digits[0].items()}
    for config in configs.values():
        config |= {"x_test_filename": "x_train.npy", "y_test_filename": "y_train.npy"}
    trainer, scaffold = flox.trainers.MLPTrainer([64, 250, 10]), strategies.Scaffold()
    run = build(None, configs, trainer, strategy=scaffold).run(2)
    size = sum(tensor.nbytes for tensor in run.weights.values())
    assert [task["bytes_sent"] // size for task in run.tasks[::4]] == [2, 1, 1, 1]
    assert same_bits(run, build(None, digits[0], trainer, strategy=scaffold, folder="b").run(2))


def test_a_run_that_is_stopped_leaves_no_model(build, cache):
    held = []

    def stop(event):
        held.extend(models_in(cache))
        event.stop()

    build(1).run(5, callbacks=[stop])
    assert held and not models_in(cache)


def test_other_compression_is_noticed_when_a_run_goes_on(build):
    build().run(1)
    with pytest.raises(flox.FloxError, match=r"other settings.*compression"):
        build(4).run(1)
    assert "compression.step" in build(4).run(2).record["changes"][0]["changed"]


def test_what_cannot_combine_is_refused(build):
    with pytest.raises(SettingsError, match="SecureMean cannot be used with compression"):
        build(1, strategy=strategies.FedAvg(aggregator=strategies.SecureMean()))
    with pytest.raises(SettingsError, match=r"compression must be a flox\.Quantization"):
        build(compression=True)


def test_check_expects_the_bytes_that_travel_and_says_when_compression_would_help(
    build, shared_workers
):
    large = Descending(600_000)
    assert "compression=flox.Quantization()" in build(None, "a", large).check().advice[0]
    assert not build(None, "a").check().advice
    assert not build(None, "a", large, backend=shared_workers).check().advice
    report = (controller := build(1, "a", large)).check()
    assert "compressed" in report.rows[0]["transfer"] and not report.advice
    last = controller.run(2).rounds[-1]
    assert last["bytes_sent"] == pytest.approx(report.rows[0]["bytes_per_round"], rel=0.1)


@pytest.mark.parametrize(("typed", "step"), [("quantization", 1), ("{step: 4}", 4)])
def test_the_federation_file_has_it(tmp_path, typed, step):
    from flox.cli.federation_file import load

    path = tmp_path / "federation.yaml"
    path.write_text(f"trainer: delta\ncompression: {typed}\nendpoints: [{{name: a}}]\n")
    assert load(path).controller._federation.compression == Quantization(step)
