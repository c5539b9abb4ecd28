"""The endpoint's side of `Controller.check`: facts about machine and data, never values."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flox.client.client import load_data, naming_files
from flox.client.folders import cache_dir, plain_name
from flox.client.machine.hardware import machine_facts
from flox.client.operations.base import Operation, Output, TaskInputs
from flox.client.operations.evaluate import Evaluate
from flox.client.operations.fetch import FetchInitialModel
from flox.client.operations.results import summary_of_data
from flox.client.operations.train import Train
from flox.core.config import Config
from flox.core.weights import Structure, Weights, as_weights, size_in_bytes, zeros_of

_MARKER_LIFETIME = 24 * 3600
_PAUSE_BEFORE_SWEEPING = 60


@dataclass(frozen=True)
class Probe(Operation[dict[str, Any]]):
    """Loads the data as a round would, and asks the trainer whether it suits the model."""

    kind = "probe"
    release = "data summary"

    #: Zeros of this structure stand in for the model, so that a large one costs no transfer.
    structure: Structure = field(default_factory=dict)
    #: The arguments of the `Train` operation that a round would send.
    training: dict[str, Any] = field(default_factory=dict)

    def previews(self, config: Config) -> list[Operation[Any]]:
        scoring: list[Operation[Any]] = [Evaluate()] if config.get("evaluate") else []
        return [
            Train(**self.training),
            *scoring,
            *([] if self.structure else [FetchInitialModel()]),
        ]

    def perform(self, inputs: TaskInputs) -> Output:
        client, trainer, weights = inputs.client, inputs.trainer, zeros_of(self.structure)
        config, facts = {**inputs.task.config, "weights": weights}, {}
        inputs.task.is_probe = True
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
        return Output(facts | summary_of_data(data))

    def accept(self, result: dict[str, Any], arrays: Weights, model: Weights) -> dict[str, Any]:
        return result


@dataclass(frozen=True)
class Echo(Operation[dict[str, Any]]):
    """Describes the machine, and says whether its worker sees the marker that another left."""

    kind = "echo"
    release = "machine facts"
    runs_user_code = False

    marker: str
    leaves_marker: bool = False

    def perform(self, inputs: TaskInputs) -> Output:
        folder = cache_dir(inputs.request.state_dir) / "markers"
        marker = folder / plain_name(self.marker)
        facts = {"state_folder": str(folder.parents[1]), "xarray": find_spec("xarray") is not None}
        try:
            if self.leaves_marker:
                folder.mkdir(parents=True, exist_ok=True)
                _sweep(folder)
                marker.touch()
            facts["marker_seen"] = marker.exists()
        except OSError as error:
            facts |= {
                "marker_seen": False,
                "folder_error": f"it cannot be written: {error.strerror}",
            }
        return Output({**machine_facts(), **facts})

    def accept(self, result: dict[str, Any], arrays: Weights, model: Weights) -> dict[str, Any]:
        return result


def _sweep(folder: Path) -> None:
    # Thousands of endpoints may share the folder. Only the first of them reads it.
    if time.time() - folder.stat().st_mtime < _PAUSE_BEFORE_SWEEPING:
        return
    for marker in folder.iterdir():
        with suppress(OSError):
            if time.time() - marker.stat().st_mtime > _MARKER_LIFETIME:
                marker.unlink()
