"""The loss of one batch, and what the model predicts for it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from flox.core.errors import DataError, SettingsError
from flox.trainers.torch.batch import IGNORED, field, logits_of, mapped
from flox.trainers.torch.scoring.classes import Answers, Classes, aligned_classes, checked_classes
from flox.trainers.torch.scoring.denominators import AS_CROSS_ENTROPY, Reading, counts_of
from flox.trainers.torch.scoring.loss_calls import LossCall
from flox.trainers.torch.scoring.pairing import Pairing
from flox.trainers.torch.scoring.watch import Watch
from flox.trainers.torch.tensors import as_array, differ_only_in_ones, widened

_CLASS_LOSSES = {
    torch.nn.CrossEntropyLoss.forward: functional.cross_entropy,
    torch.nn.NLLLoss.forward: functional.nll_loss,
}
#: Marks the pixels of a segmentation that have no class.
_VOID = 255


@dataclass
class Score:
    #: What is minimized.
    loss: torch.Tensor
    #: The mean loss, or each row's where that is known.
    losses: npt.ArrayLike
    #: What the mean was taken over: rows, labelled tokens, or their classes' weights.
    weight: float
    #: If the loss is the user's own, `weight` is a guess, and these are the other candidates.
    counts: Mapping[str, float] | None = None
    outputs: Any = None
    targets: Any = None
    #: For each labelled position, where the task has classes.
    predictions: Classes | Answers | None = None
    ignored: int = IGNORED
    #: Whether such a loss looks like a sum over the rows, for when that cannot be tried.
    seems_summed: bool = False

    def reading(self, rows: int) -> Reading:
        counts = self.counts or counts_of(self.targets, rows, self.ignored)
        if self.counts is None:
            counts = {**counts, AS_CROSS_ENTROPY: self.weight}
        return Reading(
            {"loss": float(np.asarray(self.losses, np.float64).mean())}, {"loss": counts}
        )


class Scorer:
    """Scores by `loss_fn` if there is one, else by the model's own loss, else by cross-entropy."""

    def __init__(self, loss_fn: Callable[..., Any] | None, device: torch.device) -> None:
        self.is_default = loss_fn is None
        self._loss_fn = functional.cross_entropy if loss_fn is None else _ready(loss_fn, device)
        self._pairing = Pairing("loss_fn")

        loss = self._loss_fn
        if isinstance(loss, torch.nn.Module):
            self._kind = _CLASS_LOSSES.get(type(loss).forward)
            self._options = {n: getattr(loss, n, None) for n in ("weight", "reduction")}
            ignored = getattr(loss, "ignore_index", None)
        else:
            function, self._options = loss, {}
            if isinstance(loss, partial) and not loss.args:
                function, self._options = loss.func, loss.keywords
            self._kind = next((kind for kind in _CLASS_LOSSES.values() if kind is function), None)
            ignored = self._options.get("ignore_index")
        self._ignored = ignored if isinstance(ignored, int) else IGNORED

    def score(self, outputs: Any, targets: Any, rows: int, watch: Watch | None = None) -> Score:
        """`watch` has seen the model run."""
        if self.is_default and (own_loss := own_loss_in(outputs)) is not None:
            watch = watch or Watch()
            return self.of_loss(own_loss, "the model", watch, logits_in(outputs), targets, rows)
        logits = logits_in(outputs, rows)
        if self._kind:
            _require_tensors(logits, targets)
            return self._by_class(logits, targets, rows)
        loss, watch = self._pairing.call(self._loss_fn, logits, targets)
        lacks_gradient = isinstance(logits, torch.Tensor) and not logits.requires_grad
        if lacks_gradient and any(call.is_in_doubt() for call in watch.calls):
            with torch.enable_grad():  # For `LossCall.check_in`.
                return self.score(logits.detach().requires_grad_(), targets, rows)
        return self.of_loss(loss, "loss_fn", watch, logits, targets, rows)

    def of_loss(
        self,
        loss: object,
        source: str,
        watch: Watch,
        logits: Any,
        targets: Any,
        rows: int,
    ) -> Score:
        """The score for a loss that `source` has computed, under this `watch`."""
        if not isinstance(loss, torch.Tensor):
            raise SettingsError(
                f"{source} must give the loss as a tensor, not a {type(loss).__name__}"
            )
        score = Score(*_mean_and_rows(loss, rows), rows, outputs=logits, targets=targets)
        for call in (calls := watch.calls):
            call.check_in(score.loss)
        by_class = next((call for call in calls if call.is_for_classes), None)
        score.ignored = by_class.ignored if by_class else self._ignored
        score.predictions = predictions_of(calls, logits, targets, score.ignored)

        if whole := next((c for c in calls if c.result is loss and c.reduction != "none"), None):
            score.weight = whole.denominator(rows)
            if whole.reduction == "sum" and score.weight:
                score.losses = score.loss.item() / score.weight
            return score
        score.counts = counts_of(targets, rows, score.ignored) | watch.divisors.of(loss)
        if calls and all(call.reduction == "sum" for call in calls):
            score.seems_summed = bool(score.loss >= sum(call.result for call in calls))
        if by_class:
            score.weight = by_class.denominator(rows)
            if by_class.reduction == "mean":
                score.counts = {AS_CROSS_ENTROPY: score.weight, **score.counts}
        elif isinstance(score.predictions, Classes):
            score.weight = score.counts[str(score.ignored)]
        return score

    def _by_class(self, logits: torch.Tensor, targets: torch.Tensor, rows: int) -> Score:
        classes = checked_classes(logits, targets, self._ignored)
        are_hard = classes.probabilities is None or self._kind is functional.nll_loss
        wanted: torch.Tensor = classes.labels if are_hard else classes.probabilities
        scores = classes.scores.detach()
        counted = Classes(scores, classes.labels).where(classes.labels != self._ignored)
        weights = self._options.get("weight") if are_hard else None
        weight = len(counted.labels) if weights is None else float(weights[counted.labels].sum())
        loss = self._loss_fn(classes.scores, wanted)
        loss, losses = _mean_and_rows(loss.sum() / weight if loss.ndim else loss, rows)
        if self._options.get("reduction") == "sum" and weight:
            losses = loss.item() / weight
        elif self.is_default and len(classes.labels) == len(counted.labels) == rows:
            # Not through `cross_entropy`, which a watch would take for a second loss.
            logs = scores.log_softmax(1)
            each = logs.gather(1, wanted[:, None]) if are_hard else (logs * wanted).nansum(1)
            losses = as_array(-each.reshape(-1))
        return Score(loss, losses, weight, None, logits, targets, counted, self._ignored)


