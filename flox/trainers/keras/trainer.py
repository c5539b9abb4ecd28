"""The trainer for Keras models."""

from __future__ import annotations

import uuid
from typing import Any

import keras

from flox.client.context import task_or_idle
from flox.core.config import Config
from flox.core.errors import SettingsError
from flox.core.metrics.confusion import Confusion
from flox.core.references import CallableOrName, resolved
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Evaluation, Trainer, Update
from flox.core.weights import Weights
from flox.trainers.keras import models
from flox.trainers.keras.cache import kept_model, turn
from flox.trainers.keras.examples import examples_for, rows_in
from flox.trainers.keras.steps import Logs, limit_threads
from flox.trainers.meters import Means, TrainingMeter
from flox.trainers.settings import TrainingSettings, setting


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
        # All copies of this trainer share it, and find the model that a process keeps by it.
        self._key = uuid.uuid4()

    def initial_weights(self, seed: int) -> Weights:
        # Every run begins here, and `model_fn` may read code or values that have since changed.
        self._key = uuid.uuid4()
        with turn, models.seeded(seed):
            return models.read(models.named_variables(models.build(self.model_fn)))

    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        settings = TrainingSettings.from_config(config)
        rate = None if config.get("learning_rate") is None else settings.learning_rate
        correction = task_or_idle().correction
        limit_threads(config.get("threads"))
        with (
            kept_model(self._key, self.model_fn, lambda kept: kept.can_apply(correction)) as kept,
            models.seeded(settings.seed),
        ):
            kept.load(weights, settings.seed)
            examples = examples_for(kept.model, data, config)
            optimizers = kept.prepare_training(rate, correction, settings.seed)
            if correction and optimizers.corrector:
                optimizers.corrector.begin(correction, weights)

            meter, logs = TrainingMeter(), Logs()
            for batch in examples.for_training():
                logs = kept.steps.train(batch)
                meter.add_step(logs["loss"], rows_in(batch))
            if meter.steps:
                optimizers.finish()
            if correction and optimizers.corrector:
                correction.gradient_sums.update(optimizers.corrector.gradient_sums())
            trained, rows = models.read(kept.variables), examples.rows
        return Update(trained, rows, logs | meter.metrics(rows), steps=meter.steps)

    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        limit_threads(config.get("threads"))
        task, seed = task_or_idle(), setting(config, "seed", 0)
        loss, accuracy, logs, confusion = Means(), Means(), Logs(), None
        with kept_model(self._key, self.model_fn) as kept, models.seeded(seed):
            kept.load(weights, seed)
            examples = examples_for(kept.model, data, config)
            for batch in examples.once():
                if task.aborted:
                    break
                logs = kept.steps.test(batch)
                loss.add({"loss": logs["loss"]}, rows_in(batch))
                if classes := examples.classes:
                    (outputs,) = keras.tree.flatten(kept.steps.predict(batch[0]))
                    predicted, labels = classes.compare(outputs, batch[1])
                    confusion = confusion or Confusion(classes.count)
                    confusion.add(predicted, labels)
                    if len(labels):
                        accuracy.add({"accuracy": (predicted == labels).mean()}, len(labels))
        metrics = logs | loss.result() | accuracy.result()
        return Evaluation(loss.rows, metrics, counts=confusion.counts() if confusion else None)

    def buffer_names(self) -> set[str]:
        with kept_model(self._key, self.model_fn) as kept:
            return kept.variables.keys() - kept.trainable.keys()

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        limit_threads(config.get("threads"))
        with kept_model(self._key, self.model_fn) as kept:
            kept.load(weights, seed=0)
            examples_for(kept.model, data, config).check()

    def load_model(self, source: WeightsSource) -> Any:
        """A new compiled model with the weights of a run, its folder, a file or a dict."""
        weights = weights_in(source)
        with turn:
            model = models.build(self.model_fn)
        models.write(models.named_variables(model), weights)
        return model
