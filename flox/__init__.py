"""Serverless federated learning.

    endpoints = [flox.Endpoint(name, path_dir=f"data/{name}") for name in ("ward", "lab")]
    run = flox.Controller(endpoints, flox.trainers.MLPTrainer([64, 10])).run(rounds=10)

Start with `help(flox.Controller)`. `flox.trainers` has the models and frameworks, and
`flox.strategies` the algorithms.

Names are imported on first use, so an endpoint loads nothing of the controller, and nobody
pays for a backend or a framework that they do not use.
"""

from typing import TYPE_CHECKING

from flox.core.lazy import lazy_exports
from flox.core.version import __version__

if TYPE_CHECKING:
    from flox import callbacks, datasets, strategies, trainers
    from flox.backends.executor import ExecutorBackend
    from flox.backends.globus.backend import GlobusBackend
    from flox.backends.local import LocalBackend
    from flox.backends.parsl.backend import ParslBackend
    from flox.client.client import Client
    from flox.client.context import current_task
    from flox.controller.controller import Controller
    from flox.controller.endpoint import Endpoint
    from flox.controller.schedules.asynchronous import Asynchronous
    from flox.controller.schedules.synchronous import Synchronous
    from flox.core.errors import FloxError, FloxWarning
    from flox.core.metrics.auc import LogitHistogram
    from flox.core.trainer import Evaluation, Trainer, Update
    from flox.core.weights import Weights
    from flox.display.run import Run, plot_runs
    from flox.runs.checkpoints import Checkpoint, CheckpointManager, Checkpoints
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "Asynchronous": "flox.controller.schedules.asynchronous",
            "Checkpoint": "flox.runs.checkpoints",
            "CheckpointManager": "flox.runs.checkpoints",
            "Checkpoints": "flox.runs.checkpoints",
            "Client": "flox.client.client",
            "Controller": "flox.controller.controller",
            "Endpoint": "flox.controller.endpoint",
            "Evaluation": "flox.core.trainer",
            "ExecutorBackend": "flox.backends.executor",
            "FloxError": "flox.core.errors",
            "FloxWarning": "flox.core.errors",
            "GlobusBackend": "flox.backends.globus.backend",
            "LocalBackend": "flox.backends.local",
            "LogitHistogram": "flox.core.metrics.auc",
            "ParslBackend": "flox.backends.parsl.backend",
            "Run": "flox.display.run",
            "Synchronous": "flox.controller.schedules.synchronous",
            "Trainer": "flox.core.trainer",
            "Update": "flox.core.trainer",
            "Weights": "flox.core.weights",
            "callbacks": "flox.callbacks",
            "current_task": "flox.client.context",
            "datasets": "flox.datasets",
            "plot_runs": "flox.display.run",
            "strategies": "flox.strategies",
            "trainers": "flox.trainers",
        },
    )

__all__ = [
    "Asynchronous",
    "Checkpoint",
    "CheckpointManager",
    "Checkpoints",
    "Client",
    "Controller",
    "Endpoint",
    "Evaluation",
    "ExecutorBackend",
    "FloxError",
    "FloxWarning",
    "GlobusBackend",
    "LocalBackend",
    "LogitHistogram",
    "ParslBackend",
    "Run",
    "Synchronous",
    "Trainer",
    "Update",
    "Weights",
    "__version__",
    "callbacks",
    "current_task",
    "datasets",
    "plot_runs",
    "strategies",
    "trainers",
]
