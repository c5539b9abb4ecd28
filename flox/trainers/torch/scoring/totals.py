"""A task's scores, gathered batch by batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from flox.core.trainer import Evaluation, Update
from flox.core.weights import Weights
from flox.trainers.meters import TrainingMeter
from flox.trainers.torch.scoring.losses import Losses, Replay
from flox.trainers.torch.scoring.measures import Measure
from flox.trainers.torch.scoring.predictions import Accuracy, Auc, Perplexity
from flox.trainers.torch.scoring.scorer import Score


class TrainingTotals:
    def __init__(self, metrics_fn: Callable[..., Any] | None) -> None:
        self._losses = Losses()
        self._accuracy = Accuracy(by_class=False)
        self._metrics = Measure("metrics_fn", metrics_fn)
        self._rows = 0

    def add(self, score: Score, rows: int, replay: Replay | None) -> None:
        self._losses.add(score, rows, replay)
        self._accuracy.add(score)
        self._metrics.add(score, rows)
        self._rows += rows

    def update(self, weights: Weights, samples_count: int, steps: int) -> Update:
        meter = TrainingMeter()
        for losses, weight, rows, *_ in self._losses.batches():
            meter.add_step(losses, rows, denominators={"loss": weight})
        metrics, denominators = meter.metrics(samples_count), meter.denominators(samples_count)
        for name, (mean, count) in (self._accuracy.means() | self._metrics.means()).items():
            metrics[name] = mean
            if count != self._rows:
                denominators[name] = count * samples_count / self._rows
        return Update(weights, samples_count, metrics, steps=steps, denominators=denominators)


class EvaluationTotals:
    def __init__(
        self,
        model: torch.nn.Module,
        metrics_fn: Callable[..., Any] | None,
        counts_fn: Callable[..., Any] | None,
        *,
        auc: bool,
    ) -> None:
        self._losses = Losses()
        self._accuracy = Accuracy(by_class=counts_fn is None)
        self._counters: list[Accuracy | Perplexity | Auc] = [self._accuracy, Perplexity(model)]
        self._counters += [Auc()] if auc else []
        self._metrics = Measure("metrics_fn", metrics_fn)
        self._counts = Measure("counts_fn", counts_fn)

    def add(self, score: Score, rows: int, replay: Replay | None) -> None:
        self._losses.add(score, rows, replay)
        for counter in self._counters:
            counter.add(score)
        self._metrics.add(score, rows)
        self._counts.add(score, rows)

    def evaluation(self, rows: int) -> Evaluation:
        means = {"loss": self._losses.mean()} | self._accuracy.means() | self._metrics.means()
        counts = {name: n for counter in self._counters for name, n in counter.counts().items()}
        return Evaluation(
            rows,
            {name: mean for name, (mean, count) in means.items() if count},
            counts=(counts | self._counts.totals()) or None,
            denominators={name: n for name, (_, n) in means.items() if n and n != rows},
        )
