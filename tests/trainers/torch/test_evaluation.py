"""An evaluation scores the model's own outputs, whatever its loss or its step does to them."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from flox.core.trainer import summary_of
from flox.trainers import TorchTrainer
from tests.trainers.contract import FEATURES, blobs

X, Y = blobs()
Y = (Y == 1).astype(np.int64)
ONE, TWO = partial(nn.Linear, FEATURES, 1), partial(nn.Linear, FEATURES, 2)


def scored(trainer, **config):
    """flox's scores, and the outputs of the model that it loads."""
    weights = trainer.initial_weights(0)
    result = trainer.evaluate(weights, (X, Y), {"threads": 1, **config})
    outputs = trainer.load_model(weights)(torch.tensor(X)).detach()
    return result.metrics | summary_of(trainer, result.counts or {}), outputs


class Noisy(TorchTrainer):
    def training_step(self, model, batch):
        x, y = batch
        return functional.cross_entropy(model(x + 5 * torch.randn_like(x)), y)


class Mixing(TorchTrainer):
    def training_step(self, model, batch):
        x, y = batch[0], functional.one_hot(batch[1], 2)
        return functional.cross_entropy(model((x + 3 * x.flip(0)) / 4), (y + 3 * y.flip(0)) / 4)


class Anchored(TorchTrainer):
    def fit(self, weights, data, config):
        self.anchor, self.rate = torch.tensor(weights["weight"]), 0.1
        return super().fit(weights, data, config)

    def make_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.rate)

    def training_step(self, model, batch):
        return super().training_step(model, batch) + (model.weight - self.anchor).square().sum()


def with_priors(outputs, targets):
    return functional.cross_entropy(outputs + torch.tensor([3.0, 0]), targets)


def with_margin(outputs, targets):
    return functional.cross_entropy(outputs - functional.one_hot(targets, 2), targets)


def binary_with_margin(outputs, targets):
    return functional.binary_cross_entropy_with_logits(outputs + 1 - 2 * targets, targets)


TRAINERS = {
    "priors": TorchTrainer(TWO, loss_fn=with_priors),
    "margin": TorchTrainer(TWO, loss_fn=with_margin),
    "binary margin": TorchTrainer(ONE, loss_fn=binary_with_margin),
    "noise": Noisy(TWO),
    "mixup": Mixing(TWO),
    "needs fit": Anchored(TWO),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_accuracy_f1_and_auc_are_those_of_the_loaded_model(name):
    scores, outputs = scored(TRAINERS[name], auc=True)
    logits = outputs[:, 0] if outputs.shape[1] == 1 else outputs[:, 1] - outputs[:, 0]
    assert scores["accuracy"] == pytest.approx(sklearn.accuracy_score(Y, logits > 0))
    assert scores["f1"] == pytest.approx(sklearn.f1_score(Y, logits > 0))
    assert scores["auc"] == pytest.approx(sklearn.roc_auc_score(Y, logits), abs=0.002)


@pytest.mark.parametrize("copies", [1, 2], ids=["tokens alone", "tokens as labels too"])
def test_a_step_that_shifts_its_tokens_has_the_perplexity_of_the_next_ones(copies):
    class Shifting(TorchTrainer):
        def training_step(self, model, batch):
            return functional.cross_entropy(model(batch[0][:, :-1]).mT, batch[0][:, 1:])

    tokens = torch.tensor(np.random.default_rng(0).integers(0, 5, (20, 9)))
    weights = (trainer := Shifting(partial(nn.Embedding, 5, 5))).initial_weights(0)
    result = trainer.evaluate(weights, TensorDataset(*[tokens] * copies), {"batch_size": 7})
    outputs = torch.tensor(weights["weight"])[tokens[:, :-1]]
    perplexity = functional.cross_entropy(outputs.mT, tokens[:, 1:]).exp().item()
    assert summary_of(trainer, result.counts)["perplexity"] == pytest.approx(perplexity)
    right = outputs.argmax(-1) == tokens[:, 1:]
    assert result.metrics["accuracy"] == pytest.approx(right.numpy().mean())


def test_a_step_that_adds_noise_may_have_one_hot_labels():
    weights = (trainer := Noisy(TWO)).initial_weights(0)
    accuracy = trainer.evaluate(weights, (X, np.eye(2)[Y]), {}).metrics["accuracy"]
    assert accuracy == pytest.approx(np.mean(scored(trainer)[1].argmax(1).numpy() == Y))


def test_a_step_that_only_works_in_training_leaves_the_loss_to_loss_fn():
    assert "loss" not in scored(Anchored(TWO))[0]
    scores, outputs = scored(Anchored(TWO, loss_fn=with_priors), batch_size=7)
    assert scores["loss"] == pytest.approx(with_priors(outputs, torch.tensor(Y)).item())


def test_an_evaluation_leaves_nothing_on_the_trainer():
    class Taught(TorchTrainer):
        def make_optimizer(self, model):
            self.teacher = copy.deepcopy(model)
            return super().make_optimizer(model)

        def training_step(self, model, batch):
            return (model(batch[0]) - self.teacher(batch[0]).detach() + 2).square().mean()

    assert scored(trainer := Taught(TWO))[0]["loss"] == pytest.approx(4)
    assert not hasattr(trainer, "teacher")
