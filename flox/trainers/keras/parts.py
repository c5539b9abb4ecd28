"""Finding what a model holds: Keras lists only some of its layers, optimizers and variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras

_CONTAINERS = (keras.Layer, Mapping, list, tuple)


def parts_of(model: Any, kind: Any) -> list[Any]:
    """Each object of `kind` that the model's attributes lead to, in the same order in any build."""
    found, seen, queue = [], {id(model)}, [model]
    for part in queue:
        if isinstance(part, kind):
            found.append(part)
        if not isinstance(part, _CONTAINERS):
            continue
        holder = vars(part) if isinstance(part, keras.Layer) else part
        for member in holder.values() if isinstance(holder, Mapping) else holder:
            if id(member) not in seen and not isinstance(member, str | int | float):
                seen.add(id(member))
                queue.append(member)
    return found


def is_from_keras(code: object) -> bool:
    """Of a function, a method, or an object's class."""
    return str(getattr(code, "__module__", "")).startswith("keras.src.")


def stateful_layers(model: Any) -> list[Any]:
    """The recurrent layers that carry their state from one batch to the next."""
    return [rnn for rnn in parts_of(model, keras.layers.RNN) if rnn.stateful and rnn.states]
