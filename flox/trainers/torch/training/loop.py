"""The training loop, which uses the optimizer as a plain one would."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from flox.client.context import task_or_idle
from flox.core.errors import ArrayError, SettingsError
from flox.core.weights import Weights
from flox.trainers.torch.data.sources import BatchSource
from flox.trainers.torch.model.weights import FederatedModel
from flox.trainers.torch.runner import BatchRunner
from flox.trainers.torch.scoring.scorer import BatchScore
from flox.trainers.torch.scoring.totals import TrainingTotals
from flox.trainers.torch.tensors import as_array
from flox.trainers.torch.training.correction import GradientCorrector


def train(
    federated: FederatedModel,
    source: BatchSource,
    runner: BatchRunner,
    optimizer: torch.optim.Optimizer,
    totals: TrainingTotals,
    *,
    start: Weights,
) -> tuple[int, Any]:
    """Train on every batch of `source`. Return the number of steps, and the last batch."""
    task, trained, batch = task_or_idle(), federated.trained_parameters(), None
    check_parameters(optimizer, federated.model)
    corrector = GradientCorrector(task.correction, trained) if task.correction else None
    stepper, batches = OptimizerSteps(optimizer, corrector), 0
    for batch in source.training():
        batches += 1
        stepper.zero_grad()
        score = runner.train_on(batch)
        totals.add(score)
        if score.weight:  # Otherwise no position has a label, so there is nothing to learn.
            stepper.step(score.loss, partial(runner.train_on, batch))
    if corrector:
        corrector.report_gradient_sums()
    if task.aborted:
        return stepper.steps, batch
    if not stepper.steps:
        raise ArrayError("y", "there is nothing to train on: every label is to be ignored")
    stepper.finish(trained, start)
    # How many batches were passed over depends on the labels.
    return batches if task.is_private else stepper.steps, batch


def check_parameters(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    own = set(model.parameters())
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        is_trained = isinstance(parameter, torch.nn.Parameter) and parameter.requires_grad
        if is_trained and parameter not in own:
            raise SettingsError(
                f"the optimizer holds a parameter shaped {list(parameter.shape)} that is not the "
                "model's, so its training would be lost. Make it a part of the model that "
                "model_fn builds"
            )


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    is_required = closure is not None and closure.default is closure.empty
    return is_required or isinstance(optimizer, torch.optim.LBFGS)


class OptimizerSteps:
    """Takes one task's optimizer steps, with a closure and a correction where they are needed."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, corrector: GradientCorrector | None
    ) -> None:
        self.steps = 0
        self._optimizer = optimizer
        self._corrector = corrector
        self._needs_closure = needs_closure(optimizer)
        self._has_had_a_rate = False
        self._set_mode("train")

    def zero_grad(self) -> None:
        """Clear the gradients through the optimizer, which keeps them if it accumulates them."""
        self._optimizer.zero_grad()

    def step(self, loss: torch.Tensor, score_again: Callable[[], BatchScore] | None = None) -> None:
        """Take a step from a batch's `loss`. Only a closure calls `score_again`."""
        self._has_had_a_rate |= any(g.get("lr", 1) != 0 for g in self._optimizer.param_groups)
        first_loss = [self._backward(loss, first=True)]

        def closure() -> torch.Tensor:
            if first_loss:
                return first_loss.pop()
            assert score_again is not None
            self.zero_grad()
            with torch.enable_grad():
                return self._backward(score_again().loss, first=False)

        if self._needs_closure:
            self._optimizer.step(closure)
        else:
            self._optimizer.step()
        self.steps += 1

    def finish(self, trained: dict[str, torch.Tensor], start: Weights) -> None:
        """Raise if the optimizer never got to train, which would repeat in every round."""
        self._set_mode("eval")
        self.zero_grad()
        groups = self._optimizer.param_groups
        if not self._has_had_a_rate and any(g.get("initial_lr") for g in groups):
            raise SettingsError(
                "the scheduler kept the learning rate at 0 for the whole task, and it starts anew "
                "in each one. Step it in a hook that you add with optimizer."
                "register_step_post_hook, and take more than one step"
            )
        are_pending = any(p.grad is not None and p.grad.abs().sum() for p in trained.values())
        unchanged = (np.array_equal(as_array(p), start[name]) for name, p in trained.items())
        if are_pending and self._has_had_a_rate and all(unchanged):
            raise SettingsError(
                f"the optimizer applied none of the gradients of the task's {self.steps} steps. "
                "If it accumulates them over several steps, a task needs at least that many"
            )

    def _backward(self, loss: torch.Tensor, *, first: bool) -> torch.Tensor:
        if self._corrector is None:
            loss.backward()
            return loss
        with self._corrector.correcting(record=first):
            loss.backward()
        return loss + self._corrector.penalty() if self._needs_closure else loss

    def _set_mode(self, mode: str) -> None:
        """Call `train` or `eval` on a schedule-free optimizer, which has weights for each."""
        if callable(switch := getattr(self._optimizer, mode, None)):
            switch()
