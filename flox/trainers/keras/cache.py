"""The models that a process keeps between tasks.

Tracing a training step takes seconds, and TensorFlow never gives all of a graph's memory back.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from flox.client.correction import Correction
from flox.client.generators import turn
from flox.core.weights import Weights
from flox.trainers.keras import models
from flox.trainers.keras.carried import CarriedState
from flox.trainers.keras.compiled import Compiled
from flox.trainers.keras.data.batcher import Batcher
from flox.trainers.keras.data.targets import Targets
from flox.trainers.keras.optimizers import Optimizers
from flox.trainers.keras.recipe import GlobalSettings, Recipe
from flox.trainers.keras.scoring.metrics import Metrics
from flox.trainers.keras.steps import Steps

_MODELS_KEPT = 2

_kept: dict[Hashable, KeptModel] = {}


class KeptModel:
    def __init__(self, model: Any, settings: GlobalSettings) -> None:
        self.model = model
        self.settings = settings
        self.variables = models.named_variables(model)
        trainable = set(map(id, model.trainable_weights))
        self.trainable = {name: v for name, v in self.variables.items() if id(v) in trainable}
        self.compiled = Compiled(model)
        self.metrics = Metrics(model)
        self.carried = CarriedState(model)
        self.steps = self._new_steps()
        self._adapted = models.adapted_layers(model)
        self._statistics: list[bytes] | None = None
        self._targets: dict[Hashable, Targets] = {}
        self._optimizers: Optimizers | None = None
        self._correction_terms: Hashable = None

    def load(self, weights: Weights, seed: int) -> None:
        """Put `weights` in, and take out all that another task left in metrics and layers."""
        models.write(self.variables, weights)
        statistics = [w.tobytes() for layer in self._adapted for w in layer.get_weights()]
        if self._adapted and statistics != self._statistics:
            for layer in self._adapted:
                layer.finalize_state()
            self._statistics = statistics
            self.steps = self._new_steps()  # A graph holds what they derive as constants.
        self.carried.reset(seed)
        self.metrics.reset()

    def batcher(self, parts: Any) -> Batcher:
        return Batcher(self.model, parts, self._targets_for)

    def can_apply(self, correction: Correction | None) -> bool:
        return self._optimizers is None or self._correction_terms == _terms(correction)

    def prepare_training(
        self, learning_rate: float | None, correction: Correction | None
    ) -> Optimizers:
        if self._optimizers is None:  # Not sooner: a model that is only scored needs no slots.
            self._optimizers = Optimizers(self.model, self.trainable, correction)
            self._correction_terms = _terms(correction)
        self._optimizers.reset(learning_rate)
        return self._optimizers

    def _new_steps(self) -> Steps:
        self.model.train_function = self.model.test_function = None
        return Steps(self.model, self.compiled, self.metrics, self.carried)

    def _targets_for(self, take_x: Callable[[slice], Any]) -> Targets:
        model = self.model
        if outputs := getattr(model, "outputs", None):
            if None not in self._targets:
                tensors = outputs if isinstance(model, keras.Sequential) else model.output
                self._targets[None] = Targets(model, self.compiled, tensors)
            return self._targets[None]
        # A subclassed model does not say what it gives, and that may depend on a row's shape.
        x = take_x(slice(self.carried.batch_size or 2))
        if (key := tuple(part.shape[1:] for part in keras.tree.flatten(x))) not in self._targets:
            self._targets[key] = Targets(model, self.compiled, self._outputs_for(x))
        return self._targets[key]

    def _outputs_for(self, x: Any) -> Any:
        try:
            return self.steps.forward(x)
        except Exception:  # A model with its own step may take other inputs, or have no `call`.
            return None


@contextmanager
def kept_model(
    recipe: Recipe, suits: Callable[[KeptModel], bool] = lambda kept: True
) -> Iterator[KeptModel]:
    """The model that was built from `recipe` if it `suits`, or a new one, for this block alone."""
    with turn:
        kept = _kept.pop(recipe.key, None)
        if kept is None or not suits(kept):
            while len(_kept) >= _MODELS_KEPT:
                del _kept[next(iter(_kept))]
            kept = KeptModel(*recipe.build())
        if not kept.model.run_eagerly:  # That has no graph to keep, and state in any attribute.
            _kept[recipe.key] = kept
        with kept.settings.applied():
            yield kept


def _terms(correction: Correction | None) -> Hashable:
    return correction and (bool(correction.mu), frozenset(correction.offsets))
