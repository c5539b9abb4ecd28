"""Reading DP-SGD's gradients from its updates, and the same from a plain loop."""

import numpy as np
import torch
from torch import nn

from flox.client.context import TaskContext, running
from flox.trainers import DPSGD, TorchTrainer

ROWS, FEATURES, CLASSES, TOKENS = 12, 4, 3, 7
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, FEATURES)).astype(np.float32)
Y = _rng.integers(CLASSES, size=ROWS)
IDS = _rng.integers(TOKENS, size=(ROWS, 5))
NO_NOISE = 1e-12


def dense():
    return nn.Sequential(nn.Linear(FEATURES, 5), nn.Tanh(), nn.Linear(5, CLASSES))


def private(model_fn=dense, clip=1.0, noise=NO_NOISE, kind=TorchTrainer, **arguments):
    return kind(model_fn, privacy=DPSGD(clip, noise), **arguments)


def fit(trainer, data, task=None, **config):
    """The update and the change of the weights. By default it is one step on all rows."""
    start = {name: array.copy() for name, array in trainer.initial_weights(0).items()}
    config = {"batch_size": 10**6, "learning_rate": 1.0, "device": "cpu", "seed": 0} | config
    with running(task or TaskContext()):
        update = trainer.fit(dict(start), data, config)
    return update, {name: start[name] * 1.0 - update.weights[name] for name in start}


def plain_step(trainer, losses, rows):
    """The mean clipped gradient. `losses(model)` gives the rows' losses, one after another."""
    model = trainer.load_model(trainer.initial_weights(0)).train()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    total = {name: torch.zeros_like(p) for name, p in trained.items()}
    for loss in losses(model):
        model.zero_grad()
        loss.backward()
        found = {name: p.grad.to_dense() for name, p in trained.items() if p.grad is not None}
        norm = float(torch.cat([gradient.flatten() for gradient in found.values()]).norm())
        for name, gradient in found.items():
            total[name] += gradient * min(1, trainer.privacy.clip_norm / (norm or 1))
    return {name: (gradient / rows).numpy() for name, gradient in total.items()}


def assert_step(trainer, data, loss, rows=range(ROWS), **config):
    """One step equals the plain loop's, in which `loss(model, x, y)` gets a batch of one row."""
    x, y = map(torch.from_numpy, data)
    expected = plain_step(
        trainer, lambda model: (loss(model, x[[row]], y[[row]]) for row in rows), len(x)
    )
    assert_same(fit(trainer, data, **config)[1], expected)


def assert_same(change, expected):
    assert max(np.abs(array).max() for array in expected.values()) > 1e-3
    for name, array in change.items():
        np.testing.assert_allclose(array, expected.get(name, 0), atol=2e-6, err_msg=name)
