import pytest
import safetensors.numpy

import flox
from flox.callbacks import EarlyStopping, KeepBest, Profiler
from flox.trainers import DeltaTrainer

LOSSES = [9, 5, 3, 3.5, 2.9, 4, 4, 4, 4, 4, 4]


@pytest.fixture
def controller(federate):
    def scores(weights, round):
        return {"loss": LOSSES[round], "accuracy": -LOSSES[round]}

    return lambda: federate(DeltaTrainer(size=1), "ab", evaluate_fn=scores)


def best_value(run):
    return safetensors.numpy.load_file(run.path / "best.safetensors")["values"][0]


@pytest.mark.parametrize(
    ("options", "last_round"),
    [
        ({"patience": 2}, 6),
        ({"patience": 2, "metric": "test_accuracy"}, 6),
        ({"patience": 2, "min_delta": 0.5}, 4),
        ({"patience": 2, "mode": "max"}, 3),
    ],
)
def test_early_stopping(controller, options, last_round):
    assert len(controller().run(10, callbacks=[EarlyStopping(**options)]).rounds) == last_round


def test_patience_counts_scored_rounds(controller):
    run = controller().run(10, rounds_per_eval=2, callbacks=[EarlyStopping(patience=2)])
    assert len(run.rounds) == 8


def test_both_remember_the_rounds_before_a_resume(controller):
    controller().run(5, callbacks=[KeepBest()])
    keeper = KeepBest()
    run = controller().run(10, callbacks=[EarlyStopping(patience=2), keeper])
    assert (len(run.rounds), keeper.round, best_value(run)) == (6, 4, 4)


def test_a_best_round_whose_callback_never_ran_is_recovered(controller):
    controller().run(4)
    assert best_value(controller().run(5, callbacks=[KeepBest()])) == 4


def test_a_misspelt_metric_is_named(controller):
    with pytest.raises(flox.FloxError, match="Did you mean 'test_loss'"):
        controller().run(3, callbacks=[KeepBest("test_los")])


def test_the_profiler_covers_controller_and_endpoints(controller):
    run = controller().run(5, callbacks=[Profiler(every=2)])
    profiles = {path.stem: path.read_text() for path in (run.path / "profiles").iterdir()}
    places = ["controller", "endpoint-0", "endpoint-1"]
    assert sorted(profiles) == [f"round-00000{n}-{place}" for n in (2, 4) for place in places]
    assert "(commit)" in profiles["round-000002-controller"]
    assert "(fit)" in profiles["round-000004-endpoint-1"]
    assert "flox_profile" not in run.tasks[0]


def test_a_run_that_stopped_early_is_finished(controller, federate, capsys):
    first = controller().run(10, callbacks=[EarlyStopping(patience=2)])
    assert controller().run(10, callbacks=[EarlyStopping(patience=2)]).tasks == first.tasks
    assert "Already finished" in capsys.readouterr().out
    with pytest.raises(flox.FloxError, match="has done 6 rounds with other settings"):
        federate(DeltaTrainer(size=1, delta=2)).run(10, callbacks=[EarlyStopping(patience=2)])


def test_a_best_round_whose_model_is_gone_gives_way_to_the_best_that_is_kept(controller):
    controller().run(9)
    with pytest.warns(flox.FloxWarning, match="round 4 was the best, but its model is gone"):
        assert best_value(controller().run(10, callbacks=[KeepBest()])) == 6


@pytest.mark.parametrize(
    ("metric", "best_round"),
    [
        *[(name, 1) for name in ("MSE", "Loss", "binary_crossentropy", "RootMeanSquaredError")],
        *[(name, 1) for name in ("stay_MAE", "huber", "auc_loss", "loss_f1")],
        *[(name, 2) for name in ("f1/ERROR", "Accuracy", "blood_loss_AUC", "recall_at_fpr")],
    ],
)
def test_the_direction_follows_the_metrics_name(federate, metric, best_round):
    keeper = KeepBest(f"test_{metric}")
    controller = federate(DeltaTrainer(), evaluate_fn=lambda weights, round: {metric: round})
    controller.run(2, callbacks=[keeper])
    assert keeper.round == best_round


