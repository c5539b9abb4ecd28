"""Each rule against values that were worked out by hand, through a real run and its checkpoints."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import flox
from flox.strategies import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedYogi, Flars, TrimmedMean
from flox.trainers import DeltaTrainer

OPTIMIZERS = [FedAvgM, FedAdam, FedYogi, FedAdagrad, Flars]


class Stepper(flox.Trainer):
    needs_data = False

    def initial_weights(self, seed):
        return {"x": np.zeros(()), "variance": np.zeros(1, np.float16), "batches": np.array(0)}

    def buffer_names(self):
        return {"variance"}

    def fit(self, weights, data, config):
        change = {1: 1, 2: -0.5}[config["round"]]
        return {
            "x": weights["x"] + change,
            "variance": weights["variance"] + change,
            "batches": weights["batches"] + 3,
        }


class Shifter(flox.Trainer):
    needs_data = fits_any_model = False

    def fit(self, weights, data, config):
        shifted = {name: w + np.array(config["shift"][name]) for name, w in weights.items()}
        return flox.Update(shifted, config["num_samples"])


# With D = 1 and then -0.5, m is 0.1 and then 0.04.
@pytest.mark.parametrize(
    ("strategy", "first", "second"),
    [
        (FedAvgM(0.1, 0.9), 0.1, 0.14),
        (FedAdam(0.1, 0.9, 0.99, 0.001), 0.09900505, 0.13460501),
        # v is 0.010001, and then 0.012501.
        (FedYogi(0.1, 0.9, 0.99, 0.001), 0.09900500, 0.13446352),
        # v is 1.000001, and then 1.250001.
        (FedAdagrad(0.1, 0.9, 0.001), 0.00999000, 0.01356452),
    ],
    ids=lambda value: type(value).__name__,
)
def test_two_steps_and_buffers_are_only_averaged(federate, strategy, first, second):
    controller = federate(Stepper(), strategy=strategy)
    assert controller.run(1).weights["x"] == pytest.approx(first, abs=1e-8)
    weights = controller.run(2).weights  # The moments come from the checkpoint.
    assert weights["x"] == pytest.approx(second, abs=1e-8)
    assert (weights["variance"].tolist(), weights["batches"].tolist()) == ([0.5], 6)


def test_yogi_lowers_v_by_a_fixed_amount_where_adam_decays_it():
    model, state = {"x": np.zeros(1)}, {"m/x": np.zeros(1), "v/x": np.full(1, 9.0)}
    for strategy, v in [(FedYogi(), 9 - 0.01 * 4), (FedAdam(), 0.99 * 9 + 0.01 * 4)]:
        assert strategy.step(model, {"x": np.full(1, 2.0)}, state)[1]["v/x"] == pytest.approx(v)


def test_flars_uses_the_mean_of_the_norms_not_the_norm_of_the_mean(federate):
    model = {"w": np.array([30.0, 40.0]), "zero": np.zeros(1), "capped": np.array([1e6])}
    configs = {
        "a": {"num_samples": 3, "shift": {"w": [2, 0], "zero": [1], "capped": [1]}},
        "b": {"num_samples": 1, "shift": {"w": [-4, 0], "zero": [1], "capped": [1]}},
    }
    controller = federate(Shifter(), configs, strategy=Flars(0.5), initial_weights=model)
    # For w: D = (0.5, 0), n = 2.5 and |x| = 50, so the ratio is 0.2.
    first = controller.run(1).weights
    assert first["w"] == pytest.approx([30.05, 40])
    assert (first["zero"].tolist(), first["capped"].tolist()) == ([0.5], [1e6 + 0.5])
    second = controller.run(2).weights
    assert second["w"][0] == pytest.approx(30.05 + 0.5 * 0.01 * np.hypot(30.05, 40) / 2.5 * 0.95)
    assert second["zero"] == pytest.approx([0.5 + 0.5 * 0.005 * 1.9])


@pytest.mark.parametrize("strategy", OPTIMIZERS)
def test_odd_tensors_keep_shape_and_dtype(federate, strategy):
    model = {
        "half": np.ones(3, np.float16),
        "brain": np.ones(2, ml_dtypes.bfloat16),
        "scalar": np.ones((), np.float32),
        "empty": np.ones((0, 2)),
    }
    options = {"strategy": strategy(aggregator=TrimmedMean()), "initial_weights": model}
    weights = federate(DeltaTrainer(), "abc", **options).run(3).weights
    assert [(w.dtype, w.shape) for w in weights.values()] == [
        (w.dtype, w.shape) for w in model.values()
    ]
    assert weights["scalar"] > 1


def test_a_step_that_overflows_keeps_the_last_good_model(federate, tmp_path):
    with pytest.raises(flox.FloxError, match=r"FedAdam made a model .* cannot be used.*infinity"):
        federate(DeltaTrainer(size=1), strategy=FedAdam(1e39)).run(1)
    assert flox.Run.open(tmp_path / "run").weights["values"].tolist() == [0]


def test_a_strategy_cannot_spoil_the_last_good_model(federate):
    class Careless(FedAvg):
        def step(self, model, aggregate, state):
            model["values"] += 1

    with pytest.raises(ValueError, match="read-only"):
        federate(DeltaTrainer(), strategy=Careless()).run(1)


class Echoing(DeltaTrainer):
    def fit(self, weights, data, config):
        update = super().fit(weights, data, config)
        update.extras = {"count": flox.current_task().extras["count"] * config["factor"] + 1}
        if config.get("spoil"):
            update.extras = {"count": np.array(config["spoil"], float)}
        return update


@dataclass(frozen=True)
class Counting(FedAvg):
    def config(self):
        return {"factor": 2}

    def extras(self, model, state, endpoint_count):
        return {"count": state.get("count", np.zeros(()))}

    def check_update(self, update, start):
        if shape := update.extras["count"].shape:
            raise ValueError(f"extras: tensor 'count' has shape {shape}")

    def observe(self, endpoint, update, start, state):
        state["count"] = update.extras["count"]


@pytest.mark.parametrize(
    ("spoil", "cause"), [([1, 2], "has shape"), (float("inf"), "is not finite")]
)
def test_extras_go_both_ways_and_are_checked(federate, spoil, cause):
    controller = federate(Echoing(), {"good": {}, "bad": {"spoil": spoil}}, strategy=Counting())
    with pytest.warns(flox.FloxWarning, match=f"'bad' .*rejected.*extras: tensor 'count' {cause}"):
        run = controller.run(3)
    assert list(run.weights) == ["values"]
    assert flox.CheckpointManager(run.path / "checkpoints").load().strategy_state["count"] == 7


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FedAdam(beta_1=1), "beta_1 must be a number of at least 0 and below 1"),
        (lambda: FedYogi(beta_2=-1), "beta_2"),
        (lambda: FedAdagrad(tau=0), "tau"),
        (lambda: FedAvgM(momentum="0.9"), "momentum .* the text"),
        (lambda: Flars(max_ratio=0), "max_ratio"),
        (lambda: FedAvg(aggregator=TrimmedMean), r"write TrimmedMean\(...\)"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(flox.FloxError, match=message):
        build()
