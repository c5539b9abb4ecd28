"""Resetting a model's optimizers for each task, setting their rate, and correcting gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from flox.client.context import task_or_idle
from flox.core.config import Config
from flox.core.correction import Correction
from flox.core.errors import SettingsError
from flox.core.weights import Weights
from flox.trainers.keras.models import find_all, read, restore, snapshot

_OWN_RATE = -1.0
_LOSS_SCALE = "keras.loss_scale."


class ModelOptimizers:
    """A model's optimizers. All that a task changes is in variables, so one graph serves all."""

    def __init__(
        self, model: Any, trainable: dict[str, Any], correction: Correction | None
    ) -> None:
        self._trainable = list(trainable.values())
        self._main = model.optimizer
        # A model with its own train_step may have several, as a GAN does.
        found = find_all(model, keras.Optimizer)
        wrapped = {id(_inner(o)) for o in found if _inner(o) is not o}
        self._outer = [optimizer for optimizer in found if id(optimizer) not in wrapped]
        # Under mixed precision, the inner one gets the true gradients.
        self._inner = list(map(_inner, self._outer))
        self._own_settings = _settings(self._inner)
        self._is_scheduled = not isinstance(self._main.learning_rate, keras.Variable)
        self._is_held_at_zero = False
        self._rates = [_rate_variable(optimizer) for optimizer in self._inner]
        owner = _inner(self._main)
        self.corrector = OptimizerCorrector(owner, trainable, correction) if correction else None
        self._used: dict[int, Any] = {}
        for outer, inner in zip(self._outer, self._inner, strict=True):
            if self.corrector:
                inner.apply = partial(self.corrector.apply, inner, inner.apply, self._trainable)
            for optimizer in {id(outer): outer, id(inner): inner}.values():
                optimizer.apply = partial(self._record_use, inner, optimizer.apply)
            if not outer.built:
                outer.build(self._trainable)
        self._initial = [(v, snapshot(v)) for o in self._outer for v in o.variables]
        self._scalers = [o for o in self._outer if hasattr(o, "dynamic_scale")]

    def reset(self, learning_rate: float | None) -> None:
        for variable, value in self._initial:
            restore(variable, value)
        self._is_held_at_zero = self._is_scheduled and learning_rate is None
        if learning_rate is not None:
            for rate in self._rates:
                rate.assign(learning_rate)
        for place, scaler in enumerate(self._scalers):
            if (scale := task_or_idle().state.get(f"{_LOSS_SCALE}{place}")) is not None:
                scaler.dynamic_scale.assign(scale)

    def settings_in_use(self, learning_rate: float | None) -> dict[str, list[object]]:
        """The optimizers' rates, names, momenta and weight decays, for `refuse_unused_keys`."""
        rates: dict[str, list[object]] = {"learning_rate": [learning_rate]}
        return self._own_settings | ({} if learning_rate is None else rates)

    def observe_rate(self) -> None:
        """Record whether the schedule has left a rate of 0. Call it before each step."""
        if self._is_held_at_zero and float(ops.convert_to_numpy(self._main.learning_rate)):
            self._is_held_at_zero = False

    def check_used(self, steps: int, config: Config) -> None:
        """Raise if `steps` steps went without what the config or the strategy asked for."""
        if not self._used and (self.corrector or config.get("learning_rate") is not None):
            asked = "the strategy's correction" if self.corrector else "the config's learning_rate"
            raise SettingsError(
                f"train_step uses no optimizer that is an attribute of the model, so {asked} "
                "cannot be applied"
            )
        needed = max((o.gradient_accumulation_steps or 1 for o in self._used.values()), default=1)
        if steps < needed and not task_or_idle().is_balanced:
            raise SettingsError(
                f"the optimizer has gradient_accumulation_steps={needed}, but this task has only "
                f"{steps} batches, so the model would never change. Raise epochs or local_steps, "
                "or lower batch_size"
            )
        uses_main = id(_inner(self._main)) in self._used
        if self._is_held_at_zero and uses_main and not task_or_idle().is_balanced:
            raise SettingsError(
                f"the optimizer's schedule starts anew in each task, and its rate is 0 for all "
                f"{steps} of this task's batches, so the model would never change. Raise epochs "
                "or local_steps, or make config a function of the round that sets learning_rate"
            )

    def finish(self) -> None:
        """End as `model.fit` does, by taking the average of `use_ema`, and save loss scales."""
        if id(_inner(self._main)) in self._used:
            self._main.finalize_variable_values(self._trainable)
        # Steps are skipped until the scale has settled, which may take longer than a round.
        for place, scaler in enumerate(self._scalers):
            state, key = task_or_idle().state, f"{_LOSS_SCALE}{place}"
            scale = np.array(ops.convert_to_numpy(scaler.dynamic_scale))
            if scale != scaler.initial_scale or key in state:
                state[key] = scale

    def _record_use(self, inner: Any, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._used[id(inner)] = inner
        return apply(*args, **kwargs)


class OptimizerCorrector:
    """Adds a `Correction` to the gradients that `train_step` hands to an optimizer."""

    def __init__(self, owner: Any, trainable: dict[str, Any], correction: Correction) -> None:
        def zeros(wanted: Callable[[str], object]) -> dict[str, Any]:
            # An optimizer's variables are reset with it, and JAX carries them through a step.
            chosen = ((name, v) for name, v in trainable.items() if wanted(name))
            return {name: owner.add_variable_from_reference(v, "correction") for name, v in chosen}

        self._names = {id(variable): name for name, variable in trainable.items()}
        self._mu = owner.add_variable((), name="mu")
        self._start = zeros(lambda name: correction.mu)
        self._offsets, self._sums = (zeros(correction.offsets.__contains__) for _ in range(2))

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
        all_variables: Sequence[Any],
        grads: Sequence[Any],
        trainable_variables: Sequence[Any] | None = None,
    ) -> Any:
        variables = list(trainable_variables or all_variables)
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
    if isinstance(optimizer.learning_rate, keras.Variable):
        return optimizer.learning_rate
    rate = optimizer.add_variable((), keras.initializers.Constant(_OWN_RATE), name="fixed_rate")
    # A twin keeps the schedule, and shares the count of steps that Keras asks it about.
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))

    def current() -> Any:
        fixed = ops.convert_to_tensor(rate)  # JAX takes no variable for a tensor.
        usual = ops.cast(ops.convert_to_tensor(twin.learning_rate), fixed.dtype)
        return ops.where(ops.equal(fixed, _OWN_RATE), usual, fixed)

    optimizer.learning_rate = current
    return rate


def _settings(optimizers: list[Any]) -> dict[str, list[object]]:
    def rates(optimizer: Any) -> list[Any]:
        try:  # A schedule may have been given the rate as its start or its peak.
            given = keras.tree.flatten(optimizer.get_config()["learning_rate"])
        except Exception:  # It runs the schedule's own `get_config`.
            given = []
        first = float(ops.convert_to_numpy(optimizer.learning_rate))
        # A float32 prints as the number that it was made from.
        return [float(str(np.float32(r))) for r in (first, *given) if isinstance(r, float)]

    return {
        "learning_rate": [rate for optimizer in optimizers for rate in rates(optimizer)],
        "optimizer": [type(optimizer).__name__.lower() for optimizer in optimizers],
        "momentum": [getattr(o, "momentum", getattr(o, "beta_1", 0)) for o in optimizers],
        "weight_decay": [optimizer.weight_decay or 0 for optimizer in optimizers],
    }