def test_a_run_that_is_stopped_between_evaluations_shows_its_final_scores(controller):
    handle = controller().start(10, rounds_per_eval=5, callbacks=[lambda event: event.stop()])
    handle.wait()
    assert handle._tracker.curves.latest["test_loss"] == (1, LOSSES[1])


class AtSites(DeltaTrainer):
    """Each site's losses are in its config, one for each round. None is a failure."""

    def loss(self, config):
        if (loss := config["losses"][config["round"] - 1]) is None:
            raise OSError("the site is down")
        return {"loss": loss}

    def fit(self, weights, data, config):
        update = super().fit(weights, data, config)
        update.metrics = self.loss(config) if config["watched"] == "train_loss" else {}
        return update

    def evaluate(self, weights, data, config):
        return flox.Evaluation(config.get("rows", 10), self.loss(config))


_ = None
FALLING = [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]


@pytest.mark.filterwarnings("ignore::flox.FloxWarning")
@pytest.mark.parametrize("metric", ["eval_loss", "train_loss"])
@pytest.mark.parametrize("resumed_at", [None, 8])
@pytest.mark.parametrize(
    ("easy", "hard", "best", "last"),
    [
        pytest.param(FALLING, [9, 8, _, 6, 5, 4, 3, 2, 1], 9, 9, id="one miss"),
        pytest.param([1] * 9, [_, 8, 7, 6, 5, 4, 3, 2, 1], 9, 9, id="the first is missed"),
        pytest.param(FALLING, [9, 8, 7, 6, 5, 4, 3, 2, _], 8, 9, id="the last is missed"),
        pytest.param(FALLING, [9, 1, _, _, 5, 6, 7, 8, 9], 2, 6, id="worse after two misses"),
        pytest.param(FALLING, [_] * 9, 9, 9, id="never there"),
        pytest.param(FALLING, [9, 8] + [_] * 7, 9, 9, id="left, and the rest improve"),
        pytest.param([2, 1] + [3] * 7, [9, 8] + [_] * 7, 2, 8, id="left, and the rest worsen"),
        pytest.param(FALLING, [9, 1, _, _, _, _, _, _, 5], 2, 9, id="left, and is back"),
    ],
)
def test_scores_on_other_sites_are_not_compared(
    easy, hard, best, last, resumed_at, metric, federate
):
    sites = {"easy": {"losses": easy}, "hard": {"losses": hard}}
    config = {"evaluate": metric == "eval_loss", "watched": metric}
    for rounds in filter(None, (resumed_at, 9)):
        keeper = KeepBest(metric)
        controller = federate(
            AtSites(size=1), sites, config=config, checkpoints=flox.Checkpoints(keep_total=2)
        )
        run = controller.run(rounds, callbacks=[EarlyStopping(metric, patience=2), keeper])
    assert (keeper.round, best_value(run), len(run.rounds)) == (best, best, last)


@pytest.mark.filterwarnings("ignore::flox.FloxWarning")
def test_many_sites_of_which_one_is_always_down_are_compared_where_they_overlap(federate):
    quality = [5, 4, 3, 4, 5, 6]
    sites = {
        f"site-{i}": {"losses": [_ if n == i else 100 * i + q for n, q in enumerate(quality)]}
        for i in range(12)
    }
    keeper = KeepBest("eval_loss")
    controller = federate(AtSites(size=1), sites, config={"evaluate": True, "watched": ""})
    run = controller.run(6, callbacks=[EarlyStopping("eval_loss", patience=2), keeper])
    assert (keeper.round, len(run.rounds)) == (3, 5)


@pytest.mark.parametrize(
    ("names", "best"),
    [
        ("nll brier_score MAPE kl_divergence val_wer ppl rmsle hinge false_negatives", 4),
        ("auc dice f1/ERROR precision r2 power score confidence", 5),
    ],
)
def test_the_name_of_a_usual_metric_says_which_way_is_better(names, best, federate):
    def scores(weights, round):
        return dict.fromkeys(names.split(), LOSSES[round] + 5 * (round == 5))

    run = federate(DeltaTrainer(size=1), evaluate_fn=scores).run(5)
    for name in names.split():
        keeper = KeepBest(f"test_{name}")
        keeper.recall(run.rounds, run.path)
        assert keeper.round == best, name
