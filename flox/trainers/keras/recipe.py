"""Building the same model from the user's `model_fn` in every process."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import keras
import numpy as np

from flox.core.errors import SettingsError, warn
from flox.core.weights import Weights
from flox.trainers.keras import models
from flox.trainers.keras.models import find_all

#: Without these, the first process to make a tensor, the controller, takes most of the GPU.
_GPU_MEMORY_AS_NEEDED = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}

_built: WeakValueDictionary[int, Any] = WeakValueDictionary()


class GlobalSettings(NamedTuple):
    """The settings that a script may change for all of Keras. The defaults are Keras's own."""

    dtype_policy: str = "float32"
    floatx: str = "float32"
    image_data_format: str = "channels_last"

    @classmethod
    def current(cls) -> GlobalSettings:
        config = keras.config
        return cls(config.dtype_policy().name, config.floatx(), config.image_data_format())

    def over(self, others: GlobalSettings) -> GlobalSettings:
        """These settings where they differ from the defaults, and `others` elsewhere."""
        each = zip(self, GlobalSettings(), others, strict=True)
        return GlobalSettings(*(other if own == usual else own for own, usual, other in each))

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = GlobalSettings.current()
        self._set()
        try:
            yield
        finally:
            before._set()

    def _set(self) -> None:
        for name, value in self._asdict().items():
            getattr(keras.config, f"set_{name}")(value)


class Recipe:
    """Builds the model: `model_fn`, with the controller's Keras settings and vocabularies."""

    def __init__(self, model_fn: Callable[[], Any], earlier: Recipe | None = None) -> None:
        self._model_fn = model_fn
        #: The model's key in a process's cache, which all copies of this object share.
        self.key = uuid.uuid4()
        self._settings: GlobalSettings = GlobalSettings.current()
        if earlier:  # Keras keeps a dtype policy for each thread, and a run may have its own.
            self._settings = self._settings.over(earlier._settings)
        self._lookups: list[str] | None = None

    def initial_weights(self, seed: int) -> Weights:
        model, _ = self.build(seed)
        if lookups := _lookups(model):
            self._lookups = _lookups(self.build()[0]) if seed else lookups
        return models.read(models.named_variables(model))

    def build(self, seed: int = 0) -> tuple[Any, GlobalSettings]:
        """A new model, and the settings that `model_fn` left, which are then put back.

        Only the initial weights have a seed of their own, so that whatever else a model draws as
        it is built is the same wherever it trains, is scored or is loaded.
        """
        for name, value in _GPU_MEMORY_AS_NEEDED.items():
            os.environ.setdefault(name, value)
        with models.seeded(seed), self._settings.over(GlobalSettings.current()).applied():
            model, settings = self._model_fn(), GlobalSettings.current()
        _check(model)
        if self._lookups is not None and _lookups(model) != self._lookups:
            raise SettingsError(
                "model_fn gave a layer another vocabulary or other bins than it did on the "
                "controller, so the same weights would mean something else. These are not among "
                "the weights: give every endpoint the same ones, in the same order. The order "
                "of a Python set differs from process to process"
            )
        return model, settings


def _check(model: Any) -> None:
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


def _lookups(model: Any) -> list[str]:
    """A digest of each table that a layer keeps outside its weights."""
    tables = []
    for layer in find_all(model, keras.Layer):
        if hasattr(layer, "get_vocabulary"):
            tables.append(list(map(str, layer.get_vocabulary())))
        elif isinstance(layer, keras.layers.Discretization):
            # Few digits, because bins that each machine adapts may differ in the last ones.
            tables.append([f"{edge:.4g}" for edge in np.ravel(layer.bin_boundaries or [])])
    return [hashlib.sha256(ascii(table).encode()).hexdigest() for table in tables]
