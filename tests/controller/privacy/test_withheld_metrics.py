"""The controller, where endpoints keep some or all of their scores to themselves."""

import warnings

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import flox
from flox.callbacks import EarlyStopping, KeepBest
from flox.core.metrics.confusion import Confusion
from flox.display.live.notebook import live_view
from flox.strategies import Flars, OortSelector, RandomSelector
from flox.trainers import DeltaTrainer

pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")

ROWS = {"a": 20, "b": 50, "c": 30}
LOSSES = {"a": 1.0, "b": 2.0, "c": 4.0}
CONFUSION = ["true_positives", "false_"]


def scored_rows(name):
    rng = np.random.default_rng(ROWS[name])
    labels = rng.integers(2, size=ROWS[name])
    return labels, rng.normal(labels - 0.5)


class Scoring(DeltaTrainer):
    def fit(self, weights, data, config):
        name = config["endpoint"]
        return flox.Update(weights, ROWS[name], {"loss": LOSSES[name]})

    def evaluate(self, weights, data, config):
        name, confusion, histogram = config["endpoint"], Confusion(2), flox.LogitHistogram()
        labels, logits = scored_rows(name)
        confusion.add((logits > 0).astype(int), labels)
        histogram.add(logits, labels)
        metrics = {
            "loss": LOSSES[name] * config["round"],
            "accuracy": np.mean((logits > 0) == labels),
        }
        return flox.Evaluation(ROWS[name], metrics, counts=confusion.counts() | histogram.counts())


class Withholding(flox.Client):
    """From round `since`, it sends only the scores whose names begin with one of `sends`."""

    def run_round(self, config, trainer):
        return self.kept(super().run_round(config, trainer), config)

    def run_evaluation(self, config, trainer):
        return self.kept(super().run_evaluation(config, trainer), config)

    def kept(self, result, config):
        if "sends" not in config or config["round"] < config.get("since", 0):
            return result
        for table in result.keys() & {"metrics", "counts"}:
            starts = tuple(config["sends"])
            result[table] = {k: v for k, v in result[table].items() if k.startswith(starts)}
        return result | {"metrics_withheld": True}


@pytest.fixture
def sites(federate):
    def build(a=None, b=None, c=None, *, trainer=None, since=0, **options):
        given = {"a": a, "b": b, "c": c}
        configs = {name: {} if s is None else {"sends": s} for name, s in given.items()}
        config = {"evaluate": True, "keep_local_model": True, "since": since}
        return federate(
            trainer or Scoring(), configs, client=Withholding(), config=config, **options
        )

    return build


def pooled(names):
    labels, logits = map(np.concatenate, zip(*map(scored_rows, names), strict=True))
    return {
        "loss": np.average([LOSSES[n] for n in names], weights=[ROWS[n] for n in names]),
        "accuracy": np.mean((logits > 0) == labels),
        "f1": f1_score(labels, logits > 0),
        "auc": roc_auc_score(labels, logits),
    }


@pytest.mark.parametrize(
    ("sends", "sources"),
    [
        ({"c": []}, {"loss": "ab", "accuracy": "ab", "f1": "ab", "auc": "ab"}),
        ({"c": ["accuracy"]}, {"loss": "ab", "accuracy": "abc", "f1": "ab", "auc": "ab"}),
        ({"b": CONFUSION, "c": ["flox/"]}, {"loss": "a", "accuracy": "a", "f1": "ab", "auc": "ac"}),
        ({"c": ["true_positives"]}, {"f1": "ab"}),
        ({"a": [], "b": ["loss"], "c": ["loss", *CONFUSION]}, {"loss": "bc", "f1": "c"}),
    ],
)
def test_each_score_is_that_of_the_rows_that_it_is_said_to_cover(sites, sends, sources):
    controller = sites(**sends)
    row, again = controller.run(1).rounds[0], controller.evaluate()
    assert again == {name: value for name, value in row.items() if name.startswith("eval_")}
    for metric, names in sources.items():
        assert row[f"eval_{metric}"] == pytest.approx(pooled(names)[metric])
        covered = [
            row.get(f"eval_{total}/{metric}", row[f"eval_{total}"])
            for total in ("participants", "samples_count")
        ]
        assert covered == [len(names), sum(map(ROWS.get, names))]
    assert row["eval_participants"] + row["eval_withheld"] == row["participants"] == 3


def test_counts_that_are_too_few_for_a_ratio_are_left_out_of_it(sites):
    class Rating(Scoring):
        def evaluate(self, weights, data, config):
            rows = ROWS[config["endpoint"]]
            return flox.Evaluation(rows, {}, counts={"alarms": 7, "days": rows})

        def summarize(self, counts):
            return {"rate": counts["alarms"] / counts["days"]}

    row = sites(c=["alarms"], trainer=Rating()).run(1).rounds[0]
    assert (row["eval_rate"], row["eval_participants"], row["eval_withheld"]) == (14 / 70, 2, 1)


