import math
import warnings

import pytest

import flox
from flox.display.cross_evaluation import CrossEvaluation
from flox.display.plots import figures
from flox.display.timeline import Span, seconds_until, timeline_of
from flox.trainers import DeltaTrainer
from tests.display.troubled import FORMULA


def at(seconds):
    return f"2030-01-01T00:{seconds // 60:02}:{seconds % 60:02}+00:00"


def task(start, end, **columns):
    times = {"submit_timestamp": at(start), "receive_timestamp": at(end)}
    return {"round": 1, "endpoint": "a", "status": "ok", "kind": "train", **times, **columns}


def drawn(figure):
    """Its charts. Text that matplotlib cannot typeset raises only when it is drawn."""
    assert figure._repr_png_().startswith(b"\x89PNG")
    return figure.axes


def test_a_task_is_split_into_its_phases():
    done = task(0, 10, queue_seconds=1, data_processing_runtime=3, training_runtime=4)
    tasks = [done, task(10, 12, kind="evaluate"), task(0, 5, share=1, status="timeout")]
    assert timeline_of(tasks, [], {1}).lanes == {
        "a": [
            Span(0, 1, "waiting"),
            Span(1, 2, "transfer"),
            Span(3, 3, "data"),
            Span(6, 4, "training"),
            Span(10, 2, "evaluation"),
        ],
        "a (share 1)": [Span(0, 5, "failed")],
    }


def test_an_endpoint_cannot_claim_more_time_than_its_task_was_out():
    boasting = task(0, 10, data_processing_runtime="long", training_runtime=1e9)
    assert timeline_of([boasting], [], {1}).lanes == {"a": [Span(0, 10, "training")]}


def test_a_task_may_span_rounds_and_a_pause_between_runs_is_left_out():
    rounds = [
        {"round": number, "finish_timestamp": at(end), "round_seconds": 5}
        for number, end in [(1, 5), (2, 10), (3, 605)]
    ]
    tasks = [task(1, 9, round=2, staleness=1), task(600, 604, round=3)]
    assert timeline_of(tasks, rounds, {1}).lanes == {"a": [Span(1, 4, "transfer")]}
    assert timeline_of(tasks, rounds, {2}).lanes == {"a": [Span(0, 4, "transfer")]}
    timeline = timeline_of(tasks, rounds, {1, 2, 3})
    assert timeline.lanes == {"a": [Span(1, 8, "transfer"), Span(10, 4, "transfer")]}
    assert timeline.rounds == [(1, 0, 5), (2, 5, 10), (3, 10, 15)]
    assert seconds_until(rounds) == {1: 5, 2: 10, 3: 15}


def test_shares_are_not_counted_as_endpoints():
    tasks = [task(0, 1 + share, share=share) for share in range(32)]
    assert timeline_of(tasks, [], {1}).caption == "Round 1, the slowest 30 of 32 shares"


def test_the_frames_hold_the_tables(troubled):
    run = troubled[1]
    assert run.rounds_frame()["train_loss"].to_dict() == {1: 1, 2: 1 / 2, 3: 1 / 3}
    tasks = run.tasks_frame()
    assert tasks.groupby("kind").size().to_dict() == {"train": 18, "evaluate": 12}
    waited = (tasks.receive_timestamp - tasks.submit_timestamp).dt.total_seconds()
    assert waited[(tasks.endpoint == FORMULA) & (tasks.kind == "train")].min() >= 0.1


def test_a_run_prints_as_a_table(troubled):
    *_, last = str(troubled[1]).splitlines()
    assert last.split()[:4] == ["3", "3", "1", "0.3333"]


def test_the_table_of_a_run_has_only_numbers(federate):
    run = federate(DeltaTrainer(), evaluate_fn=lambda *_: {"matrix": [[1]], "f1": 0.5}).run(1)
    assert str(run).splitlines()[1].split()[3:] == ["test_f1", "time"]


