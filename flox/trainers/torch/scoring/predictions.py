"""The built-in metrics of a model with classes: accuracy, F1, AUC and perplexity."""

from __future__ import annotations

import torch
from torch.nn import functional

from flox.core.errors import SettingsError
from flox.core.metrics.auc import LogitHistogram
from flox.core.metrics.confusion import Confusion
from flox.core.metrics.perplexity import token_counts
from flox.trainers.torch.scoring.classes import Answers, Classes, aligned_classes
from flox.trainers.torch.scoring.scorer import Score
from flox.trainers.torch.tensors import as_array, differ_only_in_ones, widened


class Accuracy:
    """With `by_class`, it also gathers the counts for precision, recall and F1."""

    def __init__(self, *, by_class: bool) -> None:
        self._by_class = by_class
        self._confusion: Confusion | None = None
        self._right = self._labelled = self._classes = 0
        self._are_classes = True

    def add(self, score: Score) -> None:
        if (found := score.predictions) is None or not self._are_classes:
            return
        if isinstance(found, Answers):
            predicted, classes = (found.scores > found.threshold).long(), 2
        else:
            predicted, classes = found.scores.argmax(1), found.scores.shape[1]
        self._classes = self._classes or classes
        # Whole numbers that merely fit the outputs' shape, such as counts, are no labels.
        if classes != self._classes or (found.labels >= classes).any():
            self._are_classes = False
            return
        self._right += int((predicted == found.labels).sum())
        self._labelled += len(predicted)
        if self._by_class:
            self._confusion = self._confusion or Confusion(classes)
            self._confusion.add(as_array(predicted), as_array(found.labels))

    def means(self) -> dict[str, tuple[float, float]]:
        if not self._are_classes or not self._labelled:
            return {}
        return {"accuracy": (self._right / self._labelled, self._labelled)}

    def counts(self) -> dict[str, float]:
        return self._confusion.counts() if self._confusion and self._are_classes else {}


class Perplexity:
    """For a language model: one that gives each position a score for each token that it knows."""

    def __init__(self, model: torch.nn.Module) -> None:
        tables = (layer for layer in model.modules() if isinstance(layer, torch.nn.Embedding))
        self._vocabularies = {table.num_embeddings for table in tables}
        self._loss, self._tokens = 0.0, 0

    def add(self, score: Score) -> None:
        found = score.predictions
        if not isinstance(found, Classes) or found.scores.shape[1] not in self._vocabularies:
            return
        targets = score.targets
        are_tokens = targets is None or (targets.ndim == 2 and not targets.is_floating_point())
        if are_tokens and not (found.labels >= found.scores.shape[1]).any():
            each = functional.cross_entropy(widened(found.scores), found.labels, reduction="none")
            self._loss += float(each.cpu().double().sum())
            self._tokens += len(each)

    def counts(self) -> dict[str, float]:
        return token_counts(self._loss, self._tokens) if self._tokens else {}


class Auc:
    def __init__(self) -> None:
        self._histogram = LogitHistogram()

    def add(self, score: Score) -> None:
        scores, labels = _ranked(score)
        self._histogram.add(as_array(widened(scores)), as_array(widened(labels)))

    def counts(self) -> dict[str, float]:
        return self._histogram.counts()


def _ranked(score: Score) -> tuple[torch.Tensor, torch.Tensor]:
    """A number for each labelled position that is higher for the second class, and the labels."""
    outputs, targets, found = score.outputs, score.targets, score.predictions
    if isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor):
        is_single = outputs.ndim != 2 or outputs.shape[1] == 1
        if isinstance(found, Answers):
            if is_single:  # A sigmoid in the loss would round the outputs to 0 and 1.
                are_all = found.threshold and found.scores.numel() == outputs.numel()
                return outputs.reshape(-1) if are_all else found.scores, found.labels
        elif found is None and is_single and differ_only_in_ones(outputs.shape, targets.shape):
            counted = targets.reshape(-1) != score.ignored
            return outputs.reshape(-1)[counted], targets.reshape(-1)[counted]
        else:
            classes = found or aligned_classes(outputs, targets)
            if classes is not None and classes.scores.shape[1] == 2:
                return _second_class(widened(classes.scores)), classes.labels
    raise SettingsError(
        "auc needs a model with two classes: one output or two for each label, of 0 or 1"
    )


def _second_class(scores: torch.Tensor) -> torch.Tensor:
    """Its probability, or else its log-odds. Half precision makes probabilities add up roughly."""
    is_half = torch.equal(scores, scores.bfloat16().to(scores)) or torch.equal(
        scores, scores.half().to(scores)
    )
    sums_to_one = (scores.sum(1) - 1).abs() <= (2**-8 if is_half else 1e-6)
    are_probabilities = bool((scores >= 0).all() and sums_to_one.all())
    return scores[:, 1] if are_probabilities else scores[:, 1] - scores[:, 0]
