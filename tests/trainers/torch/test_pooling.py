"""No score depends on the batch size, or on how the rows are dealt to endpoints."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn
from torch import nn
from torch.nn import functional

import flox
from flox.core.trainer import summary_of
from flox.trainers import TorchTrainer
from tests.trainers.contract import CLASSES, FEATURES, ROWS, blobs
from tests.trainers.torch.test_losses import IDS, LABELLED, TAGS, VOCABULARY, language_model

X, Y = blobs()
WEIGHTS = torch.tensor([1.0, 5, 0.2])
DENSE, SINGLE = partial(nn.Linear, FEATURES, CLASSES), partial(nn.Linear, FEATURES, 1)
TAGGER = partial(nn.Embedding, VOCABULARY, CLASSES)


def pooled(trainer, parts, results):
    """Each mean weighted by its denominator, and the metrics of the summed counts."""
    sums, denominators, counts = Counter(), Counter(), Counter()
    for result in results:
        counts.update(result.counts or {})
        for name, mean in result.metrics.items():
            denominator = result.denominators.get(name, result.samples_count)
            sums.update({name: mean * denominator})
            denominators.update({name: denominator})
    assert sum(result.samples_count for result in results) == sum(map(len, parts))
    return {name: sums[name] / denominators[name] for name in sums} | summary_of(trainer, counts)


def dealt(trainer, data, *, training=False, **config):
    """The scores for several seeded deals. Sorting makes each endpoint's rows alike."""
    (x, y), rng, weights = data, np.random.default_rng(0), trainer.initial_weights(0)
    by_label = np.argsort(y.reshape(len(y), -1).sum(1), kind="stable")
    deals = [[np.arange(len(y))], np.split(rng.permutation(len(y)), [1, 20])]
    for parts in (*deals, np.split(by_label, [9, 15, len(y) - 7])):
        results = []
        for rows in parts:
            options = {"batch_size": int(rng.choice([1, 3, 7, 64])), "threads": 1, **config}
            if not training:
                results.append(trainer.evaluate(weights, (x[rows], y[rows]), options))
            elif (y[rows] > 0).any():
                results.append(trainer.fit(weights, (x[rows], y[rows]), options))
        yield pooled(trainer, parts, results)


def outputs_of(trainer, x):
    return trainer.load_model(trainer.initial_weights(0))(torch.tensor(x)).detach()


def flat_loss(outputs, targets, **options):
    return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten(), **options)


def masked(outputs, targets):
    return flat_loss(outputs, targets, reduction="none").sum() / (targets != -100).sum()


def by_hand(outputs, targets):
    labelled = targets >= 0
    return -outputs.log_softmax(-1)[labelled].gather(1, targets[labelled][:, None]).mean()


class Scaled(nn.CrossEntropyLoss):
    def forward(self, outputs, targets):
        return 2 * super().forward(outputs, targets)


def weighted(outputs, targets):
    return flat_loss(outputs, targets, weight=WEIGHTS)


def weighted_by_hand(outputs, targets):
    each = functional.cross_entropy(outputs, targets, reduction="none")
    return (each * WEIGHTS[targets]).sum() / WEIGHTS[targets].sum()


def mean_square(outputs, targets):
    return (outputs[:, 0] - targets).square().mean()


#: The model, its data, the loss_fn, and the loss of all the rows at once.
LOSSES = {
    "tokens": (TAGGER, (IDS, TAGS), None, flat_loss),
    "tokens, lambda": (TAGGER, (IDS, TAGS), flat_loss, flat_loss),
    "tokens, masked": (TAGGER, (IDS, TAGS), masked, flat_loss),
    "tokens, by hand": (TAGGER, (IDS, TAGS), by_hand, flat_loss),
    "tokens, summed": (TAGGER, (IDS, TAGS), lambda o, t: flat_loss(o, t, reduction="sum"), masked),
    "padding of 0": (
        TAGGER,
        (IDS, TAGS.clip(0)),
        partial(functional.cross_entropy, ignore_index=0),
        partial(flat_loss, ignore_index=0),
    ),
    "weights": (DENSE, (X, Y), nn.CrossEntropyLoss(WEIGHTS), weighted),
    "weights, partial": (
        DENSE,
        (X, Y),
        partial(functional.cross_entropy, weight=WEIGHTS),
        weighted,
    ),
    "weights, subclass": (DENSE, (X, Y), Scaled(WEIGHTS), lambda o, t: 2 * weighted(o, t)),
    "weights, by hand": (DENSE, (X, Y), weighted_by_hand, weighted),
    "sum, partial": (SINGLE, (X, Y), partial(functional.mse_loss, reduction="sum"), mean_square),
    "sum, by hand": (SINGLE, (X, Y), lambda o, t: (o - t).square().sum(), mean_square),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_that_of_all_the_rows(name):
    model_fn, (x, y), loss_fn, plain = LOSSES[name]
    trainer = TorchTrainer(model_fn, loss_fn=loss_fn)
    outputs = outputs_of(trainer, x)
    expected = {"loss": plain(outputs, torch.tensor(y)).item()}
    if model_fn is not SINGLE:
        counted = y > 0 if name == "padding of 0" else y >= 0
        predicted = outputs.argmax(-1).numpy()[counted]
        expected["accuracy"] = np.mean(predicted == y[counted])
        expected["f1"] = sklearn.f1_score(y[counted], predicted, average="macro")
    for scores in dealt(trainer, (x, y)):
        assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["tokens", "tokens, by hand", "weights, subclass", "sum, by hand"])
