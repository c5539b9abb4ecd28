"""A model's optimizers: as new for each task, at its rate, and with its gradients corrected."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from flox.client.correction import Correction
from flox.core.weights import Weights
from flox.trainers.keras.models import read

_OWN_RATE = -1.0


class Optimizers:
    """All that a task may change is in variables, so that one traced graph serves every task."""

    def __init__(self, model: Any, trainable: dict[str, Any], like: Correction | None) -> None:
        self._trainable = list(trainable.values())
        # A model with its own train_step may have several, as a GAN does.
        found = {id(o): o for o in vars(model).values() if isinstance(o, keras.Optimizer)}
        self._outer = list(found.values())
        # Under mixed precision, the inner one gets the true gradients.
        inner = list(map(_inner, self._outer))
        self._rates = [_rate_variable(optimizer) for optimizer in inner]
        self.corrector = Corrector(_inner(model.optimizer), trainable, like) if like else None
        if self.corrector:
            for optimizer in inner:
                optimizer.apply = partial(self.corrector.apply, optimizer, optimizer.apply)
        for optimizer in self._outer:
            if not optimizer.built:
                optimizer.build(self._trainable)
        self._at_first = [(v, _compact(v)) for o in self._outer for v in o.variables]

    def reset(self, learning_rate: float | None) -> None:
        for variable, value in self._at_first:
            variable.assign(np.broadcast_to(value, tuple(variable.shape)))
        if learning_rate is not None:
            for rate in self._rates:
                rate.assign(learning_rate)

    def finish(self) -> None:
        """As the end of `model.fit`: where weights are averaged (`use_ema`), take the average."""
        for optimizer in self._outer:
            optimizer.finalize_variable_values(self._trainable)


class Corrector:
    """Adds a `Correction` to the gradients that `train_step` hands to an optimizer."""

    def __init__(self, owner: Any, trainable: dict[str, Any], like: Correction) -> None:
        def zeros(wanted: Callable[[str], object]) -> dict[str, Any]:
            # An optimizer's variables are reset with it, and JAX carries them through a step.
            chosen = ((name, v) for name, v in trainable.items() if wanted(name))
            return {name: owner.add_variable_from_reference(v, "correction") for name, v in chosen}

        self._names = {id(variable): name for name, variable in trainable.items()}
        self._mu = owner.add_variable((), name="mu")
        self._start = zeros(lambda name: like.mu)
        self._offsets, self._sums = (zeros(like.offsets.__contains__) for _ in range(2))

    def begin(self, correction: Correction, weights: Weights) -> None:
        self._mu.assign(correction.mu)
        for variables, values in ((self._start, weights), (self._offsets, correction.offsets)):
            for name, variable in variables.items():
                variable.assign(values[name])

    def gradient_sums(self) -> Weights:
        return read(self._sums)

    def apply(
        self,
        optimizer: Any,
        usual_apply: Callable[..., Any],
        grads: Sequence[Any],
        trainable_variables: Sequence[Any] | None = None,
    ) -> Any:
        variables = list(trainable_variables or optimizer._trainable_variables)
        scale = optimizer.loss_scale_factor or 1
        corrected = [
            None if gradient is None else self._corrected(gradient, variable, scale)
            for gradient, variable in zip(grads, variables, strict=True)
        ]
        return usual_apply(corrected, variables)

    def _corrected(self, gradient: Any, variable: Any, scale: float) -> Any:
        name = self._names[id(variable)]
        # Adding to zeros makes an embedding's sparse gradient a dense one.
        gradient = ops.divide(ops.add(ops.zeros(variable.shape, variable.dtype), gradient), scale)
        if name in self._offsets:
            self._sums[name].assign_add(gradient)
            gradient = ops.add(gradient, self._offsets[name])
        if name in self._start:
            drift = ops.subtract(variable, self._start[name])
            gradient = ops.add(gradient, ops.cast(self._mu, variable.dtype) * drift)
        return ops.multiply(gradient, scale)


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _rate_variable(optimizer: Any) -> Any:
    """The variable that sets the rate. A schedule has none, so it gets one that overrules it."""
    own = optimizer._learning_rate
    if isinstance(own, keras.Variable):
        return own
    rate = optimizer.add_variable((), keras.initializers.Constant(_OWN_RATE), name="fixed_rate")
    is_schedule = isinstance(own, keras.optimizers.schedules.LearningRateSchedule)

    def current() -> Any:
        fixed = ops.convert_to_tensor(rate)  # JAX takes no variable for a tensor.
        usual = own(ops.convert_to_tensor(optimizer.iterations)) if is_schedule else own()
        return ops.where(ops.equal(fixed, _OWN_RATE), usual, fixed)

    optimizer.learning_rate = current
    return rate


def _compact(variable: Any) -> Any:
    """Its value: as one number if all are the same, as they are in a new optimizer."""
    value = np.array(ops.convert_to_numpy(variable))
    return value.flat[0] if value.size and (value == value.flat[0]).all() else value
