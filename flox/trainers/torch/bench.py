"""Putting a task's batches through its model, by way of the trainer's overridable methods."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from flox.core.errors import DataError, FloxError, SettingsError
from flox.trainers.torch.batch import (
    on_device,
    rows_in,
    split,
    takes_labels,
    tensors_in,
    tolerating_one_row,
    with_targets,
)
from flox.trainers.torch.integers import IntegerInputs
from flox.trainers.torch.scoring.classes import Answers, Classes
from flox.trainers.torch.scoring.losses import Replay
from flox.trainers.torch.scoring.pairing import Paired, Pairing
from flox.trainers.torch.scoring.scorer import Score, Scorer, logits_in, own_loss_in, predictions_of
from flox.trainers.torch.tensors import undone_on_failure
from flox.trainers.torch.wrappers import is_compiled, recording_outputs

if TYPE_CHECKING:
    from flox.trainers.torch.trainer import TorchTrainer

#: From code that needs what only training has: an attribute that `fit` sets, or a batch's weights.
LACKING = (AttributeError, KeyError, TypeError, ValueError)


class Scored(NamedTuple):
    score: Score
    rows: int
    replay: Replay | None


class Bench:
    """`overridden` names those of the trainer's methods that are the user's."""

    def __init__(
        self,
        trainer: TorchTrainer,
        model: torch.nn.Module,
        device: torch.device,
        overridden: set[str],
    ) -> None:
        self._trainer, self.model, self.device = trainer, model, device
        self._scorer = Scorer(trainer.loss_fn, device)
        self._integers = IntegerInputs(model)
        self.has_own_step = "training_step" in overridden
        self._may_have_own_loss = self._scorer.is_default and (
            "forward" in overridden or takes_labels(model)
        )
        self._pairing = Pairing("training_step" if self.has_own_step else "the model's loss", model)
        self._is_first = self._can_evaluate_step = True
        # Other batch sizes would have it compiled again.
        self._can_replay = not is_compiled(model)

    def train_on(self, batch: Any) -> Scored:
        rows = rows_in(batch)
        with tolerating_one_row(self.model) if rows == 1 else nullcontext():
            scored = self._scored(batch, rows, training=True)
        if not scored.score.loss.requires_grad:
            raise SettingsError("the loss has no gradient: it does not depend on a trained tensor")
        return scored

    def evaluate_on(self, batch: Any) -> Scored:
        with torch.no_grad():
            return self._scored(batch, rows_in(batch), training=False)

    def _scored(self, batch: Any, rows: int, *, training: bool) -> Scored:
        run = partial(self._run, rows=rows, training=training)
        scored = self._integers.call(run, on_device(batch, self.device))
        self._is_first = False
        # Some models take NaN for a missing value, so the data is blamed only if the loss suffers.
        score = scored.score
        may_lack_labels = not training and score.counts and score.counts.get("nan") == 0
        diverged = score.weight and not may_lack_labels and not score.loss.isfinite()
        if diverged and not all(tensor.isfinite().all() for tensor in tensors_in(batch)):
            raise DataError("the data holds NaN or infinity, and so the loss is not finite")
        return scored

    def _run(self, batch: Any, rows: int, *, training: bool) -> Scored:
        if self.has_own_step:
            score = self._by_step(batch, rows) if training else self._beside_step(batch, rows)
        else:
            score, is_models_own = self._by_forward(batch, rows)
            if not is_models_own:
                replay = Replay(self._scorer.score, (score.outputs, score.targets), max(rows, 8))
                return Scored(score, rows, replay)
        # In training, running the model again changes it.
        if training or not self._can_replay or not self._can_evaluate_step:
            return Scored(score, rows, None)
        return Scored(score, rows, Replay(self._again, (batch, split(batch)[1]), rows))

    def _again(self, batch: Any, targets: Any, rows: int) -> Score:
        batch = with_targets(batch, targets) if isinstance(targets, torch.Tensor) else batch
        with torch.no_grad():
            if self.has_own_step:
                return self._by_step(batch, rows, targets=targets)
            return self._by_forward(batch, rows)[0]

    def _by_forward(self, batch: Any, rows: int) -> tuple[Score, bool]:
        if self._may_have_own_loss:
            (outputs, targets), watch = self._paired(self._trainer.forward, batch)
        else:
            (outputs, targets), watch = self._trainer.forward(self.model, batch), None
        is_models_own = self._scorer.is_default and own_loss_in(outputs) is not None
        return self._scorer.score(outputs, targets, rows, watch), is_models_own

    def _by_step(self, batch: Any, rows: int, outputs: Any = None, targets: Any = None) -> Score:
        with torch.enable_grad():  # A step may take gradients of its own, as of a physical law.
            loss, watch = self._paired(self._trainer.training_step, batch)
        return self._scorer.of_loss(loss, "training_step", watch, outputs, targets, rows)

    def _beside_step(self, batch: Any, rows: int) -> Score:
        """An evaluation's score: the loss of the step, and all else from `forward`."""
        outputs, targets = self._outputs(batch)
        score = None
        with recording_outputs(self.model) as in_step:
            try:
                if self._can_evaluate_step:
                    score = self._by_step(batch, rows, outputs, targets)
            except LACKING as error:
                if outputs is None or not self._is_first or isinstance(error, FloxError):
                    raise
                self._can_evaluate_step = False
        if score is None:
            if not self._scorer.is_default:
                return self._scorer.score(outputs, targets, rows)
            score, in_step = Score(torch.zeros(()), 0.0, 0, outputs=outputs, targets=targets), []
        # A step that augments or mixes the rows does not show what the model predicts for them.
        if not _are_all(outputs, [logits_in(each, rows) for each in in_step]):
            plain = predictions_of([], outputs, targets, score.ignored)
            if not _has_own_tokens(score, plain):
                score.predictions = plain
        if score.predictions is None and outputs is not None:
            with suppress(Exception):  # Only `loss_fn` may say what the classes are.
                score.predictions = self._scorer.score(outputs, targets, rows).predictions
        return score

    def _outputs(self, batch: Any) -> tuple[Any, Any]:
        """For the metrics. A step may call the model in a way that `forward` does not know."""
        try:
            outputs, targets = self._trainer.forward(self.model, batch)
        except (FloxError, torch.cuda.OutOfMemoryError):
            raise
        except (RuntimeError, TypeError, ValueError):
            if self._trainer.metrics_fn or self._trainer.counts_fn:
                raise
            return None, split(batch)[1]
        return logits_in(outputs, rows_in(batch)), targets

    def _paired(self, method: Callable[[torch.nn.Module, Any], Any], batch: Any) -> Paired:
        given = split(batch)[1]

        def call(_: Any, targets: Any) -> Any:
            with undone_on_failure(self.model) if self._is_first else nullcontext():
                return method(
                    self.model, batch if targets is given else with_targets(batch, targets)
                )

        return self._pairing.call(call, batch, given)


def _has_own_tokens(score: Score, plain: Classes | Answers | None) -> bool:
    """Whether a step makes a sequence's labels itself, as by shifting or masking its tokens."""
    if not isinstance(score.predictions, Classes) or score.outputs.ndim != 3:
        return False
    return plain is None or not torch.equal(plain.labels, score.predictions.labels)


def _are_all(outputs: Any, others: list[Any]) -> bool:
    """Whether there are `others`, and each is the tensor `outputs` but for rounding."""
    return bool(others) and all(
        torch.is_tensor(outputs)
        and torch.is_tensor(other)
        and other.shape == outputs.shape
        and torch.allclose(other.to(outputs), outputs, 1e-4, 1e-4, equal_nan=True)
        for other in others
    )
