"""DP-SGD's sample, noise and steps, as measured from its updates."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from flox.client.context import TaskContext
from flox.core.correction import Correction
from flox.core.errors import PolicyError
from flox.trainers import TorchTrainer
from flox.trainers.torch.dpsgd import randomness
from tests.trainers.torch.dpsgd.steps import ROWS, X, Y, assert_same, dense, fit, private


def summed(outputs, targets):
    return outputs.sum()


def linear(inputs, dtype=None):
    """With `summed`, a row's gradient is the row itself."""

    def build():
        model = nn.Linear(inputs, 1, bias=False, dtype=dtype)
        nn.init.zeros_(model.weight)
        return model

    return build


def recording(gradients, parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.register_step_pre_hook(lambda *_: gradients.append(parameters[0].grad.clone()))
    return optimizer


def each_step(x, clip, noise, **config):
    gradients = []
    optimizer_fn = partial(recording, gradients)
    trainer = private(linear(x.shape[1]), clip, noise, loss_fn=summed, optimizer_fn=optimizer_fn)
    update, _ = fit(trainer, (x, np.zeros(len(x))), **config)
    return update, torch.cat(gradients).numpy()


def test_every_step_has_fresh_noise_of_the_right_size_even_without_a_row():
    update, steps = each_step(np.zeros((50, 5000)), 0.5, 3.0, batch_size=1, local_steps=20)
    assert (update.steps, update.samples_count, len(steps)) == (20, 50, 20)
    np.testing.assert_allclose(steps.std(1), 1.5, rtol=0.07)
    assert stats.kstest(steps.ravel() / 1.5, "norm").pvalue > 1e-7
    assert np.abs(np.corrcoef(steps) - np.eye(20)).max() < 0.1


def test_each_row_is_drawn_on_its_own_and_the_divisor_is_the_expected_batch():
    _, steps = each_step(np.eye(40), 5.0, 1e-9, batch_size=10, local_steps=400)
    drawn = (10 * steps).round(4)
    assert set(np.unique(drawn)) == {0, 1}
    assert drawn.mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(drawn.mean(0), 0.25, atol=0.14)
    assert drawn.sum(1).var() == pytest.approx(40 * 0.25 * 0.75, rel=0.45)


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
def test_all_rows_have_the_same_chance(rate):
    drawn = np.zeros((4000, 100))
    for step in drawn:
        np.add.at(step, randomness.poisson_sample(100, rate), 1)
    assert drawn.max() == 1
    deviation = np.sqrt(rate * (1 - rate) / 4000)
    np.testing.assert_allclose(drawn.mean(0), rate, atol=7 * deviation)
    assert drawn.mean() == pytest.approx(rate, abs=0.6 * deviation)
    assert np.abs(np.corrcoef(drawn.T) - np.eye(100)).max() < 0.17


def with_dropout():
    return nn.Sequential(dense(), nn.Linear(3, 50), nn.Dropout(), nn.Linear(50, 3))


@pytest.mark.parametrize(
    ("trainer", "config"),
    [
        (private(noise=1.0), {}),
        (private(), {"batch_size": 6, "epochs": 4}),
        (private(with_dropout), {}),
    ],
    ids=["noise", "sample", "dropout"],
)
def test_one_seed_gives_two_results(trainer, config):
    before = torch.get_rng_state()
    first, second = (fit(trainer, (X, Y), **config)[1] for _ in range(2))
    assert max(np.abs(first[name] - second[name]).max() for name in first) > 1e-4
    assert torch.equal(before, torch.get_rng_state())


def test_the_generators_hold_more_than_a_seed_of_32_bits(monkeypatch):
    monkeypatch.setattr(randomness.secrets, "randbits", lambda bits: 7)
    draws = []
    for _ in range(2):
        with randomness.secretly_seeded(torch.device("cpu")):
            draws.append((random.random(), np.random.rand(), float(torch.rand((), dtype=float))))
            assert stats.kstest(torch.rand(5000), "uniform").pvalue > 1e-7
    assert [a == b for a, b in zip(*draws, strict=True)] == [True, False, False]


@pytest.mark.parametrize(
    ("dtype", "clip", "size"),
    [
        (torch.float32, 1e-30, 1e-25),
        (torch.float32, 1e-30, 1e15),
        (torch.float32, 1e-3, 1.0),
        (torch.float16, 1.0, 1000.0),
        (torch.bfloat16, 1.0, 1000.0),
    ],
)
def test_no_scale_gets_a_row_past_the_clip(dtype, clip, size):
    trainer = private(linear(10**5, dtype), clip, loss_fn=summed)
    _, change = fit(trainer, (np.full((1, 10**5), size), np.zeros(1)))
    norm = np.linalg.norm(change["weight"].astype(float)) / clip
    assert norm <= 1 + 4 * torch.finfo(dtype).eps
    assert norm > 0.99 or size < 1e-6


@pytest.mark.parametrize(
    ("config", "within_epochs", "steps", "rate"),
    [
        ({"batch_size": 5, "epochs": 2}, False, 6, 5 / ROWS),
        ({"batch_size": 5, "local_steps": 7}, False, 7, 5 / ROWS),
        ({"batch_size": 5, "local_steps": 7}, True, 3, 5 / ROWS),
        ({"batch_size": 99, "epochs": 2}, False, 2, 1.0),
    ],
)
def test_the_steps_are_announced_once_before_they_are_taken(config, within_epochs, steps, rate):
    events, task = [], TaskContext()
    task.plan_private_steps, task.within_epochs = events.append, within_epochs
    trainer = private(noise=1.5, optimizer_fn=partial(recording, events))
    update, _ = fit(trainer, (X, Y), task, **config)
    assert events[0] == (1.5, steps, rate)
    assert (len(events) - 1, update.steps, update.samples_count) == (steps, steps, ROWS)


def test_a_refusal_of_the_budget_comes_before_any_step():
    def refuse(steps):
        raise PolicyError("privacy", "spent")

    taken, task = [], TaskContext()
    task.plan_private_steps = refuse
    with pytest.raises(PolicyError):
        fit(private(optimizer_fn=partial(recording, taken)), (X, Y), task)
    assert not taken


def test_an_aborted_task_takes_no_step_on_a_part_of_its_sample():
    (abort := threading.Event()).set()
    update, change = fit(private(noise=1.0), (X, Y), TaskContext(abort=abort))
    assert update.steps == 0
    assert not any(array.any() for array in change.values())


def test_scaffold_is_told_only_the_noisy_gradient():
    trainer = private(noise=5.0)
    offsets = {name: np.full_like(w, 0.5) for name, w in trainer.initial_weights(0).items()}
    correction = Correction(offsets=offsets)
    _, change = fit(trainer, (X, Y), TaskContext(correction=correction), epochs=3)
    assert_same(change, {name: sum_ + 1.5 for name, sum_ in correction.gradient_sums.items()})


def test_fedprox_pulls_outside_the_clip():
    trainer, task = private(linear(3), 0.5, loss_fn=summed), TaskContext(correction=Correction(0.4))
    _, change = fit(trainer, (np.eye(3)[:1] * 9, np.zeros(1)), task, epochs=2)
    assert_same(change, {"weight": np.array([[0.5 + 0.5 - 0.4 * 0.5, 0, 0]])})


def test_private_tensors_are_clipped_with_the_rest():
    task, whole = TaskContext(), fit(private(clip=0.1), (X, Y))
    _, change = fit(private(clip=0.1, private=["2"]), (X, Y), task)
    assert list(change) == ["0.weight", "0.bias"]
    assert_same(change, whole[1])
    np.testing.assert_allclose(task.state["torch/2.bias"], whole[0].weights["2.bias"], atol=1e-6)


def test_there_is_a_loss_even_if_no_row_was_used():
    assert np.isnan(fit(private(), (X * np.nan, Y))[0].metrics["loss"])


def test_the_site_gets_the_loss_and_accuracy_of_the_rows_that_were_drawn():
    trainer = private()
    outputs = trainer.load_model(trainer.initial_weights(0))(torch.tensor(X)).detach()
    assert fit(trainer, (X, Y))[0].metrics == pytest.approx(
        {
            "loss": float(nn.functional.cross_entropy(outputs, torch.tensor(Y))),
            "accuracy": (outputs.argmax(1).numpy() == Y).mean(),
            "learning_rate": 1.0,
        }
    )


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_the_noise_of_a_users_own_opacus_optimizer_does_not_follow_the_seed():
    import opacus

    class Private(TorchTrainer):
        def make_optimizer(self, model):
            self.hooks = opacus.GradSampleModule(model)
            options = {"noise_multiplier": 3, "max_grad_norm": 1, "expected_batch_size": 1}
            return opacus.optimizers.DPOptimizer(torch.optim.SGD(model.parameters(), 1), **options)

    trainer, data = Private(lambda: torch.nn.Linear(1000, 4)), (np.ones((1, 1000)), np.zeros(1))
    start, before = trainer.initial_weights(0), torch.get_rng_state()
    first, second = (trainer.fit(start, data, {"seed": 7}).weights["weight"] for _ in "ab")
    assert (first - second).var() == pytest.approx(2 * 3**2, rel=0.15)
    assert torch.equal(torch.get_rng_state(), before)
