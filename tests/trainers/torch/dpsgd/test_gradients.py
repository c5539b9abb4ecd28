"""DP-SGD's step against a plain loop with one backward pass for each row."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from flox.trainers import TorchTrainer
from flox.trainers.torch.dpsgd import gradients
from tests.trainers.torch.dpsgd.steps import (
    CLASSES,
    FEATURES,
    IDS,
    ROWS,
    TOKENS,
    X,
    Y,
    assert_same,
    assert_step,
    dense,
    fit,
    plain_step,
    private,
)

WEIGHTS = torch.tensor([0.1, 1.0, 3.0])


@pytest.fixture(autouse=True, params=[5, 1], ids=["vmap", "loop"])
def physical_batch(request, monkeypatch):
    monkeypatch.setattr(gradients, "_MOST_ROWS", request.param)
    return request.param


def entropy(model, x, y):
    return functional.cross_entropy(model(x), y)


def weighted(model, x, y):
    return WEIGHTS[y].sum() * entropy(model, x, y)


@pytest.mark.parametrize("clip", [0.1, 1.3, 100])
def test_each_row_is_clipped(clip):
    assert_step(private(clip=clip), (X, Y), entropy)


def test_a_plain_model_is_run_on_whole_physical_batches(physical_batch):
    calls = []

    def counted():
        model = dense()
        model.register_forward_hook(lambda *_: calls.append(1))
        return model

    fit(private(counted), (X, Y))
    few, _ = len(calls), calls.clear()
    fit(private(counted), (np.tile(X, (6, 1)), np.tile(Y, 6)))
    assert len(calls) - few == 5 * ROWS // physical_batch


def test_the_step_is_that_of_opacus():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    trainer = private(clip=1.3)
    model = trainer.load_model(trainer.initial_weights(0)).train()
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters()),
        noise_multiplier=0,
        max_grad_norm=1.3,
        expected_batch_size=ROWS,
    )
    entropy(
        GradSampleModule(model), torch.tensor(X, requires_grad=True), torch.tensor(Y)
    ).backward()
    optimizer.step()
    assert_same(fit(trainer, (X, Y))[1], {n: p.grad.numpy() for n, p in model.named_parameters()})


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CrossEntropyLoss(WEIGHTS),
        nn.CrossEntropyLoss(WEIGHTS, reduction="sum"),
        nn.CrossEntropyLoss(WEIGHTS, reduction="none"),
        partial(functional.cross_entropy, weight=WEIGHTS),
        lambda outputs, y: functional.nll_loss(outputs.log_softmax(1), y, WEIGHTS),
    ],
)
def test_class_weights_do_not_cancel_out(loss_fn):
    assert_step(private(clip=2, loss_fn=loss_fn), (X, Y), weighted)


def test_one_hot_and_float_labels():
    expected = fit(private(), (X, Y))[1]
    for labels in (np.eye(CLASSES)[Y], np.eye(CLASSES, dtype=int)[Y], Y[:, None] * 1.0):
        assert_same(fit(private(), (X, labels))[1], expected)


@pytest.mark.parametrize("loss_fn", [nn.MSELoss, nn.BCEWithLogitsLoss])
def test_targets_get_the_shape_and_dtype_of_the_outputs(loss_fn):
    trainer = private(partial(nn.Linear, FEATURES, 1), loss_fn=loss_fn)
    assert_step(trainer, (X, Y % 2), lambda model, x, y: loss_fn()(model(x)[0], y.float()))


class TiedTagger(nn.Module):
    """Uses its embedding outside of any layer, has a frozen layer, and one that is never called."""

    def __init__(self, **options):
        super().__init__()
        self.words = nn.Embedding(TOKENS, 4, **options)
        self.places = nn.Embedding(5, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.down, self.up = nn.Linear(4, 1, bias=False), nn.Linear(1, 4, bias=False)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(4, TOKENS)
        self.head.weight = self.words.weight

    def forward(self, ids):
        hidden = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        hidden = self.frozen(hidden) + self.up(self.down(hidden))
        return self.head(hidden) + hidden.tanh() @ self.words.weight.T


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"sparse": True}])
@pytest.mark.parametrize("ignored", [-100, 0])
def test_tokens_with_tied_frozen_and_unused_layers(options, ignored):
    labels = np.where(IDS < 3, ignored, IDS[::-1])
    labels[4] = ignored
    loss_fn = nn.CrossEntropyLoss(ignore_index=ignored)
    trainer = private(partial(TiedTagger, **options), 9, loss_fn=loss_fn, share_frozen=False)
    rows = np.flatnonzero((labels != ignored).any(1))
    assert_step(trainer, (IDS, labels), lambda model, x, y: loss_fn(model(x)[0], y[0]), rows)


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0) / 2)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = dense(), dense()

    def forward(self, x):
        return self.left(x) if x.sum() > 0 else self.right(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4)
        self.attention = nn.TransformerEncoderLayer(4, 2, 4, dropout=0)
        self.head = nn.Linear(4, CLASSES)

    def forward(self, x):
        return self.head(self.attention(self.lstm(x.T[..., None])[0])[-1])


class Listed(nn.Linear):
    """Reaches a parameter by a way that `functional_call` does not see."""

    def __init__(self):
        super().__init__(FEATURES, CLASSES)
        self.kept = [self.bias]

    def forward(self, x):
        return x @ self.weight.T + self.kept[0]


@pytest.mark.parametrize(
    "model_fn", [partial(Centred, FEATURES, CLASSES), Branching, Recurrent, Listed]
)
def test_any_model_sees_one_row_at_a_time(model_fn):
    assert_step(private(model_fn), (X, Y), entropy)


def test_a_layer_that_merges_its_weights_for_evaluation_is_not_merged():
    class Merging(nn.Linear):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(mode)

    calls = []
    fit(private(partial(Merging, FEATURES, CLASSES)), (X, Y))
    assert calls == [True]


def test_a_hugging_face_decoder_with_its_own_loss():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": TOKENS, "n_positions": 5, "n_embd": 4, "n_layer": 1, "n_head": 1}
    rest = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id"], 0)
    trainer = private(lambda: GPT2LMHeadModel(GPT2Config(**sizes, **rest, eos_token_id=0)))
    labels = np.where(np.arange(5) < 2 + Y[:, None], IDS, -100)
    pairs = list(zip(torch.tensor(IDS)[:, None], torch.tensor(labels)[:, None], strict=True))
    expected = plain_step(trainer, lambda model: (model(x, labels=y).loss for x, y in pairs), ROWS)
    assert_same(fit(trainer, {"input_ids": IDS, "labels": labels})[1], expected)


class Penalized(TorchTrainer):
    def training_step(self, model, batch):
        return super().training_step(model, batch) + model[0].weight.abs().sum() / 10


class Backward(TorchTrainer):
    def training_step(self, model, batch):
        (1000 * entropy(model, *batch)).backward()
        return entropy(model, *batch)


class Doubled(TorchTrainer):
    def forward(self, model, batch):
        return model(2 * batch[0]), batch[1]


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (Penalized, lambda model, x, y: entropy(model, x, y) + model[0].weight.abs().sum() / 10),
        (Backward, entropy),
        (Doubled, lambda model, x, y: entropy(model, 2 * x, y)),
    ],
)
def test_overridden_methods(kind, loss):
    assert_step(private(kind=kind), (X, Y), loss)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_class_weights_also_count_in_a_step_that_calls_the_trainers_own(reduction):
    class Passing(TorchTrainer):
        def training_step(self, model, batch):
            return super().training_step(model, batch)

    loss_fn = nn.CrossEntropyLoss(WEIGHTS, reduction=reduction)
    assert_step(private(clip=2, kind=Passing, loss_fn=loss_fn), (X, Y), weighted)


def test_a_dataset_and_a_loader_give_the_step_of_arrays():
    rows, expected = TensorDataset(torch.tensor(X), torch.tensor(Y)), fit(private(), (X, Y))[1]
    assert_same(fit(private(), rows)[1], expected)
    loader = DataLoader(rows, ROWS, shuffle=True)
    assert_same(fit(private(), loader, batch_size=None)[1], expected)


def test_a_row_is_not_padded_to_the_length_of_another():
    class Pooled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).mean(1)

    def padded(rows):
        ids, labels = zip(*rows, strict=True)
        return nn.utils.rnn.pad_sequence(ids, batch_first=True), torch.stack(labels)

    rows = [(torch.tensor(ids[: 1 + y]), torch.tensor(y)) for ids, y in zip(IDS, Y, strict=True)]
    trainer = private(partial(Pooled, TOKENS, CLASSES))
    expected = plain_step(trainer, lambda m: (entropy(m, x[None], y[None]) for x, y in rows), ROWS)
    assert_same(fit(trainer, DataLoader(rows, 4, collate_fn=padded))[1], expected)


# A faulty row adds nothing, and changes nothing else.


def spoiled(array, row, value):
    array = array.astype(np.result_type(array, value))
    array[row] = value
    return array


def others(row):
    return [other for other in range(ROWS) if other != row]


@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize("value", [np.nan, np.inf, np.float32(3e38)])
def test_a_row_that_is_not_finite(row, value, capsys):
    trainer = private(
        partial(nn.Linear, FEATURES, CLASSES), loss_fn=lambda out, y: out.pow(2).sum()
    )
    x = spoiled(X, row, value).astype(np.float32)
    assert_step(trainer, (x, Y), lambda model, x, y: model(x).pow(2).sum(), others(row))
    assert "left out 1 of the 12 rows" in capsys.readouterr().err


def test_a_finite_loss_whose_gradient_is_not():
    def root(outputs, y):
        return outputs.abs().sum().sqrt()

    trainer = private(partial(nn.Linear, FEATURES, CLASSES, bias=False), loss_fn=root)
    data = spoiled(X, 3, np.float32(0)), Y
    assert_step(trainer, data, lambda model, x, y: root(model(x), y), others(3))


@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize("label", [CLASSES, -1, 0.5, np.nan])
def test_a_label_that_is_no_class(row, label):
    data = X, spoiled(Y, row, label)
    assert_step(private(), data, lambda model, x, y: entropy(model, x, y.long()), others(row))


def test_a_token_outside_the_embedding():
    def loss(model, x, y):
        return functional.cross_entropy(model(x)[0], y[0])

    assert_step(private(TiedTagger), (spoiled(IDS, 0, TOKENS), IDS), loss, others(0))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda out, y: functional.binary_cross_entropy(out[:, 0].sigmoid(), (y > 0).float()),
        lambda out, y: out.gather(1, y[:, None].long()).sum(),
    ],
)
def test_a_row_on_which_the_loss_raises(loss_fn):
    data = spoiled(X, 6, np.float32(np.nan)), spoiled(Y, 6, 99)
    assert_step(private(loss_fn=loss_fn), data, lambda m, x, y: loss_fn(m(x), y), others(6))


def test_a_nan_stays_in_its_row_of_a_convolution():
    def cnn():
        layers = nn.Conv2d(1, 4, 2), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(4, CLASSES)
        return nn.Sequential(*layers)

    images = spoiled(X, 2, np.float32(np.nan)).reshape(ROWS, 1, 2, 2)
    assert_step(private(cnn), (images, Y), entropy, others(2))
