"""Reading outputs and targets as class scores and labels, and refusing impossible labels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flox.core.errors import ArrayError, SettingsError
from flox.trainers.torch.tensors import differ_only_in_ones

_OTHER_TASK = "For anything but classes, give a loss_fn, such as torch.nn.MSELoss"
ONE_OUTPUT = (
    "cross-entropy needs a score for each class, but the model gives one number a row. "
    "Give it two outputs, or give a loss_fn, such as torch.nn.BCEWithLogitsLoss or MSELoss"
)
#: Outputs that say no and yes with confidence: as probabilities, and as logits.
_CONFIDENT_OUTPUTS = ((1e-6, 1 - 1e-6), (-15.0, 15.0))


class ClassScores(NamedTuple):
    """A row of scores and a label for each position: a sample, a token or a pixel."""

    scores: torch.Tensor
    labels: torch.Tensor
    #: The targets themselves, if they are one-hot or soft.
    probabilities: torch.Tensor | None = None

    def where(self, counted: torch.Tensor) -> ClassScores:
        return self if counted.all() else ClassScores(self.scores[counted], self.labels[counted])


class BinaryScores(NamedTuple):
    """One score and one label, 0 or 1, for each position."""

    scores: torch.Tensor
    labels: torch.Tensor
    #: The score above which the answer is yes.
    threshold: float


def checked_classes(logits: torch.Tensor, targets: torch.Tensor, ignored: int) -> ClassScores:
    """The scores and label of each position. Raises unless cross-entropy can compare them."""
    if logits.ndim < 2 or logits.shape[1:] == (1,):
        raise SettingsError(ONE_OUTPUT)
    if targets.shape == logits.shape and logits.ndim == 2:
        shares = targets.to(logits.dtype)
        if not ((shares.sum(1) - 1).abs() < 0.01).all() or (shares < 0).any():
            cause = "labels with a column for each class must add up to 1 in each row"
            raise ArrayError("y", f"{cause}. {_OTHER_TASK} or BCEWithLogitsLoss")
        return ClassScores(logits, shares.argmax(1), shares)
    if (classes := aligned_classes(logits, targets)) is None:
        raise ArrayError(
            "y",
            f"a batch of labels shaped {list(targets.shape)} does not fit outputs shaped "
            f"{list(logits.shape)}. {_OTHER_TASK}",
        )
    if targets.is_floating_point() and (classes.labels != targets.reshape(-1)).any():
        raise ArrayError("y", f"the labels hold NaN or continuous values. {_OTHER_TASK}")
    check_labels(classes.labels, classes.scores.shape[1], ignored)
    return classes


def check_labels(labels: torch.Tensor, count: int, ignored: int) -> None:
    # On a GPU, such a label would break every later task of the worker.
    if (outside := ((labels < 0) | (labels >= count)) & (labels != ignored)).any():
        cause = f"a label is outside the model's {count} classes, 0 to {count - 1}"
        raise ArrayError("y", cause, f"it is {int(labels[outside][0])}")


def aligned_classes(logits: torch.Tensor, targets: torch.Tensor) -> ClassScores | None:
    """The scores and label of each position, or None if no axis of `logits` can be the classes."""
    if targets.ndim == logits.ndim > 1:
        targets = targets.squeeze(1)
    if logits.ndim < 2:
        return None
    if logits.ndim == 2 and targets.numel() == len(logits):  # The model may flatten its tokens.
        targets = targets.reshape(-1)
    # Where both would fit: sequences have their classes last, and images have them second.
    for axis in (-1, 1) if logits.ndim == 3 else (1, -1):
        scores = logits.movedim(axis, -1)
        if scores.shape[:-1] == targets.shape and scores.shape[-1] > 1:
            return ClassScores(scores.reshape(-1, scores.shape[-1]), targets.reshape(-1).long())
    return None


def not_binary(label: float) -> ArrayError:
    return ArrayError(
        "y",
        "a label is outside 0 to 1, which this loss needs. If the labels are 1 and 2, -1 and 1, "
        "or 0 and 255, map them to 0 and 1",
        f"it is {label:g}",
    )


def refuse_non_binary_labels(loss: Callable[[Any, Any], float], outputs: Any, targets: Any) -> None:
    """Raise for labels outside 0 to 1 if `loss` is a hand-written binary cross-entropy or Dice.

    Such a loss is 0 for a confident, right output, and negative for a label beyond it.
    """
    if not (torch.is_tensor(outputs) and torch.is_tensor(targets)) or targets.is_complex():
        return
    if not outputs.is_floating_point() or not differ_only_in_ones(outputs.shape, targets.shape):
        return
    # On a GPU, an output that the function does not expect would break the whole process.
    some_outputs, some_targets = outputs[:2].cpu(), targets[:2].cpu()

    def loss_at(output: float, target: float) -> float:
        try:
            return loss(
                torch.full_like(some_outputs, output), torch.full_like(some_targets, target)
            )
        except Exception:  # Code that is right for real batches may not take these.
            return math.nan

    labels = targets.float().nan_to_num()
    for answer, label in enumerate((labels.min().item(), labels.max().item())):
        is_beyond = label > 1 if answer else label < 0
        for sure in _CONFIDENT_OUTPUTS if is_beyond else ():
            margin = loss_at(sure[1 - answer], answer) / 100
            if abs(loss_at(sure[answer], answer)) < margin < -loss_at(sure[answer], label):
                raise not_binary(label)
