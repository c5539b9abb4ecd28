"""A cache of the models that a process has built, so that later tasks reuse them.

Tracing a training step takes seconds, and TensorFlow never gives all of a graph's memory back.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from flox.client.generators import turn
from flox.core.correction import Correction
from flox.core.weights import Weights
from flox.trainers.keras import models
from flox.trainers.keras.compile_info import CompileInfo
from flox.trainers.keras.data.batcher import ArrayBatcher
from flox.trainers.keras.data.targets import Targets
from flox.trainers.keras.optimizers import ModelOptimizers
from flox.trainers.keras.recipe import GlobalSettings, Recipe
from flox.trainers.keras.scoring.metrics import ModelMetrics
from flox.trainers.keras.state import ExtraState
from flox.trainers.keras.steps import StepRunner

_CACHE_SIZE = 2

_cache: dict[Hashable, CachedModel] = {}


class CachedModel:
    """A built model, with its traced steps and all that resets it between tasks."""

    def __init__(self, model: Any, settings: GlobalSettings) -> None:
        self.model = model
        self.settings = settings
        self.variables = models.named_variables(model)
        trainable = set(map(id, model.trainable_weights))
        self.trainable = {name: v for name, v in self.variables.items() if id(v) in trainable}
        self.compiled = CompileInfo(model)
        self.metrics = ModelMetrics(model)
        self.state = ExtraState(model)
        self.steps = self._new_steps()
        self._adapted = models.adapted_layers(model)
        self._statistics: list[bytes] | None = None
        self._targets: dict[Hashable, Targets] = {}
        self._optimizers: ModelOptimizers | None = None
        self._correction_terms: Hashable = None

    def load(self, weights: Weights, seed: int) -> None:
        """Load `weights`, and clear all that another task left in the metrics and the layers."""
        models.write(self.variables, weights)
        statistics = [w.tobytes() for layer in self._adapted for w in layer.get_weights()]
        if self._adapted and statistics != self._statistics:
            for layer in self._adapted:
                layer.finalize_state()
            self._statistics = statistics
            self.steps = self._new_steps()  # A graph holds what they derive as constants.
        self.state.reset(seed)
        self.metrics.reset()

    def batcher(self, arrays: Any) -> ArrayBatcher:
        return ArrayBatcher(self.model, arrays, self._targets_for)

    def can_apply(self, correction: Correction | None) -> bool:
        return self._optimizers is None or self._correction_terms == _terms(correction)

    def prepare_training(
        self, learning_rate: float | None, correction: Correction | None
    ) -> ModelOptimizers:
        if self._optimizers is None:  # Not sooner: a model that is only scored needs no slots.
            self._optimizers = ModelOptimizers(self.model, self.trainable, correction)
            self._correction_terms = _terms(correction)
        self._optimizers.reset(learning_rate)
        return self._optimizers

    def _new_steps(self) -> StepRunner:
        self.model.train_function = self.model.test_function = None
        return StepRunner(self.model, self.compiled, self.metrics, self.state)

    def _targets_for(self, take_x: Callable[[slice], Any]) -> Targets:
        model = self.model
        if outputs := getattr(model, "outputs", None):
            if None not in self._targets:
                tensors = outputs if isinstance(model, keras.Sequential) else model.output
                self._targets[None] = Targets(model, self.compiled, tensors)
            return self._targets[None]
        # A subclassed model does not say what it gives, and that may depend on a row's shape.
        x = take_x(slice(self.state.batch_size or 2))
        if (key := tuple(part.shape[1:] for part in keras.tree.flatten(x))) not in self._targets:
            self._targets[key] = Targets(model, self.compiled, self._outputs_for(x))
        return self._targets[key]

    def _outputs_for(self, x: Any) -> Any:
        try:
            return self.steps.forward(x)
        except Exception:  # A model with its own step may take other inputs, or have no `call`.
            return None


@contextmanager
def cached_model(
    recipe: Recipe, is_usable: Callable[[CachedModel], bool] = lambda cached: True
) -> Iterator[CachedModel]:
    """Lend the block the cached model of `recipe` if it `is_usable`, or else a new one."""
    with turn:
        cached = _cache.pop(recipe.key, None)
        if cached is None or not is_usable(cached):
            while len(_cache) >= _CACHE_SIZE:
                del _cache[next(iter(_cache))]
            cached = CachedModel(*recipe.build())
        if not cached.model.run_eagerly:  # An eager one has no graph, and may keep state anywhere.
            _cache[recipe.key] = cached
        with cached.settings.applied():
            yield cached


def _terms(correction: Correction | None) -> Hashable:
    return correction and (bool(correction.mu), frozenset(correction.offsets))
