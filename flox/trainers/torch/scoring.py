"""The loss and the metrics of one batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt
import torch
from torch.nn import functional

from flox.core.errors import DataError, SettingsError
from flox.core.metrics.confusion import Confusion
from flox.trainers.torch.batch import IGNORED
from flox.trainers.torch.classes import Classes, aligned_classes, checked_classes
from flox.trainers.torch.tensors import as_array, widened

_HARD_LABEL_LOSSES = (torch.nn.NLLLoss, functional.nll_loss)
_CLASS_LOSSES = (torch.nn.CrossEntropyLoss, functional.cross_entropy, *_HARD_LABEL_LOSSES)
#: The losses for yes or no, with the output above which the answer is yes.
_THRESHOLDS = {
    torch.nn.BCEWithLogitsLoss: 0.0,
    torch.nn.BCELoss: 0.5,
    functional.binary_cross_entropy_with_logits: 0.0,
    functional.binary_cross_entropy: 0.5,
}


@dataclass
class Score:
    #: What is minimized.
    loss: torch.Tensor
    #: The mean loss, or each row's where that is known.
    losses: npt.ArrayLike
    #: What the mean was taken over: rows, labelled tokens, or their classes' weights.
    weight: float
    outputs: Any = None
    targets: Any = None
    #: For each labelled position, where the task has classes.
    predicted: torch.Tensor | None = None
    labels: torch.Tensor | None = None
    class_count: int = 0

    @classmethod
    def of_loss(cls, loss: object, rows: int, source: str) -> Score:
        if not isinstance(loss, torch.Tensor):
            raise SettingsError(f"{source} must give the loss as a tensor, not {loss!r:.80}")
        values: torch.Tensor = widened(loss)
        by_row = values.shape[:1] == (rows,)
        losses = values.detach().reshape(rows, -1).mean(1) if by_row else values.detach().mean()
        return cls(values.mean() if values.ndim else values, as_array(losses), rows)

    def accuracy(self) -> dict[str, float]:
        if self.predicted is None or self.labels is None or not len(self.labels):
            return {}
        return {"accuracy": int((self.predicted == self.labels).sum()) / len(self.labels)}

    def tally(self, confusion: Confusion) -> None:
        confusion.add(as_array(self.predicted), as_array(self.labels))


class Scorer:
    """Scores by `loss_fn` if there is one, else by the model's own loss, else by cross-entropy."""

    def __init__(self, loss_fn: Callable[..., Any] | None, device: torch.device) -> None:
        self._is_default = loss_fn is None
        loss_fn = loss_fn() if isinstance(loss_fn, type) else loss_fn
        if isinstance(loss_fn, torch.nn.Module):  # It may hold the weights of the classes.
            loss_fn = copy.deepcopy(loss_fn).to(device)
        self._loss_fn = functional.cross_entropy if loss_fn is None else loss_fn
        self._kind = type(loss_fn) if isinstance(loss_fn, torch.nn.Module) else self._loss_fn
        ignored = getattr(loss_fn, "ignore_index", None)
        self._ignored = IGNORED if ignored is None else ignored

    def score(self, outputs: Any, targets: Any, rows: int) -> Score:
        own_loss, logits = _field(outputs, "loss"), _field(outputs, "logits")
        if isinstance(outputs, torch.Tensor) and outputs.ndim == 0:
            own_loss = outputs
        logits = outputs if logits is None else logits
        logits = widened(logits) if isinstance(logits, torch.Tensor) else logits
        are_tensors = isinstance(logits, torch.Tensor) and isinstance(targets, torch.Tensor)

        if self._is_default and own_loss is not None:
            score = Score.of_loss(own_loss, rows, "the model")
        elif self._kind in _CLASS_LOSSES:
            _require_tensors(logits, targets)
            score = self._by_class(checked_classes(logits, targets, self._ignored), rows)
        elif are_tensors and getattr(self._kind, "__module__", "").startswith("torch.nn."):
            score = self._by_value(logits, targets, rows)
        else:
            score = Score.of_loss(self._loss_fn(logits, targets), rows, "loss_fn")

        is_unclassified = score.labels is None and are_tensors and not targets.is_floating_point()
        if is_unclassified and (classes := aligned_classes(logits, targets)):
            score.weight = int((classes.labels != self._ignored).sum())
            self._classify(score, classes)
        if getattr(self._loss_fn, "reduction", None) == "sum" and score.weight:
            score.losses = score.loss.item() / score.weight
        score.outputs, score.targets = logits, targets
        return score

    def _by_class(self, classes: Classes, rows: int) -> Score:
        are_hard = classes.probabilities is None or self._kind in _HARD_LABEL_LOSSES
        targets = classes.labels if are_hard else classes.probabilities
        labels = classes.labels[classes.labels != self._ignored]
        weights = getattr(self._loss_fn, "weight", None) if are_hard else None
        weight = len(labels) if weights is None else float(weights[labels].sum())
        loss = self._loss_fn(classes.scores, targets)
        score = Score.of_loss(loss.sum() / weight if loss.ndim else loss, rows, "loss_fn")
        score.weight = weight
        self._classify(score, classes)
        if self._is_default and len(classes.labels) == len(labels) == rows:
            each = functional.cross_entropy(classes.scores.detach(), targets, reduction="none")
            score.losses = as_array(each)
        return score

    def _by_value(self, outputs: torch.Tensor, targets: torch.Tensor, rows: int) -> Score:
        # PyTorch would compare (n, 1) with (n,) by broadcasting, each output with every target.
        if targets.squeeze().shape == outputs.squeeze().shape:
            keeps_dtype = self._kind is torch.nn.MultiLabelMarginLoss
            targets = targets.reshape(outputs.shape).to(targets if keeps_dtype else outputs)
        score = Score.of_loss(self._loss_fn(outputs, targets), rows, "loss_fn")
        if (threshold := _THRESHOLDS.get(self._kind)) is not None:
            score.predicted = (outputs > threshold).reshape(-1).long()
            score.labels, score.class_count = (targets > 0.5).reshape(-1).long(), 2
        return score

    def _classify(self, score: Score, classes: Classes) -> None:
        labels, count = classes.labels, classes.scores.shape[1]
        counted = (labels >= 0) & (labels < count) & (labels != self._ignored)
        score.predicted, score.labels = classes.scores.argmax(1)[counted], labels[counted]
        score.class_count = count


def measured(name: str, function: Callable[..., Any] | None, score: Score) -> dict[str, float]:
    """What the user's `metrics_fn` or `counts_fn` makes of a batch."""
    if function is None or score.outputs is None:
        return {}
    outputs = score.outputs.detach() if isinstance(score.outputs, torch.Tensor) else score.outputs
    with torch.no_grad():
        values = function(outputs, score.targets)
    try:
        return {str(key): float(value) for key, value in values.items()}
    except (AttributeError, RuntimeError, TypeError, ValueError):
        raise SettingsError(f"{name} must return a dict of numbers, not {values!r:.80}") from None


def _field(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def _require_tensors(logits: object, targets: object) -> None:
    if targets is None:
        raise DataError(
            "a batch has no labels, and the model gives no loss of its own. Put the labels last "
            "in a tuple, or under 'labels' in a dict"
        )
    if not isinstance(logits, torch.Tensor) or not isinstance(targets, torch.Tensor):
        raise SettingsError(
            f"cross-entropy compares two tensors, but the model gives a {type(logits).__name__} "
            f"and the labels are a {type(targets).__name__}. Give a loss_fn that takes those, "
            "or override the trainer's forward"
        )
