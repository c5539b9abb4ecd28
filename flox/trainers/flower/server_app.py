"""Running a `ServerApp` up to its first message, to learn the first model and the settings."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from flox.core.config import Config
from flox.core.errors import SettingsError
from flox.core.references import CallableOrName, resolved
from flox.core.weights import Weights
from flox.trainers.flower.conversion import named_weights
from flox.trainers.flower.process import call_seeded, patch
from flox.trainers.flower.server_settings import ServerSettings

#: A server waits until it has enough nodes, so it is told of many.
_NODES = 1_000


@dataclass
class ServerStart:
    """How a `ServerApp` begins."""

    model: Weights = field(default_factory=dict)
    #: As the argument `messages` of `FlowerTrainer`.
    messages: Config = field(default_factory=dict)
    #: What makes the next model, unless it is Flower's plain FedAvg.
    other_strategy: str | None = "a loop of its own"
    #: None if it has no strategy to ask.
    settings: ServerSettings | None = None


class _ServerStopped(BaseException):
    """Ends the `ServerApp`. It is no `Exception`, so that the app does not catch it."""


class _RecordingGrid:
    """Stands in for Flower's `Grid` and for `Strategy.start`, and sends nothing."""

    def __init__(self) -> None:
        self.start = ServerStart()
        self._nodes = _NODES

    def get_node_ids(self) -> list[int]:
        return list(range(self._nodes))

    def send_and_receive(self, messages: Iterable[Any], **options: Any) -> NoReturn:
        self._record("train", messages)
        raise _ServerStopped

    push_messages = send_and_receive

    def start_strategy(
        self,
        strategy: Any,
        grid: Any,
        initial_arrays: Any,
        num_rounds: int = 0,
        timeout: float = 0,
        train_config: Any = None,
        evaluate_config: Any = None,
        evaluate_fn: Any = None,
        *others: Any,
        **options: Any,
    ) -> NoReturn:
        from flwr.app import ConfigRecord

        self._nodes = max(self._nodes, getattr(strategy, "min_available_nodes", 0))
        self.start.other_strategy = _unless_fedavg(strategy)
        self.start.settings = ServerSettings.from_strategy(strategy, evaluate_fn)
        if key := getattr(strategy, "weighted_by_key", None):
            self.start.messages["weighted_by_key"] = key
        for kind, config in (("evaluate", evaluate_config), ("train", train_config)):
            configure = getattr(strategy, f"configure_{kind}")
            self._record(kind, configure(1, initial_arrays, config or ConfigRecord(), self))
        raise _ServerStopped

    def _record(self, kind: str, messages: Iterable[Any]) -> None:
        if (message := next(iter(messages), None)) is None:
            return
        arrays, configs = message.content.array_records, message.content.config_records
        if len(arrays) != 1 or len(configs) > 1:
            raise SettingsError(
                f"its first message has {len(arrays)} ArrayRecords and {len(configs)} "
                "ConfigRecords, and flox sends one of each"
            )
        ((key, record),) = arrays.items()
        self.start.model = named_weights(record, "the ServerApp")
        self.start.messages |= {"arrayrecord_key": key, f"{kind}_config": {}}
        for key, config in configs.items():
            self.start.messages |= {"configrecord_key": key, f"{kind}_config": dict(config)}


def server_start(server_app: CallableOrName, run_config: Config, seed: int) -> ServerStart:
    """Run the app under `seed` until it is about to train."""
    try:
        found = resolved("server_app", server_app)
        return call_seeded(lambda: _start_of(found, run_config), seed)
    except Exception as error:
        raise SettingsError(
            f"the ServerApp gave no first model ({type(error).__name__}: {error}). To do without "
            "it, give FlowerTrainer server_app=False and an initial_parameters_fn"
        ) from error


def _start_of(server_app: Any, run_config: Config) -> ServerStart:
    from flwr.app import Context, RecordDict
    from flwr.serverapp.strategy import Strategy

    context, grid = Context(0, 0, {}, RecordDict(), dict(run_config)), _RecordingGrid()
    if not server_app._main:  # Calling it would start Flower's own server.
        return _start_of_older_app(server_app, context)
    with ExitStack() as undo, suppress(_ServerStopped):
        patch(Strategy, "start", lambda *a, **k: grid.start_strategy(*a, **k), undo)
        patch(logging.getLogger("flwr"), "disabled", True, undo)  # It would count the nodes.
        with suppress(ImportError):  # Where flwr has it, no message is made without it.
            from flwr.supercore.task_identity import TaskIdentity

            for name in ("_task_id", "_run_id", "_node_id"):
                patch(TaskIdentity, name, 0, undo)
        server_app(grid, context)
        raise SettingsError("it ended without sending a model")
    return grid.start


def _start_of_older_app(server_app: Any, context: Any) -> ServerStart:
    make_parts = server_app._server_fn
    strategy = make_parts(context).strategy if make_parts else server_app._strategy
    start = ServerStart(other_strategy=strategy and _unless_fedavg(strategy))
    start.settings = ServerSettings.from_strategy(strategy)
    if parameters := getattr(strategy, "initial_parameters", None):
        start.model = named_weights(parameters, "initial_parameters")
    for kind, name in (("train", "on_fit_config_fn"), ("evaluate", "on_evaluate_config_fn")):
        if config_in := getattr(strategy, name, None):
            start.messages[f"{kind}_config"] = dict(config_in(1))
            start.other_strategy = start.other_strategy or f"{name}, of which flox takes round 1"
    return start


def _unless_fedavg(strategy: object) -> str | None:
    kind = type(strategy)
    is_plain = kind.__name__ == "FedAvg" and kind.__module__.startswith("flwr.")
    return None if is_plain else f"the strategy {kind.__name__}"