def own_loss_in(outputs: Any) -> Any:
    is_number = isinstance(outputs, torch.Tensor) and outputs.ndim == 0
    return outputs if is_number else field(outputs, "loss")


def logits_in(outputs: Any, rows: int = 0) -> Any:
    logits = logits_of(outputs)
    if not isinstance(logits, torch.Tensor):
        return logits
    # A model that ends in `squeeze()` loses the axis of a batch with one row.
    return widened(
        logits[None] if rows == 1 and logits.shape[:1] != (1,) and logits.ndim < 2 else logits
    )


def _ready(loss_fn: Any, device: torch.device) -> Any:
    """The loss itself, with any weights of the classes on the device."""
    if isinstance(loss_fn.func if isinstance(loss_fn, partial) else loss_fn, type):
        loss_fn = loss_fn()
    if isinstance(loss_fn, torch.nn.Module):
        return copy.deepcopy(loss_fn).to(device)
    if type(loss_fn) is partial:
        keywords = mapped(loss_fn.keywords, lambda part: part.to(device))
        return partial(loss_fn.func, *loss_fn.args, **keywords)
    return loss_fn


def _mean_and_rows(loss: torch.Tensor, rows: int) -> tuple[torch.Tensor, npt.ArrayLike]:
    values = widened(loss)
    by_row = values.shape[:1] == (rows,)
    losses = values.detach().reshape(rows, -1).mean(1) if by_row else values.detach().mean()
    return values.mean() if values.ndim else values, as_array(losses)


def predictions_of(
    calls: Sequence[LossCall], logits: Any, targets: Any, ignored: int
) -> Classes | Answers | None:
    """The labels are read from the loss's own arguments, as the code may shift or renumber them.

    The scores are the model's if they fit, as a loss may add a margin or the classes' priors.
    """
    are_tokens = targets is None and getattr(logits, "ndim", 0) == 3  # Their own labels.
    if not isinstance(logits, torch.Tensor) or not (are_tokens or torch.is_tensor(targets)):
        return None
    classifying = [call for call in calls if call.is_for_classes or call.is_binary]
    if len(classifying) == 1:
        [call] = classifying
        # The axes of a sequence's scores may have been swapped without changing the shape.
        are_in_place = call.scores.ndim != 3 and differ_only_in_ones(
            call.scores.shape, logits.shape
        )
        if are_in_place and call.function is not functional.binary_cross_entropy:
            call = replace(call, scores=logits.reshape(call.scores.shape))
        if call.is_binary:
            return call.answers()
        if call.scores.shape[1] in logits.shape[1:]:
            return call.classes()
    if are_tokens or targets.is_floating_point() or targets.is_complex():
        return None
    if (classes := aligned_classes(logits.detach(), targets)) is None:
        return None
    labels = classes.labels
    is_void = (labels == _VOID) & (classes.scores.shape[1] <= _VOID)
    return classes.where((labels >= 0) & (labels != ignored) & ~is_void)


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
