"""A task's Keras metrics, gathered so that neither batches nor endpoints change the result."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from flox.core.errors import SettingsError
from flox.trainers.keras.cache import CachedModel
from flox.trainers.keras.data.batcher import NumpyBatch
from flox.trainers.keras.scoring.losses import LossTerms
from flox.trainers.keras.scoring.metrics import Logs, is_custom, is_mean, result_of
from flox.trainers.keras.scoring.padding import padding_labels
from flox.trainers.keras.scoring.pooling import is_defined, row_counts, state_counts
from flox.trainers.keras.scoring.pooling_check import PoolingCheck
from flox.trainers.keras.steps import StepResult
from flox.trainers.meters import MetricMeans

_ROWS_TRIED_IN_TRAINING = 64


class ScoreTotals:
    """Runs a task's batches, after which `finish` sets `metrics`, `denominators` and `counts`.

    `is_alone` says that no other endpoint's scores will be pooled with these.
    """

    def __init__(self, cached: CachedModel, *, is_training: bool, is_alone: bool = False) -> None:
        self.metrics: Logs = {}
        self.denominators: dict[str, float] = {}
        self.counts: dict[str, float] = {}
        self.rows = 0
        #: The latest batch's loss, and what that is a mean over.
        self.last_loss: tuple[float, float] = (math.nan, 0)
        self._padding: dict[str, int] = {}
        self._cached, self._is_training, self._is_alone = cached, is_training, is_alone
        self._losses = LossTerms()
        # A metric may give one number for a batch, which Keras counts as one whatever its rows.
        self._by_count, self._by_rows = MetricMeans(), MetricMeans()
        self._counts_rows: set[str] = set()
        self._aliases: dict[str, list[Any]] = {}
        self._first: NumpyBatch | None = None
        self._check: PoolingCheck | None = None

    def run(self, batch: NumpyBatch) -> StepResult:
        """Take the model's step on `batch`, and gather its scores."""
        if self._first is None:
            self._padding = padding_labels(self._cached, batch)
        step = self._cached.steps.run("train_step" if self._is_training else "test_step", batch)
        if self._first is None:
            self._begin(batch, step)
        self.rows += batch.rows
        tokens = {name: int(np.sum(batch.y != label)) for name, label in self._padding.items()}
        self._add_means(batch, step, tokens)
        self._aliases = {
            name: [m for m in metrics if result_of(name, m) == {name: step.logs.get(name)}]
            for name, metrics in self._aliases.items()
        }
        if self._check:
            self._check.add(step, batch.rows)
        by_terms = self._losses.add(batch, step, tokens.get("loss"))
        self.last_loss = by_terms or (step.logs["loss"], tokens.get("loss", batch.rows))
        return step

    def _add_means(self, batch: NumpyBatch, step: StepResult, tokens: dict[str, int]) -> None:
        positions = _positions(batch)
        by_count, by_rows = {}, {}
        for name, metric in self._cached.metrics.named:
            if count := step.counts.get(id(metric), 0):
                # Keras averages a row's tokens first, but rows may differ in length.
                scale = 1 if is_custom(metric) else positions
                by_count[name], by_rows[name] = count * scale, batch.rows * scale
            elif is_mean(metric) and name != "loss":
                by_count.setdefault(name, 0)
            if is_mean(metric) and count != 1 and (count or name != "loss"):
                self._counts_rows.add(name)
        self._by_count.add(step.logs, batch.rows, by_count | tokens)
        self._by_rows.add(step.logs, batch.rows, by_rows | tokens)

    def finish(self) -> None:
        if self._first is None:
            return
        for means, wanted in ((self._by_rows, False), (self._by_count, True)):
            denominators = means.denominators()
            for name, mean in means.result().items():
                if (name in self._counts_rows) == wanted:
                    self.metrics[name] = mean
                    self.denominators[name] = denominators.get(name, self.rows)
        if losses := self._losses.result():
            self.metrics |= losses
            self.denominators |= dict.fromkeys(losses, self.rows) | self._losses.denominators()
        states = self._take_states()
        unpooled = self._check_pooling()
        for names, counts in states:
            if not names & unpooled:
                self.counts |= counts | row_counts(self._first.data)
        if not self._is_training:
            self.counts |= self._losses.counts()
        renamed = self._cached.metrics.renamed
        self.metrics = renamed(self.metrics)
        self.denominators = renamed({k: n for k, n in self.denominators.items() if n != self.rows})

    def _begin(self, batch: NumpyBatch, step: StepResult) -> None:
        self._first = batch
        cached = self._cached
        named = dict(cached.metrics.named)
        # A step of the user's own may log a metric under any name.
        unlogged = [m for name, m in named.items() if name not in step.logs and not is_mean(m)]
        self._aliases = dict.fromkeys(sorted(step.logs.keys() - {"loss", *named}), unlogged)
        with_x = bool({"compute_metrics", "compute_loss"} & cached.compiled.overridden)
        is_needed = cached.metrics.has_custom_state or not self._is_training
        if cached.compiled.has_custom_code and is_needed:
            most = _ROWS_TRIED_IN_TRAINING if self._is_training else math.inf
            self._check = PoolingCheck(cached.model, cached.metrics, with_x=with_x, most_rows=most)

    def _take_states(self) -> list[tuple[set[str], dict[str, float]]]:
        """The names in the logs, and the counts, of each logged metric that is not a mean."""
        metrics, states = self._cached.metrics, []
        names = {id(metric): name for name, metric in metrics.named}
        names |= {id(found[0]): name for name, found in self._aliases.items() if found}
        for key, metric in metrics.with_state().items():
            name = names[id(metric)]
            results = result_of(name, metric)
            if not results.keys() <= self.metrics.keys():
                continue
            self.metrics |= results
            self.denominators |= dict.fromkeys(results, 0)  # No mean over endpoints is right.
            if not is_defined(metric):
                del self.metrics[name]
            (stable_name,) = metrics.renamed({name: 0})
            states.append((set(results), state_counts(key, stable_name, metric)))
        return states

    def _check_pooling(self) -> set[str]:
        """Find the custom metrics that cannot be pooled, and refuse those that would be wrong."""
        if self._check is None:
            return set()
        in_doubt = self.metrics.keys() - self._padding.keys()
        if not self._is_training and "loss" in in_doubt and self._losses.is_by_rows:
            is_compiled = "test_step" not in self._cached.compiled.overridden
            self.metrics |= self._check.loss_on_all_rows() if is_compiled else {}
        by_batch, by_endpoint = (names & in_doubt - {"loss"} for names in self._check.unpoolable())
        unpooled = by_batch | by_endpoint
        if self._is_training or not unpooled:
            return unpooled
        if by_batch and self._is_alone and self._check.is_whole:
            self.metrics |= {k: v for k, v in self._check.on_all_rows().items() if k in by_batch}
        elif by_batch or not self._is_alone:
            raise _cannot_pool_error(self._cached.metrics.renamed(dict.fromkeys(unpooled, 0.0)))
        self.denominators |= dict.fromkeys(unpooled, self.rows)
        return unpooled


def _positions(batch: NumpyBatch) -> int:
    """The tokens or pixels in a row, for a model with one output."""
    if (pair := batch.only_target) is None:
        return 1
    target, y = pair
    return math.prod(y.shape[1 : len(target.shape) - 1])


def _cannot_pool_error(names: Collection[str]) -> SettingsError:
    return SettingsError(
        f"the metric {', '.join(map(repr, sorted(names)))} is no mean over rows, and its state "
        "cannot be summed, so its value would depend on the batches and the endpoints. Have it "
        "return a value for each row, or make it a keras.Metric whose variables are sums. "
        "For a pooled AUC, set auc: true in the config"
    )