def test_every_display_marks_a_score_that_lacks_an_endpoint(sites, capsys):
    controller = sites(c=["accuracy"])
    run = controller.run(1)
    line = capsys.readouterr().out.splitlines()[0]
    assert "train_loss 1.714 (2 of 3 endpoints), eval_loss 1.714 (2 of 3 endpoints)" in line
    assert f"eval_accuracy {pooled('abc')['accuracy']:.4g}, " in line and "participants" not in line
    assert run.rounds[0]["train_samples_count"] == 70
    started = controller.start(2)
    run = started.wait()
    reports = [run.write_report(shareable=s).read_text() for s in (False, True)]
    for text in [run._repr_html_(), live_view(started._tracker), *reports]:
        assert "(2 of 3 endpoints)" in text and "participants/" not in text
    legends = [chart.get_legend().get_texts()[-1].get_text() for chart in run.plot_curves().axes]
    assert legends == ["eval_loss (not all endpoints)", "eval_accuracy"]


def test_each_endpoint_that_withholds_is_named_once(federate):
    configs = {name: {"sends": []} for name in ROWS}
    controller = federate(Scoring(), configs, client=Withholding(), selector=RandomSelector(1))
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        controller.run(20)
    texts = [str(warning.message) for warning in told]
    assert len(texts) == 2 and all("test_data" in text and "`metrics`" in text for text in texts)
    assert [" ".join(texts).count(repr(name)) for name in ROWS] == [1, 1, 1]


def test_a_run_with_no_score_at_all_works_and_says_why(sites):
    controller = sites([], [], [], strategy=Flars(), selector=OortSelector(2))
    started = controller.start(3)
    run, why = started.wait(), "'a', 'b', 'c' withhold some or all of their metrics. Give the"
    assert (run.rounds[-1]["eval_participants"], run.rounds[-1]["eval_samples_count"]) == (0, 0)
    assert "Round 3 of 3" in live_view(started._tracker) and "eval_" not in str(run)
    assert run.plot_curves().axes[0].get_title("left") == "round_seconds"
    scores = controller.cross_evaluate()
    assert why in " ".join(str(scores).split()) and why in scores._repr_html_()
    for call in (controller.evaluate, lambda: run.plot_curves("loss"), lambda: scores.matrix("f1")):
        with pytest.raises(flox.FloxError, match=why):
            call()
    for shareable in (False, True):
        assert "no scores to draw" in run.write_report(shareable=shareable).read_text()


def test_the_cross_site_matrix_has_gaps_where_scores_are_withheld(sites):
    controller = sites(c=["accuracy"])
    controller.run(1)
    scores = controller.cross_evaluate()
    assert scores.matrix("loss")["global"] == {"a": 1, "b": 2, "c": None}
    assert "endpoint 'c' withholds" in str(scores)


def test_a_round_is_not_the_best_because_a_hard_site_begins_to_withhold(sites):
    class Steady(Scoring):
        def evaluate(self, weights, data, config):
            return super().evaluate(weights, data, config | {"round": 1})

    best = KeepBest("eval_loss")
    run = sites(c=[], trainer=Steady(), since=2).run(2, callbacks=[best])
    assert run.rounds[1]["eval_loss"] < run.rounds[0]["eval_loss"] and best.round == 1


@pytest.mark.parametrize("metric", ["eval_loss", "train_loss"])
def test_a_callback_says_that_its_metric_is_withheld(sites, metric):
    controller = sites([], [], [], selector=RandomSelector(1))
    with pytest.raises(flox.FloxError, match=f"watches '{metric}'.* withholds? some or all"):
        controller.run(30, callbacks=[EarlyStopping(metric)])


def test_a_callback_waits_for_a_selector_to_reach_an_endpoint_that_reports(sites):
    class InTurn:
        def __init__(self):
            self.names = iter("abc")

        def select(self, endpoints, seed, state):
            return [next(self.names)]

    best = KeepBest("train_loss")
    sites([], [], selector=InTurn()).run(3, callbacks=[best])
    assert best.round == 3


@pytest.mark.parametrize("loss", [0.01, 100.0])
def test_oort_neither_favours_nor_starves_an_endpoint_that_withholds_its_loss(loss):
    task = {"round": 1, "status": "ok", "samples_count": 10, "task_runtime": 1.0}
    tasks = [task | {"endpoint": name, "train_loss": loss} for name in "ab"]
    selector = OortSelector(1, exploration=0)
    state = selector.learn([*tasks, task | {"endpoint": "c", "metrics_withheld": True}], {})
    picks = [selector.select("abc", seed, state)[0] for seed in range(300)]
    assert 70 < picks.count("c") < 130
