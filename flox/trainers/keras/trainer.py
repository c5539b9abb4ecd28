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
from flox.trainers.keras.cache import kept_model
from flox.trainers.keras.data.examples import examples_for
from flox.trainers.keras.parts import stateful_layers
from flox.trainers.keras.recipe import Recipe
from flox.trainers.keras.scoring.losses import pooled_loss
from flox.trainers.keras.scoring.own_step import check_same_loss, may_score_another_loss
from flox.trainers.keras.scoring.pooling import blank_rows, has_states, pooled
from flox.trainers.keras.scoring.predictions import Predictions, check_two_classes
from flox.trainers.keras.scoring.scores import Scores
from flox.trainers.keras.steps import limit_threads
from flox.trainers.meters import TrainingMeter
from flox.trainers.settings import TrainingSettings, setting
from flox.trainers.unused_keys import refuse_unused_keys


class KerasTrainer(Trainer):
    """Trains the compiled model that `model_fn()` returns, with its own loss and optimizer.

    A worker calls `model_fn` once in a run, and resets that model for each task.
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
            kept_model(self._recipe, lambda kept: kept.can_apply(correction)) as kept,
            models.seeded(settings.seed),
        ):
            kept.load(weights, settings.seed)
            examples = examples_for(kept, data, config)
            optimizers = kept.prepare_training(rate, correction)
            refuse_unused_keys(config, optimizers.in_force(rate))
            if correction and optimizers.corrector:
                optimizers.corrector.begin(correction, weights)

            meter, scores = TrainingMeter(), Scores(kept, is_training=True)
            for batch in examples.for_training():
                optimizers.note_rate()
                scores.run(batch)
                loss, denominator = scores.last_loss
                meter.add_step(loss, batch.rows, denominators={"loss": denominator})
            if meter.steps and not task.aborted:
                optimizers.check_used(meter.steps, config)
                optimizers.finish()
            if correction and optimizers.corrector:
                correction.gradient_sums.update(optimizers.corrector.gradient_sums())
            scores.finish()
            trained, rows = models.read(kept.variables), examples.rows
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
        with kept_model(self._recipe) as kept, models.seeded(seed):
            kept.load(weights, seed)
            examples = examples_for(kept, data, config)
            if may_score_another_loss(kept):
                check_same_loss(kept, next(examples.once()))
                kept.load(weights, seed)
            scores = Scores(kept, is_training=False, is_alone=is_alone)
            predictions = Predictions(kept.compiled, with_auc=bool(config.get("auc")))
            for batch in examples.once():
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
            with kept_model(self._recipe) as kept:
                if not kept.steps.has_run:  # Keras builds its metrics in the first step.
                    kept.carried.reset(seed=0)
                    rows = blank_rows(counts, kept.carried.batch_size or 2)
                    with suppress(Exception):  # By the time a layer refuses zeros, they are built.
                        kept.steps.test(kept.batcher(rows).take(slice(None)))
                compiled = pooled(kept.metrics.with_state(), counts)
        return {**compiled, **pooled_loss(counts), **super().summarize_own_counts(counts)}

    def buffer_names(self) -> set[str]:
        with kept_model(self._recipe) as kept:
            return kept.variables.keys() - kept.trainable.keys()

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        limit_threads(config.get("threads"))
        with kept_model(self._recipe) as kept:
            kept.load(weights, seed=0)
            for batch in examples_for(kept, data, config).check():
                if config.get("auc"):
                    check_two_classes(batch)

    def load_model(self, source: WeightsSource) -> Any:
        """A new compiled model with the weights of a run, its folder, a file or a dict."""
        weights = weights_in(source)
        model, _ = self._recipe.build()
        models.write(models.named_variables(model), weights)
        for layer in models.adapted_layers(model):
            layer.finalize_state()
        for layer in stateful_layers(model):
            layer.reset_state()
        return model
