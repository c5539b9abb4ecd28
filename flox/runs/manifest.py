"""`checkpoint.json`, which describes a checkpoint and vouches for its other files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from flox.core.encoding import checksum, decode, read_encoded
from flox.core.errors import RunDirectoryError, WeightsError
from flox.core.sources import MODEL
from flox.core.weights import (
    DTYPE_CODES,
    Structure,
    Weights,
    check_structure,
    dtype_named,
    size_in_bytes,
)
from flox.runs.formats import CHECKPOINT_FORMAT, DamagedError, read_stamped, stamped, unreadable

MANIFEST = "checkpoint.json"
STRATEGY = "strategy.safetensors"
_SECTIONS = ("files", "structure", "selector_state", "schedule_state", "endpoint_states", "config")


def encode_manifest(manifest: dict[str, Any]) -> bytes:
    return stamped({**manifest, "sha256": _sum_of(manifest)}, CHECKPOINT_FORMAT, indent=None)


def read_manifest(folder: Path, number: int) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_stamped(path, CHECKPOINT_FORMAT, dict.fromkeys(_SECTIONS, dict))
    if manifest.pop("sha256", None) != _sum_of(manifest) or manifest.get("round") != number:
        raise DamagedError(f"{path} does not match its checksum")
    if manifest["files"].keys() - {STRATEGY} != {MODEL}:
        raise DamagedError(f"{path} lists other files than a checkpoint has")
    return manifest


def read_arrays(folder: Path, name: str, manifest: dict[str, Any]) -> Weights:
    path, size = folder / name, manifest.get("strategy_bytes")
    if name == MODEL:
        size = size_in_bytes(_stand_ins(manifest["structure"], folder))
    try:
        content = read_encoded(path, tensor_bytes=size)
        if checksum([content]) == manifest["files"][name]:
            return decode(content)
    except WeightsError:
        pass
    except OSError as error:
        raise unreadable(path, error) from error
    raise DamagedError(f"{path} does not match its checksum")


def check_same_structure(given: Structure, saved: Structure, folder: Path) -> None:
    if given == saved:
        return
    try:
        models = _stand_ins(given, folder), _stand_ins(saved, folder)
        check_structure(*models, model_name="checkpoint")
    except WeightsError as error:
        raise RunDirectoryError(f"{folder} holds a model of another structure: {error}") from None


def _stand_ins(structure: Structure, folder: Path) -> Weights:
    """Arrays of that structure that take no memory."""
    try:
        if {dtype for dtype, _ in structure.values()} <= DTYPE_CODES.keys():
            return {
                name: np.broadcast_to(np.zeros((), dtype_named(dtype)), shape)
                for name, (dtype, shape) in structure.items()
            }
    except (TypeError, ValueError):
        pass
    raise DamagedError(f"{folder / MANIFEST} describes no model")


def _sum_of(manifest: dict[str, Any]) -> str:
    return checksum([json.dumps(manifest).encode()])