@pytest.mark.parametrize(("rounds", "ticks"), [(1, [1]), (4, [1, 2, 3, 4])])
def test_the_axis_has_every_round_even_if_the_curve_breaks_off(federate, rounds, ticks):
    def diverging(weights, round):
        return {"loss": 1 if round < 2 else math.nan}

    (chart,) = drawn(federate(DeltaTrainer(), evaluate_fn=diverging).run(rounds).plot_curves())
    left, right = chart.get_xlim()
    assert [tick for tick in chart.get_xticks() if left <= tick <= right] == ticks


def test_the_curves_show_loss_and_accuracy(troubled):
    loss, accuracy = drawn(troubled[1].plot_curves())
    assert loss.lines[0].get_xydata().tolist() == [[1, 1], [2, 1 / 2], [3, 1 / 3]]
    assert [text.get_text() for text in accuracy.get_legend().get_texts()] == ["eval_accuracy"]


def test_the_timeline_has_a_lane_for_each_endpoint_and_share(troubled):
    (chart,) = drawn(troubled[1].plot_timeline(range(2, 4)))
    assert chart.get_title("left") == "Rounds 2 to 3" and len(chart.collections) == 5


def test_the_heat_map_holds_the_matrix(troubled):
    chart, _ = drawn(troubled[1].plot_cross_site())
    assert chart.images[0].get_array().tolist() == [[0.1, 0.2, 0.3, 0.4]] * 4


def scored(names):
    """The global model's scores, the first of which is no number."""
    common = {"model": "global", "status": "ok", "note": "text"}
    rows = [common | {"endpoint": name, "MSE": index / 8} for index, name in enumerate(names)]
    return CrossEvaluation(rows, {name: f"{name} has no model" for name in names})


def test_the_heat_map_is_of_numbers_and_tells_long_names_apart():
    result = scored([f"university-hospital-north-campus-node-{index}" for index in range(2)])
    chart, _ = drawn(figures.cross_site(result, None))
    assert (chart.get_title("left"), chart.images[0].get_cmap().name) == ("MSE", "Blues_r")
    assert [label.get_text()[-6:] for label in chart.get_xticklabels()] == ["node-0", "node-1"]
    with pytest.raises(flox.FloxError, match="no endpoint gave a number for 'note'"):
        figures.cross_site(result, "note")


def test_a_letter_that_the_usual_font_lacks_comes_from_another():
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each letter that it draws as a box.
        chart, _ = drawn(figures.cross_site(scored(["\N{HIRAGANA LETTER NO}"]), None))
    assert len(chart.get_xticklabels()[0].get_fontfamily()) == 2


def test_the_scores_of_many_endpoints_print_whole_and_are_summarized():
    title, *lines = str(scored([f"site-{index}" for index in range(1000)])).splitlines()

    def cells(first):
        return [cell for line in lines if line.startswith(first) for cell in line.split()[1:]]

    assert title.endswith("for the first 30 of 1,000 endpoints") and lines[-1] == "And 990 more."
    assert cells("model") == [f"site-{index}" for index in range(30)]
    assert cells("global") == [f"{index / 8:.4f}" for index in range(30)]


def test_runs_are_compared_even_if_one_lacks_the_metric(troubled, federate):
    other = federate(DeltaTrainer()).run(1)
    runs = {FORMULA: troubled[1], "other": other}
    (chart,) = drawn(flox.plot_runs(runs, "loss", against="seconds"))
    assert [list(line.get_ydata()) for line in chart.lines] == [[1, 1 / 2, 1 / 3], []]
    assert chart.lines[0].get_xdata()[-1] >= 0.3
    assert len(chart.get_legend().get_texts()) == 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: run.plot_curves("round_second"), "Did you mean 'round_seconds'"),
        (lambda run: run.plot_curves(["loss"]), "a metric must be a name"),
        (lambda run: run.plot_timeline(7), "only rounds 1 to 1"),
        (lambda run: run.plot_timeline("all"), "must be a whole number"),
        (lambda run: run.plot_cross_site(), "cross_evaluate first"),
        (lambda run: flox.plot_runs(run), "a list or a dict of flox.Run"),
        (lambda run: flox.plot_runs([run], against="time"), "'round' or 'seconds'"),
    ],
)
def test_a_wrong_request_names_its_cause(federate, call, cause):
    with pytest.raises(flox.FloxError, match=cause):
        call(federate(DeltaTrainer()).run(1))
