"""The trainer that hands each task to a Flower client."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from flox.client.context import task_or_idle
from flox.core.arguments import check_kind, whole_number
from flox.core.config import Config, as_json
from flox.core.errors import SettingsError, WeightsError, warn
from flox.core.references import CallableOrName, resolved
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import ControllerDefaults, Evaluation, Trainer, Update
from flox.core.weight_checks import check_structure
from flox.core.weights import Weights
from flox.trainers.flower.clients import ClientCaller, argument_kind, built_client
from flox.trainers.flower.configs import flattened, overriding_keys
from flox.trainers.flower.conversion import (
    as_parameters,
    as_record,
    named_weights,
    parameters_of,
    weights_like,
)
from flox.trainers.flower.messages import (
    AppCaller,
    MessageLayout,
    can_evaluate,
    has_client_fn,
    message_type,
)
from flox.trainers.flower.noise import secret_noise
from flox.trainers.flower.process import allow_repeated_start_method, exclusive_process
from flox.trainers.flower.project import is_client_app, name_after_variable, project_of
from flox.trainers.flower.server_app import server_start
from flox.trainers.flower.server_settings import ServerSettings

_CONTROLLER_ONLY = ("_first_model", "_server_settings")


class FlowerTrainer(Trainer):
    """Runs an unchanged Flower `ClientApp` or `NumPyClient`, which loads its own data.

    flox's config reaches it, with flox's keys also under Flower's usual names, such as
    `server-round`, `partition-id`, `local-epochs` and `lr`. They count only if it reads them.

    Args:
        app: A `ClientApp`, or a `client_fn`. A `"module:name"` need only be importable at the
            endpoints.
        client_fn: In place of an app, a function that returns a `NumPyClient` for each task. It
            takes the config, Flower's `Context`, a `cid` or nothing.
        server_app: The `ServerApp` that gives the first model, the messages, and the controller's
            default `selector`, `evaluate_fn` and `evaluate`. It runs on the controller until it
            is about to train. Default: the one in the app's pyproject.toml. False runs none.
        run_config: Keys that replace those of the run config in the app's pyproject.toml.
        messages: Keys that replace what the `ServerApp` gives: `arrayrecord_key`,
            `configrecord_key`, `weighted_by_key`, `train_config` and `evaluate_config`.
        initial_parameters_fn: Returns the first model: a list of arrays, an `ArrayRecord`, a state
            dict, or a PyTorch or Keras model. Default: the `ServerApp`'s, or `get_parameters`.
        buffers: The indices or names of the tensors that no gradient trains, as BatchNorm's means.
    """

    needs_data = False
    fits_any_model = True
    keeps_evaluation_state = True

    #: What the `ServerApp` gave. It stays on the controller.
    _first_model: Weights | None = None
    _server_settings = ServerSettings()

    def __init__(
        self,
        app: CallableOrName | None = None,
        *,
        client_fn: CallableOrName | None = None,
        server_app: CallableOrName | Literal[False] | None = None,
        run_config: Mapping[str, Any] | None = None,
        messages: Mapping[str, Any] | None = None,
        initial_parameters_fn: CallableOrName | None = None,
        buffers: Iterable[int | str] | None = None,
    ) -> None:
        if (given := client_fn if app is None else app) is None or None not in (app, client_fn):
            raise SettingsError("FlowerTrainer takes either a ClientApp or a client_fn")
        found = _resolved_if_here("client_fn" if app is None else "app", given)
        self.app = found if is_client_app(found) else None
        self.client_fn = found if self.app is None else None
        self.server_app = server_app
        self.run_config = _checked_dict("run_config", run_config)
        self.messages = _checked_dict("messages", messages)
        if self.app is not None:
            name_after_variable(self.app)
        elif callable(found):
            argument_kind(found)
            if server_app or run_config or messages:
                raise SettingsError("server_app, run_config and messages need a ClientApp")
        MessageLayout.from_dict(self.messages or {})
        self.initial_parameters_fn = initial_parameters_fn and _resolved_if_here(
            "initial_parameters_fn", initial_parameters_fn
        )
        check_kind("buffers", buffers, Iterable, "a list of places among the parameters")
        self.buffers = None
        if buffers is not None:
            self.buffers = [
                b if isinstance(b, str) else whole_number("each of buffers", b, minimum=0)
                for b in buffers
            ]
        self.knows_buffers = buffers is not None

    def for_run(self, config: Config, seed: int, strategy: object) -> FlowerTrainer:
        if callable(self.client_fn):
            return self
        project, ready = project_of(self.app or self.client_fn), copy.copy(self)
        ready.run_config = (project.run_config | flattened(self.run_config or {})) or None
        run_config, settings = (ready.run_config or {}) | flattened(overriding_keys(config)), None
        if server_app := project.server_app if self.server_app is None else self.server_app:
            start = server_start(server_app, run_config, seed)
            if start.other_strategy and strategy is None:
                raise SettingsError(
                    f"the ServerApp trains with {start.other_strategy}, which flox does not run. "
                    "Give the controller the strategy to use in its place, from flox.strategies"
                )
            ready.server_app, ready.messages = False, start.messages | (self.messages or {})
            ready._first_model = None if self.initial_parameters_fn else start.model
            settings = start.settings
        settings = settings or ServerSettings.from_run_config(run_config)
        if self.app is not None and not can_evaluate(self.app):
            settings = replace(settings, fraction_evaluate=0.0)
        if 0 < settings.fraction_evaluate < 1 and "evaluate" not in config:
            warn(
                f"the Flower app has fraction_evaluate={settings.fraction_evaluate}, but flox "
                "evaluates at every endpoint. Set `evaluate` in the controller's config: to true "
                "for all of them, or to false for only those whose own config has it true"
            )
        ready._server_settings = settings
        return ready

    def controller_defaults(self, endpoint_count: int) -> ControllerDefaults:
        return self._server_settings.as_defaults(endpoint_count)

    def buffer_names(self) -> set[str]:
        return set(map(str, self.buffers or ()))

    def initial_weights(self, seed: int) -> Weights:
        return self._first_model or {}

    def initial_weights_at_endpoint(self, data: Any, config: Config) -> Weights:
        if self.initial_parameters_fn is not None:
            build = _imported("initial_parameters_fn", self.initial_parameters_fn)
            with exclusive_process(config):
                return named_weights(parameters_of(build()), "initial_parameters_fn")
        with self._caller(config) as caller:
            weights = caller.own_weights()
        if not weights:
            raise SettingsError(
                "no ServerApp or get_parameters gives parameters to start from. Give FlowerTrainer "
                "an initial_parameters_fn, such as the model's class, or the controller "
                "initial_weights"
            )
        return weights

    def import_weights(self, weights: Mapping[str, Any]) -> Weights:
        return named_weights(weights, "initial_weights")

    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        if task_or_idle().share is not None:
            raise SettingsError(
                "a Flower client loads its own data, so tasks_per_endpoint cannot share it out. "
                "Make several endpoints on the same backend, each with its own partition"
            )
        if self.app is not None and (unknown := sorted(self.buffer_names() - weights.keys())):
            raise SettingsError(
                f"buffers has {unknown[0]}, but the tensors have names such as {min(weights)!r}"
            )
        with self._caller(config) as caller:
            if task_or_idle().aborted:  # The last chance: the client's own loop does not ask.
                return Update(weights, 0, steps=0)
            return caller.train(weights)

    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        if data is not None and "endpoint" not in config:
            raise SettingsError(
                "a Flower client scores only its own data, so FlowerTrainer cannot use test_data. "
                "Set the config key `evaluate` to true, or give the controller an evaluate_fn"
            )
        _refuse_auc(config)
        with self._caller(config) as caller:
            return caller.evaluate(weights)

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        if config.get("evaluate"):
            _refuse_auc(config)
        if self.app is not None:
            message_type(self.app, "evaluate" if config.get("split") == "test" else "train")
        if not weights:
            self.initial_weights_at_endpoint(data, config)
            if self.initial_parameters_fn is None:
                return
        with self._caller(config) as caller:
            own = caller.own_weights()
        if weights and own:
            try:
                check_structure(
                    weights_like(weights, as_parameters(own), "get_parameters"), weights
                )
            except WeightsError as error:
                raise WeightsError(f"the client does not fit the model: {error}") from None

    def load_model(self, source: WeightsSource) -> Any:
        """Return a copy of the model: an `ArrayRecord`, or for a `NumPyClient` a list of arrays.

        Args:
            source: A `Run`, a run's folder, a safetensors file or a dict of weights.
        """
        if self.app is not None and not has_client_fn(self.app):
            return as_record(weights_in(source))
        return [array.copy() for array in as_parameters(weights_in(source))]

    def __reduce__(self) -> tuple[Any, ...]:
        travels = {k: v for k, v in vars(self).items() if k not in _CONTROLLER_ONLY}
        # Restoring the attributes imports the client's module, which needs the process prepared.
        return _blank, (type(self),), travels

    @contextmanager
    def _caller(self, config: Config) -> Iterator[AppCaller | ClientCaller]:
        code = _imported("client_fn", self.app or self.client_fn)
        with exclusive_process(config) as seed_again, secret_noise():
            if is_client_app(code):
                layout = MessageLayout.from_dict(self.messages or {})
                yield AppCaller(code, layout, flattened(self.run_config or {}), config)
            else:
                with built_client(code, config) as client:
                    seed_again()  # From here on, the task's own seed decides.
                    yield ClientCaller(client, config)


def _blank(kind: type[FlowerTrainer]) -> FlowerTrainer:
    allow_repeated_start_method()
    return kind.__new__(kind)


def _refuse_auc(config: Config) -> None:
    if config.get("auc"):
        raise SettingsError(
            "auc: true needs each row's score, which a Flower client does not return. Remove "
            "the key. An `auc` among the client's own metrics is a mean over the endpoints"
        )


def _checked_dict(argument: str, value: Mapping[str, Any] | None) -> Config | None:
    check_kind(argument, value, Mapping, "a dict")
    return None if value is None else dict(as_json(value, argument))


def _resolved_if_here(argument: str, value: CallableOrName) -> CallableOrName:
    if isinstance(value, str):
        allow_repeated_start_method()
    try:
        return resolved(argument, value)
    except SettingsError as error:
        # A file can only be the controller's, but a module may be installed elsewhere.
        if isinstance(error.__cause__, ImportError) and ".py:" not in str(value):
            return value
        raise


def _imported(argument: str, value: object) -> Callable[..., Any]:
    try:
        return resolved(argument, value)
    except SettingsError as error:
        if not isinstance(error.__cause__, ImportError):
            raise
        raise SettingsError(
            f"{error}. The controller could not import it either, so it did not send the code: "
            "check the name, or install that module and what it imports here"
        ) from error
