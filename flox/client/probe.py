"""The endpoint's side of `Controller.check`: facts about machine and data, never values."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flox.client.client import Client, load_data, naming_files
from flox.client.folders import cache_dir, plain_name
from flox.core.config import Config
from flox.core.disclosure import confidential
from flox.core.errors import FloxError
from flox.core.messages import Request
from flox.core.trainer import Trainer
from flox.core.weights import as_weights, size_in_bytes, zeros_of
from flox.datasets.rows import row_count

_MARKER_LIFETIME = 24 * 3600
_PAUSE_BEFORE_SWEEPING = 60


def probe_data(client: Client, trainer: Trainer, config: Config) -> dict[str, Any]:
    """Load the data as a round would, and ask the trainer whether it suits the model."""
    # Zeros stand in for the model, so that a check of a large one costs no transfer.
    weights = zeros_of(config["flox_structure"])
    config = {**config, "weights": weights}
    facts = {}
    with naming_files(with_examples=False):
        client.on_model_receive()
        data = load_data(client, config, trainer)
        trainer.check_data(weights, data, config)
        if not weights:
            model = as_weights(trainer.initial_weights_at_endpoint(data, config))
            facts["model_bytes"] = size_in_bytes(model)
        if config.get("evaluate"):
            testing = {**config, "split": "test"}
            trainer.check_data(weights, load_data(client, testing, trainer), testing)
    return facts | described(data)


def described(data: Any) -> dict[str, Any]:
    if data is None:
        return {"data": "none needed", "samples_count": None}
    try:
        return {"data": _shapes(data), "samples_count": row_count(data)}
    except (FloxError, TypeError):  # A stream has no length, and may still train.
        return {"data": _shapes(data), "samples_count": None}


def echo(request: Request) -> dict[str, Any]:
    """Say whether this worker sees the marker that an earlier one left."""
    folder = cache_dir(request.state_dir) / "markers"
    marker = folder / plain_name(request.config["flox_marker"])
    seen = {"state_folder": str(folder.parents[1]), "xarray": find_spec("xarray") is not None}
    try:
        if request.config["flox_leave_marker"]:
            folder.mkdir(parents=True, exist_ok=True)
            _sweep(folder)
            marker.touch()
        return {**seen, "marker_seen": marker.exists()}
    except OSError as error:
        return {
            **seen,
            "marker_seen": False,
            "folder_error": f"it cannot be written: {error.strerror}",
        }


def _sweep(folder: Path) -> None:
    # Thousands of endpoints may share the folder. Only the first of them reads it.
    if time.time() - folder.stat().st_mtime < _PAUSE_BEFORE_SWEEPING:
        return
    for marker in folder.iterdir():
        with suppress(OSError):
            if time.time() - marker.stat().st_mtime > _MARKER_LIFETIME:
                marker.unlink()


def _shapes(data: Any) -> str:
    if hasattr(data, "shape") and hasattr(data, "dtype"):
        return f"{getattr(data.dtype, 'name', data.dtype)}{list(data.shape)}"
    if isinstance(data, Mapping) and len(data) <= 8:
        parts = (confidential(f"{key}: ") + _shapes(part) for key, part in data.items())
        return "{" + ", ".join(parts) + "}"
    if isinstance(data, tuple) and len(data) <= 8:
        return ", ".join(map(_shapes, data))
    return type(data).__name__
