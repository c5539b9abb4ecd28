"""The state outside a model's weights, which must not pass from one task to the next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from flox.core.errors import FloxError
from flox.core.seeds import derive_seed
from flox.trainers.keras.models import compact, fill
from flox.trainers.keras.parts import parts_of, stateful_layers


class CarriedState:
    """Seeds, the states of recurrent layers, and any other variable that a step uses."""

    def __init__(self, model: Any) -> None:
        self._model = model
        weights = set(map(id, model.weights))
        generators = [g.state for g in parts_of(model, keras.random.SeedGenerator)]
        seeds = {id(v): v for v in (*model.variables, *generators) if id(v) not in weights}
        self._seeds = list(seeds.values())
        self._global_seed: Any = None
        self._recurrent = keras.tree.flatten([rnn.states for rnn in stateful_layers(model)])
        self._others: dict[int, tuple[Any, Any]] = {}
        self.note(parts_of(model, keras.Variable))

    @property
    def batch_size(self) -> int | None:
        """The only one that the model takes, if its layers carry state between batches."""
        return self._recurrent[0].shape[0] if self._recurrent else None

    def note(self, variables: Iterable[Any]) -> None:
        """Have `reset` give these the values that they have now, unless it is another's job."""
        optimizers = parts_of(self._model, keras.Optimizer)
        slots = [variable for optimizer in optimizers for variable in optimizer.variables]
        known = [*self._model.variables, *self._seeds, *self._recurrent, *slots]
        ids = {id(each) for variable in known for each in (variable, variable.value)}
        for variable in variables:
            if id(variable) not in ids and id(variable) not in self._others:
                self._others[id(variable)] = variable, compact(variable)

    def reset(self, seed: int) -> None:
        for variable, value in self._others.values():
            fill(variable, value)
        for variable in self._recurrent:
            variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
        for place, state in enumerate(self._seeds):
            state.assign(np.array([derive_seed(seed, place), 0]))
        # `keras.random` draws from this when given no seed. A graph keeps the one that it saw.
        self._global_seed = self._global_seed or _seed_generators().global_seed_generator()
        _share_with_this_thread(self._global_seed)
        self._global_seed.state.assign(np.array([seed, 0]))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """For a forward pass that is no step, and so must move no seed and no layer on."""
        variables = [*self._recurrent, *self._seeds, *(v for v, _ in self._others.values())]
        variables += [self._global_seed.state] if self._global_seed else []
        before = [(variable, compact(variable)) for variable in variables]
        try:
            yield
        finally:
            for variable, value in before:
                fill(variable, value)


def _share_with_this_thread(generator: Any) -> None:
    _seed_generators().global_state.set_global_attribute("global_seed_generator", generator)
    if _seed_generators().global_seed_generator() is not generator:
        raise _unknown_keras()


def _seed_generators() -> Any:
    """A private module: the public `set_random_seed` cannot reach into a traced graph."""
    try:
        from keras.src.random import seed_generator

        seed_generator.global_seed_generator, seed_generator.global_state  # noqa: B018
    except (ImportError, AttributeError):
        raise _unknown_keras() from None
    return seed_generator


def _unknown_keras() -> FloxError:
    return FloxError(
        f"flox cannot seed keras.random in Keras {keras.__version__}. "
        "Install a newer flox, or an older Keras"
    )
