"""What a model was compiled with, and which of its code is custom."""

from __future__ import annotations

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import keras

from flox.trainers.keras.models import find_all, is_from_keras

_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")


@dataclass(frozen=True)
class ModelOutput:
    """One of a model's outputs. `key` selects its arrays from a dict, and `place` from a tuple."""

    key: str
    place: int
    shape: tuple[int | None, ...]
    loss: Any
    loss_weight: float

    def select(self, given: Any) -> Any:
        if isinstance(given, dict):
            return given.get(self.key)
        if isinstance(given, list | tuple):
            return given[self.place] if self.place < len(given) else None
        return given

    @property
    def loss_name(self) -> str:
        """The name in lower case and without underscores, so that a class and function agree."""
        name = getattr(self.loss, "__name__", type(self.loss).__name__)
        return (self.loss if isinstance(self.loss, str) else name).replace("_", "").lower()

    def loss_option(self, name: str) -> Any:
        if is_from_keras(self.loss) and isinstance(self.loss, keras.Loss):
            return self.loss.get_config().get(name)
        return getattr(self.loss, name, None)


class CompileInfo:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.overridden = {name for name in _METHODS if not is_from_keras(getattr(model, name))}
        self.takes_training = "training" in inspect.signature(model.call).parameters
        self.embedding_sizes = [e.input_dim for e in find_all(model, keras.layers.Embedding)]
        config = _compile_config(model)
        plain, weighted = (_names(config.get(key)) for key in ("metrics", "weighted_metrics"))
        self.has_plain_accuracy = "accuracy" in plain
        self.has_weighted_accuracy = "accuracy" in weighted and not self.has_plain_accuracy
        self.has_custom_metrics = not config or _has_custom_code(
            [config["metrics"], config["weighted_metrics"]]
        )
        self._loss_weights = _plain(config.get("loss_weights"))

    @property
    def has_custom_code(self) -> bool:
        """Whether anything but Keras's own code is handed the targets."""
        losses = (_resolved(loss) for loss in keras.tree.flatten(self._model.loss))
        custom_loss = any(callable(loss) and not is_from_keras(loss) for loss in losses)
        return custom_loss or self.has_custom_metrics or bool(self.overridden)

    def outputs(self, tensors: Any) -> list[ModelOutput]:
        """Describe the model's output `tensors`. Empty if they are nested in several levels."""
        flat = keras.tree.flatten(tensors)
        if keras.tree.is_nested(tensors) and len(tensors) != len(flat):
            return []
        names = sorted(tensors) if isinstance(tensors, dict) else None
        names = names or getattr(self._model, "output_names", None) or [""] * len(flat)
        outputs = []
        for place, (name, tensor) in enumerate(zip(names, flat, strict=True)):
            shape = (None, *tuple(getattr(tensor, "shape", ()))[1:])
            bare = ModelOutput(name, place, shape, None, 1.0)
            loss, weight = bare.select(self._model.loss), bare.select(self._loss_weights)
            weight = weight if isinstance(weight, int | float) else 1.0
            outputs.append(ModelOutput(name, place, shape, _resolved(loss), weight))
        return outputs


def _resolved(loss: Any) -> Any:
    if isinstance(loss, str):  # Keras settles these two when it sees the targets.
        return "crossentropy" if loss.lower() in ("crossentropy", "ce") else keras.losses.get(loss)
    return loss if callable(loss) else None


def _compile_config(model: Any) -> dict[str, Any]:
    """The arguments of `compile`, serialized. Empty if one of the user's objects cannot be."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return dict(model.get_compile_config())
        except Exception:  # It runs each object's own `get_config`.
            return {}


def _plain(serialized: Any) -> Any:
    is_tuple = isinstance(serialized, dict) and serialized.get("class_name") == "__tuple__"
    return serialized["config"]["value"] if is_tuple else serialized


def _names(serialized: Any) -> list[str]:
    return [leaf for leaf in keras.tree.flatten(serialized) if isinstance(leaf, str)]


def _has_custom_code(serialized: Any) -> bool:
    serialized = _plain(serialized)
    if isinstance(serialized, dict) and "class_name" in serialized:
        is_keras = str(serialized.get("module")).startswith("keras.")
        return not is_keras or serialized["class_name"] == "MeanMetricWrapper"
    if isinstance(serialized, dict):
        return any(map(_has_custom_code, serialized.values()))
    return isinstance(serialized, list | tuple) and any(map(_has_custom_code, serialized))