def test_the_training_loss_is_that_of_all_the_rows(name):
    model_fn, (x, y), loss_fn, plain = LOSSES[name]
    trainer, rows = TorchTrainer(model_fn, loss_fn=loss_fn), y.reshape(ROWS, -1).max(1) > 0
    expected = plain(outputs_of(trainer, x[rows]), torch.tensor(y[rows])).item()
    for scores in dealt(trainer, (x[rows], y[rows]), training=True, learning_rate=0):
        assert scores["loss"] == pytest.approx(expected, rel=1e-5)


def of_tokens(outputs, targets):
    right = outputs.argmax(-1) == targets
    return {
        "by_token": right[targets != -100].float().mean(),
        "by_row": (right | (targets == -100)).all(1).float().mean(),
    }


def test_a_metric_may_be_a_mean_over_rows_or_over_tokens():
    trainer = TorchTrainer(TAGGER, metrics_fn=of_tokens)
    expected = of_tokens(outputs_of(trainer, IDS), torch.tensor(TAGS))
    for scores in dealt(trainer, (IDS, TAGS)):
        for name, value in expected.items():
            assert scores[name] == pytest.approx(value.item())


def of_some_rows(outputs, targets):
    errors, chosen = (outputs[:, 0] - targets).abs(), outputs[:, 0] > 0
    return {
        "selected": errors[targets == 2].mean().item(),
        "masked": 100 * (errors * chosen).sum() / (chosen.sum() + 1e-9),
        "weighted": float((errors * (targets + 1)).sum() / (targets + 1).sum()),
        "guarded": errors[targets < 2].sum() / (targets < 2).sum().clamp(min=1),
        "library": functional.l1_loss(outputs[chosen, 0], targets[chosen].float()),
        "by_column": outputs.abs().mean(0).mean(),
    }


def test_a_metric_may_be_a_mean_over_some_rows_or_over_weights():
    trainer = TorchTrainer(DENSE, metrics_fn=of_some_rows)
    expected = of_some_rows(outputs_of(trainer, X), torch.tensor(Y))
    for scores in dealt(trainer, (X, Y)):
        for name, value in expected.items():
            assert scores[name] == pytest.approx(float(value), rel=1e-5)


