"""Building the user's model, and moving weights in and out of it."""

from __future__ import annotations

import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import keras
import numpy as np

from flox.core.errors import SettingsError, WeightsError, warn
from flox.core.weights import Weights, check_structure, dtype_named

#: Else the first process to make a tensor, the controller, takes most of the workers' GPU.
_GPU_MEMORY_AS_NEEDED = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}

_built: WeakValueDictionary[int, Any] = WeakValueDictionary()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Keras draws its layers' seeds from Python's generator, which is given back as it was."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if keras.backend.backend() == "torch":  # There, dropout draws from PyTorch's.
            from flox.trainers.torch import machine

            undo.enter_context(machine.seeded(seed))
            undo.enter_context(machine.repeatable_cudnn())
        yield


def build(model_fn: Callable[[], Any]) -> Any:
    for name, value in _GPU_MEMORY_AS_NEEDED.items():
        os.environ.setdefault(name, value)
    model = model_fn()
    if not isinstance(model, keras.Model):
        raise SettingsError(f"model_fn must return a compiled keras.Model, not {model!r:.80}")
    if not model.compiled or model.optimizer is None:
        raise SettingsError(
            "model_fn returned a model that is not compiled. "
            "Call model.compile(optimizer=..., loss=...) before returning it"
        )
    if not model.built or not model.weights:
        raise SettingsError(
            "model_fn returned a model that has no weights yet. Begin it with keras.Input(shape), "
            "or call it once on a batch of zeros before returning it"
        )
    if id(model) in _built:
        warn(
            "model_fn returned the same model twice, so a later run would start from this one's "
            "weights and optimizer state. Build a new model at each call"
        )
    _built[id(model)] = model
    return model


def named_variables(model: Any) -> dict[str, Any]:
    """As "2/dense/kernel": the place in `model.weights`, then the layer and the variable.

    Keras would call that layer `dense_1` in one build and `dense_3` in the next.
    """
    return {
        "/".join([str(place), *re.sub(r"_\d+(?=/|$)", "", v.path).split("/")[-2:]]): v
        for place, v in enumerate(model.weights)
    }


def read(variables: dict[str, Any]) -> Weights:
    return {name: np.array(keras.ops.convert_to_numpy(v)) for name, v in variables.items()}


def write(variables: dict[str, Any], weights: Weights) -> None:
    structure = {
        name: np.broadcast_to(np.zeros((), dtype_named(v.dtype)), tuple(v.shape))
        for name, v in variables.items()
    }
    try:
        check_structure(weights, structure)
    except WeightsError as error:
        raise WeightsError(f"the weights do not fit the model of model_fn: {error}") from None
    for name, variable in variables.items():
        variable.assign(weights[name])
