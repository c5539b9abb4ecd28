"""Each output meets its own target, however the loss or the metric is written."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import flox
from flox.trainers import TorchTrainer

X = np.random.default_rng(0).normal(size=(33, 1)).astype(np.float32)  # The last batch has one row.
Y = 2 * X[:, 0]
LINE = partial(nn.Linear, 1, 1)


def fit(trainer, data, **config):
    return trainer.fit(trainer.initial_weights(0), data, {"threads": 1, **config})


def evaluate(trainer, data, weights=None, **config):
    return trainer.evaluate(weights or trainer.initial_weights(0), data, {"threads": 1, **config})


class Squares(nn.MSELoss):
    def forward(self, outputs, targets):
        return (outputs - targets).square().mean()


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


class WithOwnLoss(nn.Linear):
    def forward(self, x, labels):
        outputs = super().forward(x)
        return {"logits": outputs, "loss": (outputs - labels).square().mean()}


class Stepping(TorchTrainer):
    def training_step(self, model, batch):
        x, y = batch
        return functional.mse_loss(model(x), y)


class SteppingByHand(TorchTrainer):
    def training_step(self, model, batch):
        x, y = batch.values() if isinstance(batch, dict) else batch
        return (model(x) - y).square().mean()


REGRESSIONS = {
    "lambda": TorchTrainer(LINE, loss_fn=lambda o, t: ((o - t) ** 2).mean()),
    "each row": TorchTrainer(LINE, loss_fn=lambda o, t: (o - t) ** 2),
    "subclass": TorchTrainer(LINE, loss_fn=Squares),
    "partial": TorchTrainer(LINE, loss_fn=partial(functional.mse_loss, reduction="mean")),
    "squeezes": TorchTrainer(LINE, loss_fn=lambda o, t: functional.mse_loss(o.squeeze(-1), t)),
    "indexes": TorchTrainer(LINE, loss_fn=lambda o, t: ((o[:, 0] - t) ** 2).mean()),
    "unsqueezes": TorchTrainer(LINE, loss_fn=lambda o, t: ((o - t[:, None]) ** 2).mean()),
    "flat model": TorchTrainer(partial(Squeezing, 1, 1), loss_fn=Squares),
    "own loss": TorchTrainer(partial(WithOwnLoss, 1, 1)),
    "step": Stepping(LINE),
    "step by hand": SteppingByHand(LINE),
}


@pytest.mark.parametrize("y", [Y, Y[:, None]], ids=["flat", "column"])
@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_line_is_found_however_the_loss_is_written(name, y):
    trainer = REGRESSIONS[name]
    start = trainer.initial_weights(0)
    errors = X[:, 0] * start["weight"].item() + start["bias"].item() - Y
    assert evaluate(trainer, (X, y)).metrics == pytest.approx({"loss": np.mean(errors**2)})
    assert fit(trainer, (X, y), epochs=30).weights["weight"] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("y", [Y, Y[:, None]], ids=["flat", "column"])
@pytest.mark.parametrize(
    "errors",
    [
        lambda o, t: (o - t).abs(),
        lambda o, t: (o.squeeze() - t).abs(),
        lambda o, t: np.abs(o.numpy() - t.numpy()),
        lambda o, t: np.abs(o.numpy().ravel() - t.numpy()),
    ],
)
def test_metrics_and_counts_see_each_output_with_its_own_target(errors, y):
    trainer = TorchTrainer(
        LINE,
        loss_fn=nn.MSELoss,
        metrics_fn=lambda o, t: {"mae": errors(o, t).mean()},
        counts_fn=lambda o, t: {"error": errors(o, t).sum()},
    )
    weights = {"weight": np.float32([[2.5]]), "bias": np.float32([0])}
    scores = evaluate(trainer, (X, y), weights)
    assert scores.metrics["mae"] == pytest.approx(np.abs(X / 2).mean())
    assert trainer.summarize(scores.counts) == pytest.approx({"error": np.abs(X / 2).sum()})


def cox(risks, times):
    risks = risks.reshape(-1)[times.argsort(descending=True)]
    return (risks.logcumsumexp(0) - risks).mean()


def ranking(outputs, targets):
    outputs = outputs[:, 0]
    return ((outputs[:, None] - outputs).sigmoid() * (targets[:, None] < targets)).mean()


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("loss_fn", [cox, ranking])
def test_a_loss_that_orders_the_targets_gets_them_as_it_expects(loss_fn, batch_size):
    trainer = TorchTrainer(LINE, loss_fn=loss_fn)
    outputs = trainer.load_model(trainer.initial_weights(0))(torch.tensor(X))
    expected = loss_fn(outputs, torch.tensor(Y)).item()
    scores = evaluate(trainer, (X, Y), batch_size=batch_size)
    assert scores.metrics["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("y", [Y[:, None], Y], ids=["column", "flat"])
@pytest.mark.parametrize("batch_size", [1, 3, 32])
@pytest.mark.parametrize(
    "trainer",
    [
        TorchTrainer(partial(nn.Linear, 1, 3), loss_fn=nn.MSELoss),
        TorchTrainer(partial(nn.Linear, 1, 3), loss_fn=lambda o, t: (o - t).abs().mean()),
        Stepping(partial(nn.Linear, 1, 3)),
        SteppingByHand(partial(nn.Linear, 1, 3)),
    ],
    ids=["built in", "lambda", "step", "step by hand"],
)
def test_one_target_for_three_outputs_is_refused(trainer, batch_size, y):
    with pytest.raises(flox.FloxError, match="meet targets that are not its own"):
        fit(trainer, (X, y), batch_size=batch_size)


def test_one_target_for_three_outputs_is_refused_in_a_models_own_loss():
    with pytest.raises(flox.FloxError, match="the model's loss compares outputs shaped"):
        fit(TorchTrainer(partial(WithOwnLoss, 1, 3)), (X, Y[:, None]))


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: (o - t).square().mean(),
        functional.mse_loss,
        lambda o, t: (functional.mse_loss(o, t) + (o[:, 0] - t).square().mean()) / 2,
    ],
)
def test_targets_that_have_no_one_right_shape_are_aligned_where_they_are_used(loss):
    class ByName(TorchTrainer):
        def training_step(self, model, batch):
            return loss(model(batch["input"]), batch["dose"])

    by_name = TorchTrainer(LINE, loss_fn=lambda o, t: loss(o, t["dose"]))
    for trainer, data in (
        (ByName(LINE), {"input": X, "dose": Y}),
        (by_name, [(x, {"dose": y}) for x, y in zip(X, Y, strict=True)]),
        (TorchTrainer(LINE, loss_fn=lambda o, t: loss(o, t[:, 1])), (X, np.stack([-Y, Y], 1))),
    ):
        assert fit(trainer, data, epochs=30).weights["weight"] == pytest.approx(2, abs=0.01)


def test_a_layer_may_be_as_wide_as_the_batch_is_long():
    class Spreading(nn.Linear):
        def forward(self, x):
            return super().forward(x * self.weight[0])

    assert fit(SteppingByHand(partial(Spreading, 32, 1)), (X, Y)).steps == 2


def test_the_site_with_too_few_targets_is_left_out_and_named(sites):
    trainer, three = TorchTrainer(partial(nn.Linear, 1, 3), loss_fn=nn.MSELoss), np.tile(X, 3)
    data = {"a": (X, three), "b": (X, three), "short": (X, Y[:, None])}
    with pytest.warns(flox.FloxWarning):
        run = sites(trainer, data).run(1, progress=False)
    assert run.rounds[0]["participants"] == 2
    failed = next(task for task in run.tasks if task["status"] != "ok")
    assert failed["endpoint"] == "short"
    assert "y_train.npy" in failed["error"]


def test_one_target_may_be_expanded_on_purpose():
    def loss_fn(outputs, targets):
        return (outputs - targets.expand_as(outputs)).square().mean()

    trainer = TorchTrainer(partial(nn.Linear, 1, 3), loss_fn=loss_fn)
    weight = fit(trainer, (X, Y[:, None]), epochs=30, learning_rate=0.3).weights["weight"]
    assert weight.ravel() == pytest.approx([2, 2, 2], abs=0.01)


class Weighted(nn.BCEWithLogitsLoss):
    pass


BINARY = [
    nn.BCEWithLogitsLoss,
    Weighted(pos_weight=torch.tensor(2.0)),
    partial(functional.binary_cross_entropy_with_logits, reduction="sum"),
    lambda o, t: functional.binary_cross_entropy(o.sigmoid().squeeze(1), t.float()),
    lambda o, t: functional.binary_cross_entropy_with_logits(o, t, reduction="none").mean(),
    lambda o, t: functional.binary_cross_entropy_with_logits(o.squeeze(), t.float()),
]


@pytest.mark.parametrize("loss_fn", BINARY)
def test_binary_labels_are_0_and_1(loss_fn):
    trainer, labels = TorchTrainer(LINE, loss_fn=loss_fn), (Y > 0.5).astype(int)
    weights = {"weight": np.float32([[1]]), "bias": np.float32([0])}
    accuracy = evaluate(trainer, (X, labels), weights).metrics["accuracy"]
    assert accuracy == pytest.approx(np.mean((Y > 0) == labels))
    for wrong in (labels + 1, 2 * labels - 1):
        for action in (fit, evaluate):
            with pytest.raises(flox.FloxError, match="a label is outside 0 to 1"):
                action(trainer, (X, wrong))


def of_probabilities(p, t):
    return -(t * (p + 1e-7).log() + (1 - t) * (1 - p + 1e-7).log()).mean()


@pytest.mark.parametrize(
    ("last", "loss_fn"),
    [
        ([nn.Sigmoid()], of_probabilities),
        ([], lambda o, t: of_probabilities(o.sigmoid(), t)),
        ([], lambda o, t: functional.softplus(o) - o * t),
        ([], nn.MultiLabelSoftMarginLoss),
    ],
)
def test_a_binary_loss_that_is_written_out_needs_0_and_1_too(last, loss_fn):
    trainer = TorchTrainer(lambda: nn.Sequential(LINE(), *last), loss_fn=loss_fn)
    labels = (Y > 0).astype(int)[:, None]
    assert fit(trainer, (X, labels)).metrics["loss"] > 0
    for wrong in (labels + 1, 2 * labels - 1):
        for action in (fit, evaluate):
            with pytest.raises(flox.FloxError, match="a label is outside 0 to 1"):
                action(trainer, (X, wrong))


def test_masks_of_0_and_255_are_refused_under_a_dice_loss():
    def dice(outputs, targets):
        shares = outputs.sigmoid()
        return 1 - (2 * (shares * targets).sum() + 1e-6) / (shares.sum() + targets.sum() + 1e-6)

    with pytest.raises(flox.FloxError, match=r"a label is outside 0 to 1.*it is 255"):
        fit(TorchTrainer(LINE, loss_fn=dice), (X, np.uint8(255) * (Y > 0)))


@pytest.mark.parametrize(
    ("loss_fn", "y"),
    [
        (lambda o, t: (1 - o * t).relu().mean(), np.sign(Y)),
        (lambda o, t: (o.exp() - o * t).mean(), np.abs(Y).round()),
        (lambda o, t: (o * o / 2 - o * t).mean(), Y),
        (lambda o, t: of_probabilities(o.sigmoid(), t - 1), 1.0 + (Y > 0)),
    ],
    ids=["hinge", "poisson", "gauss", "renumbering"],
)
def test_other_losses_take_labels_outside_0_to_1(loss_fn, y):
    trainer = TorchTrainer(LINE, loss_fn=loss_fn)
    outputs = trainer.load_model(trainer.initial_weights(0))(torch.tensor(X))[:, 0]
    expected = loss_fn(outputs, torch.tensor(y)).item()
    assert evaluate(trainer, (X, y)).metrics["loss"] == pytest.approx(expected, rel=1e-5)


def test_binary_labels_that_the_loss_masks_out_are_not_refused():
    def loss_fn(outputs, targets):
        each = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return each[targets >= 0].mean()

    trainer, labels = TorchTrainer(LINE, loss_fn=loss_fn), np.where(X[:, 0] < -1, -1, Y > 0)
    weights = fit(trainer, (X, labels), epochs=5, learning_rate=1, batch_size=33).weights
    outputs = (X * weights["weight"] + weights["bias"])[labels >= 0, 0]
    scores = evaluate(trainer, (X, labels), weights, batch_size=5).metrics
    assert scores["accuracy"] == pytest.approx(np.mean((outputs > 0) == labels[labels >= 0]))
    assert scores["loss"] == pytest.approx(
        np.mean(np.logaddexp(0, outputs) - outputs * labels[labels >= 0])
    )


def test_accuracy_follows_a_loss_that_renumbers_the_labels():
    def from_one(outputs, targets):
        return functional.cross_entropy(outputs, targets - 1)

    trainer = TorchTrainer(partial(nn.Linear, 1, 2), loss_fn=from_one)
    weights = {"weight": np.float32([[-1], [1]]), "bias": np.float32([0, 0])}
    assert evaluate(trainer, (X, 1 + (Y > 0)), weights).metrics["accuracy"] == 1
    with pytest.raises(flox.FloxError, match="a label is outside the model's 2 classes"):
        fit(trainer, (X, 2 + (Y > 0)))


def test_counts_that_only_look_like_labels_have_no_accuracy():
    def gaussian(outputs, targets):
        return ((outputs[:, 0] - targets).square() / outputs[:, 1].exp() + outputs[:, 1]).mean()

    trainer = TorchTrainer(partial(nn.Linear, 1, 2), loss_fn=gaussian)
    scores = evaluate(trainer, (X, np.arange(len(X)) % 5))
    assert (list(scores.metrics), scores.counts) == (["loss"], None)