def test_a_step_may_take_its_mask_from_the_batch():
    class Masking(TorchTrainer):
        def training_step(self, model, batch):
            ids, values = batch
            mask = ids % 3 == 1
            return ((model(ids)[..., 0] - values).square() * mask).sum() / (mask.sum() + 1e-9)

    trainer, values = Masking(TAGGER), np.float32(IDS + 5 * (np.arange(ROWS)[:, None] < 9))
    errors = outputs_of(trainer, IDS)[..., 0].numpy() - values
    expected = np.mean(errors[IDS % 3 == 1] ** 2)
    for training in (False, True):
        for scores in dealt(trainer, (IDS, values), training=training, learning_rate=0):
            assert scores["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_model_may_give_one_row_for_each_token():
    trainer = TorchTrainer(
        lambda: nn.Sequential(TAGGER(), nn.Flatten(0, 1)),
        metrics_fn=lambda o, t: {"right": of_tokens(o[None], t.view(1, -1))["by_token"]},
    )
    right = outputs_of(trainer, IDS).argmax(1).numpy() == TAGS.ravel()
    for scores in dealt(trainer, (IDS, TAGS)):
        assert scores["right"] == pytest.approx(right[TAGS.ravel() >= 0].mean())


@pytest.mark.parametrize("decimals", [2, 4])
def test_a_mean_may_be_rounded(decimals):
    def metrics_fn(outputs, targets):
        return {"right": round((outputs.argmax(1) == targets).float().mean().item(), decimals)}

    for scores in dealt(TorchTrainer(DENSE, metrics_fn=metrics_fn), (X, Y)):
        assert scores["right"] == pytest.approx(scores["accuracy"], abs=10.0**-decimals)


def identity():
    return nn.Embedding.from_pretrained(torch.eye(4) * 3, freeze=False)


def test_an_endpoint_with_few_tokens_counts_for_few(sites):
    ids = np.zeros((4, 50), int)
    few = np.where(np.arange(50) == 0, 1, -100) + ids
    config = {"evaluate": True, "learning_rate": 0}
    trainer = TorchTrainer(identity, metrics_fn=of_tokens)
    run = sites(trainer, {"few": (ids, few), "many": (ids, ids)}, config=config).run(1)
    loss = flat_loss(identity().weight[0].expand(8, 50, 4), torch.tensor(np.vstack([few, ids])))
    right = 200 / 204
    expected = {"accuracy": right, "by_token": right, "by_row": 0.5, "loss": loss.item()}
    for name, value in expected.items():
        assert run.rounds[-1][f"eval_{name}"] == pytest.approx(value)
        assert run.rounds[-1][f"train_{name}"] == pytest.approx(value)
    assert run.rounds[-1]["eval_perplexity"] == pytest.approx(loss.exp().item())


def test_endpoints_may_have_sequences_of_different_lengths():
    trainer = TorchTrainer(
        identity, metrics_fn=lambda o, t: {"right": (o.argmax(-1) == t).float().mean()}
    )
    short, long = np.zeros((4, 2), int), np.zeros((4, 50), int)
    parts = (short, short + 1), (long, long)
    results = [trainer.evaluate(trainer.initial_weights(0), part, {}) for part in parts]
    assert pooled(trainer, [short, long], results)["right"] == pytest.approx(200 / 208)


def test_a_language_models_perplexity_is_that_of_all_its_next_tokens():
    trainer, labels = TorchTrainer(language_model), np.where(LABELLED, IDS, -100)
    model = trainer.load_model(trainer.initial_weights(0))
    loss = model(torch.tensor(IDS), labels=torch.tensor(labels)).loss
    for scores in dealt(trainer, (IDS, labels)):
        assert scores["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert scores["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
    assert "perplexity" not in next(dealt(TorchTrainer(TAGGER), (IDS, TAGS)))


NO_MEANS = {
    "auc": lambda o, t: sklearn.roc_auc_score(t, o),
    "f1": lambda o, t: sklearn.f1_score(t, o > 0, zero_division=0),
    "rmse": lambda o, t: (o - t).square().mean().sqrt(),
    "rounded auc": lambda o, t: round(sklearn.roc_auc_score(t, o), 2),
    "rounded f1": lambda o, t: round(sklearn.f1_score(t, o > 0, zero_division=0), 2),
    "r2": lambda o, t: sklearn.r2_score(t, o),
    "max": lambda o, t: (o - t).abs().max(),
    "hits": lambda o, t: ((o > 0) == t).sum(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch_size", [1, 16, 1000])
@pytest.mark.parametrize("name", NO_MEANS)
def test_a_metric_that_is_no_mean_is_refused(name, batch_size):
    trainer = TorchTrainer(
        SINGLE, loss_fn=nn.BCEWithLogitsLoss, metrics_fn=lambda o, t: {name: NO_MEANS[name](o, t)}
    )
    data = X[np.argsort(Y)][::2], np.sort(Y)[::2] > 0
    for action in (trainer.fit, trainer.evaluate):
        with pytest.raises(flox.FloxError, match=f"metrics_fn's '{name}' is not a mean over rows"):
            action(trainer.initial_weights(0), data, {"batch_size": batch_size})


def test_a_count_that_is_no_total_is_refused():
    trainer = TorchTrainer(DENSE, counts_fn=lambda o, t: {"confidence": o.max(1).values.mean()})
    with pytest.raises(flox.FloxError, match="counts_fn's 'confidence' is not a total"):
        trainer.evaluate(trainer.initial_weights(0), (X, Y), {})


def dice(outputs, targets, axes):
    shares = outputs.softmax(1)[:, 1]
    return (1 - (2 * (shares * targets).sum(axes) + 1) / ((shares + targets).sum(axes) + 1)).mean()


@pytest.mark.parametrize("axes", [(1, 2), (0, 1, 2)], ids=["each image", "all at once"])
@pytest.mark.parametrize("batch_size", [1, 7, ROWS])
def test_an_overridden_step_gives_the_evaluations_loss_too(axes, batch_size):
    class Segmenting(TorchTrainer):
        def training_step(self, model, batch):
            return dice(model(batch[0]), batch[1], axes)

    images = X.reshape(ROWS, 1, 2, 4)
    masks, trainer = (images[:, 0] > 0).astype(np.uint8), Segmenting(partial(nn.Conv2d, 1, 2, 1))
    scores = trainer.evaluate(
        trainer.initial_weights(0), (images, masks), {"batch_size": batch_size}
    )
    outputs = outputs_of(trainer, images)
    assert scores.metrics == pytest.approx(
        {
            "loss": dice(outputs, torch.tensor(masks), axes).item(),
            "accuracy": np.mean(outputs.argmax(1).numpy() == masks),
        }
    )


@pytest.mark.parametrize("smoothing", [1e-6, 1])
def test_a_dice_loss_is_that_of_all_the_endpoints_pixels(smoothing):
    def loss_fn(outputs, targets):
        shares = outputs.sigmoid()
        overlap, size = (shares * targets).sum(), shares.sum() + targets.sum()
        return 1 - (2 * overlap + smoothing) / (size + smoothing)

    images = np.tile(X.reshape(ROWS, 1, 2, 4), (8, 8))
    masks = np.float32(images > np.linspace(-3, 3, ROWS).reshape(-1, 1, 1, 1))
    trainer = TorchTrainer(partial(nn.Conv2d, 1, 1, 1), loss_fn=loss_fn)
    expected = loss_fn(outputs_of(trainer, images), torch.tensor(masks)).item()
    for scores in dealt(trainer, (images, masks)):
        assert scores["loss"] == pytest.approx(expected, abs=1e-4)


def test_a_step_that_takes_gradients_of_its_own_can_be_evaluated():
    class Sloped(TorchTrainer):
        def training_step(self, model, batch):
            x = batch[0].requires_grad_()
            [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return slope.square().sum(1).mean()

    weights = (trainer := Sloped(SINGLE)).initial_weights(0)
    loss = trainer.evaluate(weights, (X, Y), {}).metrics["loss"]
    assert loss == pytest.approx(np.square(weights["weight"]).sum())


def scaled(outputs, scale, *last):
    model = nn.Sequential(nn.Linear(FEATURES, outputs), *last)
    model[0].weight.data *= scale
    return model


@pytest.mark.parametrize("scale", [1, 100], ids=["mild", "saturated"])
@pytest.mark.parametrize(
    ("outputs", "last", "loss_fn", "ranked"),
    [
        (1, [], nn.BCEWithLogitsLoss, lambda o: o[:, 0]),
        (1, [], lambda o, t: functional.binary_cross_entropy(o.sigmoid(), t), lambda o: o[:, 0]),
        (1, [], lambda o, t: (1 - o * (2 * t - 1)).relu().mean(), lambda o: o[:, 0]),
        (1, [nn.Sigmoid()], nn.BCELoss, lambda o: o[:, 0]),
        (2, [], None, lambda o: o[:, 1] - o[:, 0]),
        (2, [nn.LogSoftmax(1)], nn.NLLLoss, lambda o: o[:, 1] - o[:, 0]),
        (2, [nn.Softmax(1)], None, lambda o: o[:, 1]),
    ],
)
def test_auc_is_scikit_learns(outputs, last, loss_fn, ranked, scale):
    trainer = TorchTrainer(partial(scaled, outputs, scale, *last), loss_fn=loss_fn)
    labels = (Y == 1).astype(int)
    expected = sklearn.roc_auc_score(labels, ranked(outputs_of(trainer, X)))
    for scores in dealt(trainer, (X, labels), auc=True, batch_size=16):
        assert scores["auc"] == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    ("model_fn", "loss_fn", "y"),
    [(DENSE, None, Y), (SINGLE, nn.MSELoss, X[:, 0]), (DENSE, nn.BCEWithLogitsLoss, np.eye(3)[Y])],
)
def test_auc_needs_two_classes(model_fn, loss_fn, y):
    trainer = TorchTrainer(model_fn, loss_fn=loss_fn)
    with pytest.raises(flox.FloxError, match=r"auc needs .*two classes"):
        trainer.evaluate(trainer.initial_weights(0), (X, y), {"auc": True})
