"""Moving weights in and out of a model, and seeding what it draws."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np

from flox.client.generators import turn
from flox.core.errors import WeightsError
from flox.core.weights import Weights, check_structure, dtype_named
from flox.trainers.keras.parts import parts_of

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Keras draws its layers' seeds from Python's generator, which is given back as it was."""
    with turn, ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if keras.backend.backend() == "torch":  # There, dropout draws from PyTorch's.
            from flox.trainers.torch import global_state

            undo.enter_context(global_state.seeded(seed))
            undo.enter_context(global_state.repeatable_cudnn())
        yield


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


def adapted_layers(model: Any) -> list[Any]:
    """Those, such as Normalization, that use their weights only after `finalize_state`."""
    layers = parts_of(model, keras.Layer)
    return [layer for layer in layers if hasattr(layer, "finalize_state") and layer.weights]


def compact(variable: Any) -> Any:
    """Its value: as one number if all are the same, as they are in a new optimizer."""
    value = np.array(keras.ops.convert_to_numpy(variable))
    return value.flat[0] if value.size and (value == value.flat[0]).all() else value


def fill(variable: Any, value: Any) -> None:
    """Give `variable` a value from `compact`."""
    variable.assign(np.broadcast_to(value, tuple(variable.shape)))
