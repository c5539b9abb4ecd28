"""The trainer for Keras models."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import keras

from flox.client.context import task_or_idle
from flox.core.config import Config, watched
from flox.core.errors import SettingsError
from flox.core.references import CallableOrName, resolved
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Evaluation, Trainer, Update
from flox.core.weights import Weights
from flox.trainers.keras import models
from flox.trainers.keras.cache import cached_model
from flox.trainers.keras.data.adapters import adapter_for
from flox.trainers.keras.models import stateful_layers
from flox.trainers.keras.recipe import Recipe
from flox.trainers.keras.scoring.custom_step import check_same_loss, may_score_another_loss
from flox.trainers.keras.scoring.losses import pooled_loss
from flox.trainers.keras.scoring.pooling import has_states, pooled, zero_rows
from flox.trainers.keras.scoring.predictions import ClassMetrics, check_two_classes
from flox.trainers.keras.scoring.scores import ScoreTotals
from flox.trainers.keras.steps import limit_threads
from flox.trainers.meters import TrainingMeter
from flox.trainers.settings import TrainingSettings, setting
from flox.trainers.unused_keys import refuse_unused_keys


class KerasTrainer(Trainer):
    """Trains a compiled Keras 3 model with its own loss, metrics, optimizer and `train_step`.

    The data is `(x, y)`, `(x, y, sample_weight)`, a `tf.data.Dataset` or a `keras.utils.PyDataset`.
    A worker builds the model once in a run, and resets it and its optimizer for each task.

    Args:
        model_fn: Returns a new, built and compiled model at each call. It may be `"module:name"`.

    Config keys:
        epochs: Passes over the data in each task. Default: 1.
        local_steps: Exactly this many batches, in place of `epochs`.
        batch_size: Rows in a batch, also for evaluation. Default: a dataset's own, else 32.
        learning_rate: Replaces the optimizer's own rate or schedule.
        auc: Whether to add AUC to the evaluation of a model with one output for two classes.
        threads: TensorFlow's threads, which a worker's first task fixes.
    """

    corrects_gradients = True
    reports_steps = True

    def __init__(self, model_fn: CallableOrName) -> None:
        if isinstance(model_fn, keras.Model):
            raise SettingsError(
                "model_fn must be a function that builds and compiles the model, not the model: "
                "each endpoint builds its own"
            )
        self.model_fn = resolved("model_fn", model_fn)
        # Stored runs record this attribute and its class by name, to notice a changed trainer.
        self._recipe = Recipe(self.model_fn)

    def initial_weights(self, seed: int) -> Weights:
        # Every run begins here, and `model_fn` may read code or values that have since changed.
        self._recipe = Recipe(self.model_fn, self._recipe)
        return self._recipe.initial_weights(seed)

    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        config = watched(config)
        settings, task = TrainingSettings.from_config(config), task_or_idle()
        rate = None if config.get("learning_rate") is None else settings.learning_rate
        correction = task.correction
        limit_threads(config.get("threads"))
        with (
            cached_model(self._recipe, lambda cached: cached.can_apply(correction)) as cached,
            models.seeded(settings.seed),
        ):
            cached.load(weights, settings.seed)
            adapter = adapter_for(cached, data, config)
            optimizers = cached.prepare_training(rate, correction)
            refuse_unused_keys(config, optimizers.settings_in_use(rate))
            if correction and optimizers.corrector:
                optimizers.corrector.begin(correction, weights)

            meter, scores = TrainingMeter(), ScoreTotals(cached, is_training=True)
            for batch in adapter.for_training():
                optimizers.observe_rate()
                scores.run(batch)
                loss, denominator = scores.last_loss
                meter.add_step(loss, batch.rows, denominators={"loss": denominator})
            if meter.steps and not task.aborted:
                optimizers.check_used(meter.steps, config)
                optimizers.finish()
            if correction and optimizers.corrector:
                correction.gradient_sums.update(optimizers.corrector.gradient_sums())
            scores.finish()
            trained, rows = models.read(cached.variables), adapter.rows
        # Like the update's weight, these count each row once, however many steps saw it.
        share = rows / max(scores.rows, 1)
        return Update(
            trained,
            rows,
            meter.metrics(rows) | scores.metrics,
            steps=meter.steps,
            counts={name: total * share for name, total in scores.counts.items()} or None,
            denominators={name: n * share for name, n in scores.denominators.items()},
        )

    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        limit_threads(config.get("threads"))
        task, seed = task_or_idle(), setting(config, "seed", 0)
        is_alone = "endpoint" not in config or config.get("endpoint_count") == 1
        with cached_model(self._recipe) as cached, models.seeded(seed):
            cached.load(weights, seed)
            adapter = adapter_for(cached, data, config)
            if may_score_another_loss(cached):
                check_same_loss(cached, next(adapter.one_pass()))
                cached.load(weights, seed)
            scores = ScoreTotals(cached, is_training=False, is_alone=is_alone)
            predictions = ClassMetrics(cached.compiled, with_auc=bool(config.get("auc")))
            for batch in adapter.one_pass():
                if task.aborted:
                    break
                predictions.add(batch, scores.run(batch))
            scores.finish()
        accuracy = predictions.accuracy
        denominators = {k: n for k, n in scores.denominators.items() if k not in accuracy.result()}
        return Evaluation(
            scores.rows,
            scores.metrics | accuracy.result(),
            counts=scores.counts | predictions.counts() or None,
            denominators=denominators | accuracy.denominators(),
        )

    def summarize_own_counts(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        compiled = {}
        if has_states(counts):
            with cached_model(self._recipe) as cached:
                if not cached.steps.has_run:  # Keras builds its metrics in the first step.
                    cached.state.reset(seed=0)
                    rows = zero_rows(counts, cached.state.batch_size or 2)
                    with suppress(Exception):  # By the time a layer refuses zeros, they are built.
                        cached.steps.run("test_step", cached.batcher(rows).take(slice(None)))
                compiled = pooled(cached.metrics.with_state(), counts)
        return {**compiled, **pooled_loss(counts), **super().summarize_own_counts(counts)}

    def buffer_names(self) -> set[str]:
        with cached_model(self._recipe) as cached:
            return cached.variables.keys() - cached.trainable.keys()

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        limit_threads(config.get("threads"))
        with cached_model(self._recipe) as cached:
            cached.load(weights, seed=0)
            for batch in adapter_for(cached, data, config).for_checking():
                if config.get("auc"):
                    check_two_classes(batch)

    def load_model(self, source: WeightsSource) -> Any:
        """Return a new compiled model with the given weights.

        Args:
            source: A `Run`, a run's folder, a safetensors file or a dict of weights.
        """
        weights = weights_in(source)
        model, _ = self._recipe.build()
        models.write(models.named_variables(model), weights)
        for layer in models.adapted_layers(model):
            layer.finalize_state()
        for layer in stateful_layers(model):
            layer.reset_state()
        return model
