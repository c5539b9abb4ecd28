import math

import ml_dtypes
import numpy as np
import pytest

from flox.trainers.meters import MetricMeans, TrainingMeter

pytestmark = pytest.mark.filterwarnings("error")


def test_means_are_weighted_by_rows():
    means = MetricMeans()
    assert means.result() == {}
    means.add({"loss": 1, "accuracy": np.float32(0.5)}, 6)
    means.add({"loss": 5, "accuracy": 0}, 2)
    assert (means.rows, means.result()) == (8, {"loss": 2, "accuracy": 0.375})


@pytest.mark.parametrize("dtype", [int, "f2", "f4", ml_dtypes.bfloat16])
def test_metrics_from_the_loss_of_each_row(dtype):
    meter = TrainingMeter()
    meter.add_step(np.array([1, 3, 5], dtype), 3, {"accuracy": 1})
    meter.add_step(np.array([1], dtype), 1, {"accuracy": 0})
    assert meter.steps == 2
    assert meter.metrics(100) == pytest.approx(
        {
            "loss": 10 / 4,
            "accuracy": 3 / 4,
            "moving_loss": (0.9 * 3 + 1) / 1.9,
            "statistical_utility": 100 * math.sqrt((1 + 9 + 25 + 1) / 4),
        }
    )


def test_a_batch_mean_stands_for_each_of_its_rows():
    meter = TrainingMeter()
    meter.add_step(3.0, 3)
    meter.add_step(np.float32(1), 1)
    assert meter.metrics(4)["statistical_utility"] == pytest.approx(4 * math.sqrt((27 + 1) / 4))


def test_pieces_make_one_step():
    whole, pieced = TrainingMeter(), TrainingMeter()
    whole.add_step([1, 3, 8], 3)
    pieced.add_step([1, 3], 2, is_complete=False)
    pieced.add_step([8], 1)
    assert pieced.steps == 1
    assert pieced.metrics(3) == pytest.approx(whole.metrics(3))


@pytest.mark.parametrize("steps", [1, 5, 1000])
def test_a_constant_loss_is_its_own_moving_loss(steps):
    meter = TrainingMeter()
    for _ in range(steps):
        meter.add_step(7, 2)
    assert meter.metrics(2)["moving_loss"] == pytest.approx(7)


def test_no_steps_give_no_metrics():
    assert TrainingMeter().metrics(5) == {}


@pytest.mark.parametrize("loss", [1e200, math.inf, math.nan])
def test_a_diverged_loss_raises_nothing(loss):
    meter = TrainingMeter()
    meter.add_step([loss, 1], 2)
    assert not math.isfinite(meter.metrics(2)["statistical_utility"])
