"""Weights as users name them: a dict, a run, a run's folder or a safetensors file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Protocol, TypeAlias, runtime_checkable

from flox.core.encoding import read_weights
from flox.core.weights import Weights

MODEL = "model.safetensors"


@runtime_checkable
class HasWeights(Protocol):
    @property
    def weights(self) -> Weights: ...


WeightsSource: TypeAlias = Weights | HasWeights | str | os.PathLike[str]


def folders_around(source: WeightsSource | None) -> list[Path]:
    """The places where the weights' own run could be, up to three levels above a file."""
    place = source if isinstance(source, os.PathLike) else getattr(source, "path", source)
    if not isinstance(place, str | os.PathLike):
        return []
    path = Path(place).expanduser().absolute()
    return [path, *path.parents][:4]


def weights_in(source: WeightsSource) -> Weights:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return read_weights(path / MODEL if path.is_dir() else path)
    return source.weights if isinstance(source, HasWeights) else source
