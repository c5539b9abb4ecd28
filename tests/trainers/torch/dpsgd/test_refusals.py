"""What DP-SGD cannot make private is refused, by `fit` and by `check_data` alike."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from flox.client.context import TaskContext
from flox.core.errors import DataError, FloxError, SettingsError
from flox.trainers import DPSGD, TorchTrainer
from tests.trainers.torch.dpsgd.steps import CLASSES, FEATURES, IDS, ROWS, X, Y, dense, fit, private

DATASET = data.TensorDataset(torch.tensor(X), torch.tensor(Y))


def assert_refused(trainer, rows, message, error=SettingsError):
    planned, task = [], TaskContext()
    task.plan_private_steps = planned.append
    with pytest.raises(error, match=message):
        fit(trainer, rows, task)
    assert not planned
    with pytest.raises(error, match=message):
        trainer.check_data(trainer.initial_weights(0), rows, {})


def before(layer):
    return lambda: nn.Sequential(layer(), dense())


class Highest(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("highest", torch.tensor(5.0), persistent=persistent)

    def forward(self, x):
        self.highest.clamp_(min=x.max())
        return x


class Carrying(nn.Module):
    last = 0

    def forward(self, x):
        self.last = x + self.last / 2
        return self.last


def instance_norm():
    norm = nn.InstanceNorm1d(1, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (1, FEATURES)), norm, nn.Flatten())


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (partial(nn.BatchNorm1d, FEATURES), "BatchNorm1d '0', which mixes the rows"),
        (lambda: nn.BatchNorm1d(FEATURES, track_running_stats=False).eval(), "BatchNorm1d '0'"),
        (instance_norm, "changes '0.1.running_mean'"),
        (partial(Highest, persistent=True), "changes '0.highest'"),
        (partial(Highest, persistent=False), "changes '0.highest'"),
        (Carrying, "keeps something from call to call"),
    ],
)
def test_layers_that_remember_or_mix_rows(layer, message):
    assert_refused(private(before(layer)), (X, Y), message)


def test_batch_norm_that_stays_at_the_endpoint_is_refused_too():
    trainer = private(before(partial(nn.BatchNorm1d, FEATURES)), private=[nn.BatchNorm1d])
    assert_refused(trainer, (X, Y), "mixes the rows")


def test_batch_norm_in_eval_mode_trains_and_keeps_its_statistics():
    _, change = fit(private(before(lambda: nn.BatchNorm1d(FEATURES).eval())), (X, Y))
    assert change["0.weight"].all()
    assert not change["0.running_mean"].any()


def test_an_embedding_that_rescales_the_rows_that_are_looked_up():
    trainer = private(partial(nn.EmbeddingBag, 7, CLASSES, max_norm=100.0))
    assert_refused(trainer, (IDS, Y), "changes 'weight'")


def test_a_buffer_that_only_real_rows_change_does_not_leave():
    class Late(Highest):
        def forward(self, x):
            return super().forward(x) if x.max() > 1 else x

    with pytest.raises(SettingsError, match=r"changes '0\.highest'"):
        fit(private(before(partial(Late, persistent=True))), (X * 10, Y))


@pytest.mark.parametrize("optimizer", [torch.optim.LBFGS, torch.optim.SparseAdam])
def test_optimizers(optimizer):
    assert_refused(private(optimizer_fn=optimizer), (X, Y), f"cannot use {optimizer.__name__}")


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(DATASET)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (Stream(), "IterableDataset"),
        (data.DataLoader(Stream()), "IterableDataset"),
        (data.DataLoader(DATASET, batch_sampler=[[0, 1]]), "batch_sampler"),
        (data.DataLoader(DATASET, sampler=data.WeightedRandomSampler(Y + 1, ROWS)), "Weighted"),
        (data.DataLoader(DATASET, sampler=data.RandomSampler(DATASET, True)), "RandomSampler"),
        (data.DataLoader(DATASET, sampler=data.SequentialSampler(range(3))), "SequentialSampler"),
        (data.DataLoader(DATASET, collate_fn=lambda rows: (object(), 1)), "this has a object"),
    ],
)
def test_data_whose_rows_cannot_be_drawn(rows, message):
    assert_refused(private(), rows, message, DataError)


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        (private(partial(nn.Linear, 9, CLASSES)), r"fails on made-up rows of float32\[1, 4\]"),
        (private(partial(nn.Linear, FEATURES, 1)), "cross-entropy needs a score for each class"),
        (private(loss_fn=nn.MSELoss), "compares outputs shaped"),
        (private(loss_fn=lambda outputs, y: outputs.detach().sum()), "has no gradient"),
    ],
)
def test_a_model_that_no_row_suits_is_not_trained_on_noise(trainer, message):
    assert_refused(trainer, (X, Y), message, FloxError)


def test_a_model_whose_gradients_cannot_be_taken_is_not_trained_on_noise():
    class Recomputed(nn.Linear):
        def forward(self, x):
            return checkpoint(torch.tanh, super().forward(x), use_reentrant=True)

    trainer = private(partial(Recomputed, FEATURES, CLASSES))
    assert_refused(trainer, (X, Y), "cannot take the gradient of a made-up row: .*use_reentrant")


def test_check_finds_a_label_that_training_would_leave_out():
    with pytest.raises(FloxError, match="outside the model's 3 classes"):
        private().check_data(private().initial_weights(0), (X, Y + 1), {})


def test_a_fault_of_the_machine_fails_the_task():
    class Unmounted(data.TensorDataset):
        def __getitem__(self, row):
            if row:
                raise OSError("the disk is gone")
            return super().__getitem__(row)

    with pytest.raises(OSError, match="the disk is gone"):
        fit(private(), Unmounted(*DATASET.tensors))


def test_only_the_trainers_own_fit_counts_as_private():
    class OwnFit(TorchTrainer):
        def fit(self, weights, data, config):
            return super().fit(weights, data, config)

    assert private(clip=2, noise=3).record_privacy == DPSGD(2, 3)
    assert TorchTrainer(dense).record_privacy is None
    with pytest.raises(SettingsError, match="OwnFit overrides fit"):
        private(kind=OwnFit)
    trainer = OwnFit(dense)
    trainer.privacy = DPSGD(1, 1)
    assert trainer.record_privacy is None
    assert_refused(trainer, (X, Y), "OwnFit overrides fit")


@pytest.mark.parametrize(
    ("privacy", "message"),
    [
        (True, "privacy must be a DPSGD"),
        ({"clip_norm": 1}, "missing a required argument: 'noise_multiplier'"),
        ({"clip_norm": 1, "noise_multiplier": 1, "epsilon": 3}, "'epsilon'. Its keys are"),
        ({"clip_norm": 1, "noise_multiplier": 0}, "noise_multiplier"),
    ],
)
def test_bad_settings(privacy, message):
    with pytest.raises(SettingsError, match=message):
        TorchTrainer(dense, privacy=privacy)
