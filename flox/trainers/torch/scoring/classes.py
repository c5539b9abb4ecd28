"""A model's outputs and their targets, seen as class scores and labels."""

from __future__ import annotations

from typing import NamedTuple

import torch

from flox.core.errors import ArrayError, SettingsError

_OTHER_TASK = "For anything but classes, give a loss_fn, such as torch.nn.MSELoss"
ONE_OUTPUT = (
    "cross-entropy needs a score for each class, but the model gives one number a row. "
    "Give it two outputs, or give a loss_fn, such as torch.nn.BCEWithLogitsLoss or MSELoss"
)


class Classes(NamedTuple):
    """A row of scores and a label for each position: a sample, a token or a pixel."""

    scores: torch.Tensor
    labels: torch.Tensor
    #: Where the targets are one-hot or soft, those.
    probabilities: torch.Tensor | None = None

    def where(self, counted: torch.Tensor) -> Classes:
        return self if counted.all() else Classes(self.scores[counted], self.labels[counted])


class Answers(NamedTuple):
    """One score and one label, 0 or 1, for each position."""

    scores: torch.Tensor
    labels: torch.Tensor
    #: The score above which the answer is yes.
    threshold: float


def checked_classes(logits: torch.Tensor, targets: torch.Tensor, ignored: int) -> Classes:
    """Raise unless cross-entropy can compare the two."""
    if logits.ndim < 2 or logits.shape[1:] == (1,):
        raise SettingsError(ONE_OUTPUT)
    if targets.shape == logits.shape and logits.ndim == 2:
        shares = targets.to(logits.dtype)
        if not ((shares.sum(1) - 1).abs() < 0.01).all() or (shares < 0).any():
            cause = "labels with a column for each class must add up to 1 in each row"
            raise ArrayError("y", f"{cause}. {_OTHER_TASK} or BCEWithLogitsLoss")
        return Classes(logits, shares.argmax(1), shares)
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


def aligned_classes(logits: torch.Tensor, targets: torch.Tensor) -> Classes | None:
    """None unless `logits` is shaped like `targets` with one more axis, that of the classes."""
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
            return Classes(scores.reshape(-1, scores.shape[-1]), targets.reshape(-1).long())
    return None
