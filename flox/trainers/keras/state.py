"""The state outside a model's weights, which must not pass from one task to the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from flox.core.seeds import derive_seed
from flox.trainers.keras import models


class ExtraState:
    """A model's seeds, its recurrent layers' states, and other variables that are not weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        weights = set(map(id, model.weights))
        generators = [g.state for g in models.find_all(model, keras.random.SeedGenerator)]
        seeds = {id(v): v for v in (*model.variables, *generators) if id(v) not in weights}
        self._seeds = list(seeds.values())
        self._global_seed: Any = None
        self._recurrent = keras.tree.flatten([rnn.states for rnn in models.stateful_layers(model)])
        self._others: dict[int, tuple[Any, Any]] = {}
        self.track(models.find_all(model, keras.Variable))

    @property
    def batch_size(self) -> int | None:
        """The only batch size that the model takes, if it has stateful layers."""
        return self._recurrent[0].shape[0] if self._recurrent else None

    def track(self, variables: Iterable[Any]) -> None:
        """Have `reset` restore these to their present values, unless other code resets them."""
        optimizers = models.find_all(self._model, keras.Optimizer)
        slots = [variable for optimizer in optimizers for variable in optimizer.variables]
        known = [*self._model.variables, *self._seeds, *self._recurrent, *slots]
        ids = {id(each) for variable in known for each in (variable, variable.value)}
        for variable in variables:
            if id(variable) not in ids and id(variable) not in self._others:
                self._others[id(variable)] = variable, models.snapshot(variable)

    def reset(self, seed: int) -> None:
        for variable, value in self._others.values():
            models.restore(variable, value)
        for variable in self._recurrent:
            variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
        for place, state in enumerate(self._seeds):
            state.assign(np.array([derive_seed(seed, place), 0]))
        # `keras.random` draws from this when given no seed. A graph keeps the one that it saw.
        module = _seed_generators()
        self._global_seed = self._global_seed or module.global_seed_generator()
        module.global_state.set_global_attribute("global_seed_generator", self._global_seed)
        if module.global_seed_generator() is not self._global_seed:  # Each thread has its own.
            raise models.unsupported_keras("seed keras.random")
        self._global_seed.state.assign(np.array([seed, 0]))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Restore the state after the block, for a forward pass that must not count as a step."""
        variables = [*self._recurrent, *self._seeds, *(v for v, _ in self._others.values())]
        variables += [self._global_seed.state] if self._global_seed else []
        before = [(variable, models.snapshot(variable)) for variable in variables]
        try:
            yield
        finally:
            for variable, value in before:
                models.restore(variable, value)


def _seed_generators() -> Any:
    """Keras's private seed module. The public `set_random_seed` cannot reach a traced graph."""
    try:
        from keras.src.random import seed_generator

        seed_generator.global_seed_generator, seed_generator.global_state  # noqa: B018
    except (ImportError, AttributeError):
        raise models.unsupported_keras("seed keras.random") from None
    return seed_generator
