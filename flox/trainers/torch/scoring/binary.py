"""Labels that do not suit a loss for yes or no, such as a hand-written cross-entropy or Dice."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from flox.core.errors import ArrayError
from flox.trainers.torch.tensors import differ_only_in_ones

#: Outputs that say no and yes with confidence: as probabilities, and as logits.
_SURE = ((1e-6, 1 - 1e-6), (-15.0, 15.0))


def not_binary(label: float) -> ArrayError:
    return ArrayError(
        "y",
        "a label is outside 0 to 1, which this loss needs. If the labels are 1 and 2, -1 and 1, "
        "or 0 and 255, map them to 0 and 1",
        f"it is {label:g}",
    )


def refuse_other_labels(loss: Callable[[Any, Any], float], outputs: Any, targets: Any) -> None:
    """Such a loss falls to 0 for a sure and right answer, and below 0 for a label beyond it."""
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
        for sure in _SURE if is_beyond else ():
            margin = loss_at(sure[1 - answer], answer) / 100
            if abs(loss_at(sure[answer], answer)) < margin < -loss_at(sure[answer], label):
                raise not_binary(label)
