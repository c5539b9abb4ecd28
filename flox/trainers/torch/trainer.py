"""The trainer itself: what a user gives, and what can be overridden."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flox.client.context import current_task
from flox.core.arguments import boolean
from flox.core.config import Config, watched
from flox.core.disclosure import library_message
from flox.core.errors import DataError, FloxError, SettingsError, WeightsError
from flox.core.references import CallableOrName, resolved
from flox.core.sources import MODEL, WeightsSource, weights_in
from flox.core.trainer import Evaluation, Trainer, Update, overrides
from flox.core.weights import Weights
from flox.trainers.settings import TrainingSettings
from flox.trainers.torch.batch import call, described, rows_in
from flox.trainers.torch.bench import LACKING, Bench
from flox.trainers.torch.building import COMMON_SEED, build, refuse_lightning
from flox.trainers.torch.feeds import Feed, feed_of
from flox.trainers.torch.gpu import checking_lookups, explained, tidy_gpu
from flox.trainers.torch.loop import train
from flox.trainers.torch.machine import (
    choose_device,
    limited_threads,
    own_defaults,
    repeatable_cudnn,
    seeded,
)
from flox.trainers.torch.modes import start_training
from flox.trainers.torch.optimizers import configured
from flox.trainers.torch.replica import DIGEST, Replica
from flox.trainers.torch.scoring.scorer import Scorer
from flox.trainers.torch.scoring.totals import EvaluationTotals, TrainingTotals
from flox.trainers.torch.tensors import float_dtype
from flox.trainers.torch.unsaved import UnsavedState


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
        """The loss to minimize and to report: the batch's mean, or each row's. Overridable."""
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

    def load_model(
        self, source: WeightsSource, *, untrained_private: bool = False
    ) -> torch.nn.Module:
        """The model of a run, a run's folder, a safetensors file or weights, in `eval` mode.

        Private tensors stay at the endpoints. A run gives the model that `test_data` scored, in
        which they are untrained. Other weights without them need `untrained_private=True`.
        """
        with own_defaults():
            replica = self._replica()
            shared, private = replica.imported(weights_in(source))
            if replica.private and not (
                private or untrained_private or _is_run_or_endpoint(source)
            ):
                raise WeightsError(
                    f"these weights lack the private tensors, such as {replica.private[0]!r}, "
                    "which never leave an endpoint. For its model, call load_model in a client's "
                    "hook there. To have them as model_fn builds them, pass untrained_private=True"
                )
            replica.load(shared, private)
            return replica.model.eval()

    @own_defaults()
    def initial_weights(self, seed: int) -> Weights:
        replica = self._replica(seed)
        self._refuse_other_loops(replica.model)
        if replica.bookkeeping and seed != COMMON_SEED:
            # Trained tensors may be derived from frozen ones, so both must come from one build.
            common = self._replica()
            if not np.array_equal(common.bookkeeping[DIGEST], replica.bookkeeping[DIGEST]):
                return common.weights()
        return replica.weights()

    @own_defaults()
    def import_weights(self, weights: Mapping[str, Any]) -> Weights:
        replica = self._replica()
        shared, private = replica.imported(weights)
        for name, built in replica.private_weights().items():
            if not np.array_equal(private.get(name, built), built):
                raise WeightsError(
                    f"the private tensor {name!r} does not travel, so it starts as model_fn "
                    "builds it. Load it in model_fn, or leave it out of the weights"
                )
        return shared

    @own_defaults()
    def buffer_names(self) -> set[str]:
        return self._replica().buffer_names()

    @tidy_gpu()
    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        config = watched(config)
        with self._task(weights, data, config) as (replica, feed, bench):
            start_training(replica.model)
            unsaved = UnsavedState(replica.model)
            optimizer = configured(self.make_optimizer(replica.model), config)
            totals = TrainingTotals(self.metrics_fn)
            steps, last_batch = train(replica, feed, bench, optimizer, totals, start=weights)
            update = totals.update(replica.weights(), feed.rows, steps)
            if steps and unsaved.changed():
                unsaved.check(bench, partial(self._as_loaded, replica, bench.device), last_batch)
            replica.keep_private()
            return update

    @tidy_gpu()
    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        # What is made for a step would stay on the controller's trainer, and travel with it.
        trainer = copy.copy(self) if "training_step" in self._overridden() else self
        with trainer._task(weights, data, config) as (replica, feed, bench):
            trainer._prepare_step(bench)
            totals = self._evaluation_totals(replica.model.eval(), config)
            for batch in feed.one_pass():
                totals.add(*bench.evaluate_on(batch))
            return totals.evaluation(feed.rows)

    @tidy_gpu()
    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        config, training = watched(config), config.get("split") != "test"
        with self._task(None, data, config) as (replica, feed, bench):
            replica.check_fit(weights)
            if training:
                start_training(replica.model)
                configured(self.make_optimizer(replica.model), config)
            else:
                self._prepare_step(bench)
            model = replica.model if training else replica.model.eval()
            totals = self._evaluation_totals(model, {} if training else config)
            for batch in feed.for_checking():
                try:
                    totals.add(*(bench.train_on if training else bench.evaluate_on)(batch))
                except FloxError:
                    raise
                except (IndexError, RuntimeError, TypeError, ValueError) as error:
                    cause = explained(error) or library_message(error)
                    raise DataError(
                        f"the model fails on a batch of {described(batch)}: {cause}"
                    ) from error
            totals.evaluation(feed.rows)

    def _replica(self, seed: int = COMMON_SEED) -> Replica:
        model = build(self.model_fn, seed, may_copy=not self.private)
        return Replica(model, private=self.private, share_frozen=self.share_frozen)

    @contextmanager
    def _task(
        self, weights: Weights | None, data: Any, config: Config
    ) -> Iterator[tuple[Replica, Feed, Bench]]:
        seed = TrainingSettings.from_config(config).seed
        with limited_threads(config), own_defaults():
            replica = self._replica()
            self._refuse_other_loops(replica.model)
            if weights is not None:
                replica.load(weights)
            device = choose_device(config, float_dtype(replica.model))
            replica.move_to(device)
            feed = feed_of(data, replica.model, config)
            with seeded(seed, device), repeatable_cudnn(), checking_lookups(replica.model):
                yield replica, feed, Bench(self, replica.model, device, self._overridden())

    def _prepare_step(self, bench: Bench) -> None:
        """For evaluation, as a step may use what `make_optimizer` leaves on the trainer."""
        if bench.has_own_step:
            with suppress(*LACKING):
                self.make_optimizer(bench.model)

    def _as_loaded(self, trained: Replica, device: torch.device) -> Bench:
        """A bench with the model that the next task will build from what this one saves."""
        replica = self._replica()
        replica.load(trained.weights(), trained.private_weights())
        replica.move_to(device)
        return Bench(self, replica.model, device, self._overridden())

    def _evaluation_totals(self, model: torch.nn.Module, config: Config) -> EvaluationTotals:
        return EvaluationTotals(model, self.metrics_fn, self.counts_fn, auc=bool(config.get("auc")))

    def _overridden(self) -> set[str]:
        methods = ("forward", "training_step", "make_optimizer")
        return {method for method in methods if overrides(self, TorchTrainer, method)}

    def _refuse_other_loops(self, model: torch.nn.Module) -> None:
        if not self._overridden() >= {"training_step", "make_optimizer"}:
            refuse_lightning(model)


def _is_run_or_endpoint(source: WeightsSource) -> bool:
    """Whether `source` is a run's own model, or this is the endpoint that has the rest."""
    if isinstance(source, str | os.PathLike):
        return (path := Path(source).expanduser()).is_dir() or path.name == MODEL
    try:
        return not isinstance(source, Mapping) or bool(current_task())
    except FloxError:
        return False


def _optional(argument: str, value: CallableOrName | None) -> Any:
    return None if value is None else resolved(argument, value)
