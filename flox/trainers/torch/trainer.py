"""The trainer itself: what a user gives, what can be overridden, and the training loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from flox.client.context import task_or_idle
from flox.core.arguments import boolean
from flox.core.config import Config
from flox.core.errors import ArrayError, DataError, FloxError, SettingsError
from flox.core.references import CallableOrName, resolved
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Evaluation, Trainer, Update, overrides
from flox.core.weights import Weights, as_weights
from flox.trainers.meters import TrainingMeter
from flox.trainers.settings import TrainingSettings
from flox.trainers.torch.batch import (
    call,
    described,
    on_device,
    rows_in,
    tensors_in,
    tolerating_one_row,
)
from flox.trainers.torch.correction import GradientCorrector
from flox.trainers.torch.feeds import Feed, feed_of
from flox.trainers.torch.gpu import checking_lookups, explained, tidy_gpu
from flox.trainers.torch.machine import choose_device, limited_threads, repeatable_cudnn, seeded
from flox.trainers.torch.replica import COMMON_SEED, Replica, build
from flox.trainers.torch.scoring import Score, Scorer, measured
from flox.trainers.torch.tensors import float_dtype
from flox.trainers.torch.totals import Totals


class _Bench(NamedTuple):
    """All that one task works with."""

    replica: Replica
    feed: Feed
    scorer: Scorer
    device: torch.device


class TorchTrainer(Trainer):
    """Trains the `torch.nn.Module` that `model_fn()` builds, which it does anew for each task.

    `loss_fn(outputs, targets)` is the model's own loss by default, or else cross-entropy.
    `optimizer_fn(parameters)` is plain SGD by default. `metrics_fn(outputs, targets)` gives a
    dict of means over a batch's rows, and `counts_fn(outputs, targets)` one of totals.

    `private` lists the tensors that stay at each endpoint: by name, pattern, module or class of
    module. With `share_frozen=False`, parameters that need no gradient do not travel either.
    """

    corrects_gradients = True
    reports_steps = True

    def __init__(
        self,
        model_fn: CallableOrName,
        *,
        loss_fn: CallableOrName | None = None,
        optimizer_fn: CallableOrName | None = None,
        metrics_fn: CallableOrName | None = None,
        counts_fn: CallableOrName | None = None,
        private: Sequence[str | type] = (),
        share_frozen: bool = True,
    ) -> None:
        if isinstance(model_fn, torch.nn.Module):
            raise SettingsError(
                "model_fn must build the model, so that each endpoint gets its own: pass a class "
                f"or a function, such as lambda: {type(model_fn).__name__}(...)"
            )
        if isinstance(optimizer_fn, torch.optim.Optimizer):
            raise SettingsError(
                "optimizer_fn must build the optimizer: pass a class or a function, such as "
                f"lambda parameters: {type(optimizer_fn).__name__}(parameters, ...)"
            )
        rules = [private] if isinstance(private, str | type) else private
        if not isinstance(rules, Sequence) or not all(isinstance(r, str | type) for r in rules):
            raise SettingsError(
                f"private must list names or classes of module, not {private!r:.80}"
            )
        self.model_fn = resolved("model_fn", model_fn)
        self.loss_fn = _optional("loss_fn", loss_fn)
        self.optimizer_fn = _optional("optimizer_fn", optimizer_fn)
        self.metrics_fn = _optional("metrics_fn", metrics_fn)
        self.counts_fn = _optional("counts_fn", counts_fn)
        self.private = list(rules)
        self.share_frozen = boolean("share_frozen", share_frozen)

    def forward(self, model: torch.nn.Module, batch: Any) -> tuple[Any, Any]:
        """The outputs and the targets of a batch, for the loss and the metrics. Overridable."""
        return call(model, batch)

    def training_step(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        """The loss to minimize: the batch's mean, or each row's. Overridable."""
        scorer = Scorer(self.loss_fn, next(model.parameters()).device)
        return scorer.score(*self.forward(model, batch), rows_in(batch)).loss

    def make_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        """A new optimizer for one task. Override it to group the parameters by name."""
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not parameters:
            raise SettingsError("the model has no parameter that requires a gradient")
        if self.optimizer_fn is None:
            return torch.optim.SGD(parameters, lr=TrainingSettings.from_config({}).learning_rate)
        return self.optimizer_fn(parameters)

    def load_model(self, source: WeightsSource) -> torch.nn.Module:
        """The model of a run, a run's folder, a safetensors file or weights, in `eval` mode."""
        replica = self._replica()
        replica.load(as_weights(weights_in(source)))
        return replica.model.eval()

    def initial_weights(self, seed: int) -> Weights:
        weights = self._replica(seed).weights()
        return weights if self.share_frozen else weights | self._replica().bookkeeping

    def buffer_names(self) -> set[str]:
        return self._replica().buffer_names()

    @tidy_gpu()
    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        meter, task = TrainingMeter(), task_or_idle()
        with self._bench(weights, data, config) as bench:
            replica = bench.replica
            optimizer = self._optimizer(replica.model.train(), config)
            correction = task.correction
            corrector = correction and GradientCorrector(correction, replica.trained_parameters())
            for batch in bench.feed.training():
                replica.model.zero_grad()
                score = self._score(bench, batch, training=True)
                if not score.weight:  # No position has a label, so there is nothing to learn.
                    continue
                metrics = score.accuracy() | measured("metrics_fn", self.metrics_fn, score)
                meter.add_step(score.losses, rows_in(batch), metrics)
                score.loss.backward()
                if corrector:
                    corrector.apply()
                optimizer.step()
            if not meter.steps and not task.aborted:
                raise ArrayError("y", "there is nothing to train on: every label is to be ignored")
            if corrector:
                corrector.report()
            replica.keep_private()
            rows = bench.feed.rows
            return Update(replica.weights(), rows, meter.metrics(rows), steps=meter.steps)

    @tidy_gpu()
    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        totals = Totals(self.metrics_fn, self.counts_fn)
        with self._bench(weights, data, config) as bench, torch.no_grad():
            bench.replica.model.eval()
            for batch in bench.feed.one_pass():
                totals.add(self._score(bench, batch, training=False), rows_in(batch))
            return totals.evaluation(bench.feed.rows)

    @tidy_gpu()
    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        training = config.get("split") != "test"
        with self._bench(None, data, config) as bench:
            bench.replica.check_fit(weights)
            self._optimizer(bench.replica.model.train(training), config)
            for batch in bench.feed.for_checking():
                try:
                    measured("metrics_fn", self.metrics_fn, self._score(bench, batch, training))
                except FloxError:
                    raise
                except (IndexError, RuntimeError, TypeError, ValueError) as error:
                    cause = explained(error) or error
                    raise DataError(
                        f"the model fails on a batch of {described(batch)}: {cause}"
                    ) from error

    def _replica(self, seed: int = COMMON_SEED) -> Replica:
        model = build(self.model_fn, seed)
        return Replica(model, private=self.private, share_frozen=self.share_frozen)

    @contextmanager
    def _bench(self, weights: Weights | None, data: Any, config: Config) -> Iterator[_Bench]:
        seed = TrainingSettings.from_config(config).seed
        with limited_threads(config):
            replica = self._replica()
            if weights is not None:
                replica.load(weights)
            device = choose_device(config, float_dtype(replica.model))
            replica.move_to(device)
            feed = feed_of(data, replica.model, config)
            with seeded(seed, device), repeatable_cudnn(), checking_lookups(replica.model):
                yield _Bench(replica, feed, Scorer(self.loss_fn, device), device)

    def _optimizer(self, model: torch.nn.Module, config: Config) -> torch.optim.Optimizer:
        optimizer = self.make_optimizer(model)
        if not hasattr(optimizer, "param_groups"):
            raise SettingsError(f"optimizer_fn must return an optimizer, not {optimizer!r:.80}")
        if config.get("learning_rate") is not None:
            rate = TrainingSettings.from_config(config).learning_rate
            highest = max(group["lr"] or 0 for group in optimizer.param_groups)
            for group in optimizer.param_groups:  # Groups keep their ratios.
                group["lr"] = rate * (group["lr"] / highest) if highest else rate
        return optimizer

    def _score(self, bench: _Bench, batch: Any, training: bool) -> Score:
        model, rows = bench.replica.model, rows_in(batch)
        batch = on_device(batch, bench.device)
        with tolerating_one_row(model) if training and rows == 1 else nullcontext():
            if training and overrides(self, TorchTrainer, "training_step"):
                score = Score.of_loss(self.training_step(model, batch), rows, "training_step")
            else:
                score = bench.scorer.score(*self.forward(model, batch), rows)
        if training and not score.loss.requires_grad:
            raise SettingsError("the loss has no gradient: it does not depend on a trained tensor")
        # Some models take NaN for a missing value, so the data is blamed only if the loss suffers.
        diverged = score.weight and not score.loss.isfinite()
        if diverged and not all(tensor.isfinite().all() for tensor in tensors_in(batch)):
            raise DataError("the data holds NaN or infinity, and so the loss is not finite")
        return score


def _optional(argument: str, value: CallableOrName | None) -> Any:
    return None if value is None else resolved(argument, value)
