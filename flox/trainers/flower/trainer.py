"""The trainer that hands each task to a Flower client."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from flox.client.context import task_or_idle
from flox.core.arguments import check_kind, whole_number
from flox.core.config import Config
from flox.core.errors import SettingsError, WeightsError
from flox.core.references import CallableOrName, resolved
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Evaluation, Trainer, Update
from flox.core.weights import Array, Weights, check_structure
from flox.trainers.flower.clients import argument_kind, built_client
from flox.trainers.flower.configs import scalar_config
from flox.trainers.flower.conversion import (
    as_evaluation,
    as_parameters,
    as_update,
    named_weights,
    weights_like,
)
from flox.trainers.flower.process import allow_repeated_start_method, exclusive_process


class FlowerTrainer(Trainer):
    """Runs an unchanged Flower `NumPyClient`, which loads its own data.

    The client gets the whole config, with flox's keys also under Flower's usual names, such as
    `server_round`, `partition-id`, `local-epochs` and `lr`. They count only if it reads them.

    Args:
        client_fn: Returns the client for each task. It takes the config, Flower's `Context`, a
            `cid` or nothing. A `"module:name"` need only be importable at the endpoints.
        initial_parameters_fn: Returns the first model. Default: the client's `get_parameters`.
        buffers: The indices of the parameters that no gradient trains, such as BatchNorm's means.
    """

    needs_data = False
    fits_any_model = True

    def __init__(
        self,
        client_fn: CallableOrName,
        *,
        initial_parameters_fn: CallableOrName | None = None,
        buffers: Iterable[int] | None = None,
    ) -> None:
        self.client_fn = _resolved_if_here("client_fn", client_fn)
        if callable(self.client_fn):
            argument_kind(self.client_fn)
        self.initial_parameters_fn = initial_parameters_fn and _resolved_if_here(
            "initial_parameters_fn", initial_parameters_fn
        )
        check_kind("buffers", buffers, Iterable, "a list of places among the parameters")
        self.buffers = None
        if buffers is not None:
            self.buffers = [whole_number("each of buffers", place, minimum=0) for place in buffers]
        self.knows_buffers = buffers is not None

    def buffer_names(self) -> set[str]:
        return set(map(str, self.buffers or ()))

    def initial_weights_at_endpoint(self, data: Any, config: Config) -> Weights:
        if self.initial_parameters_fn is not None:
            build = _imported("initial_parameters_fn", self.initial_parameters_fn)
            with exclusive_process(config):
                return named_weights(build(), "initial_parameters_fn")
        with self._client(config) as client:
            weights = _client_weights(client, config)
        if not weights:
            raise SettingsError(
                "the client's get_parameters gives no parameters to start from. Give "
                "FlowerTrainer an initial_parameters_fn, or the controller initial_weights"
            )
        return weights

    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        if task_or_idle().share is not None:
            raise SettingsError(
                "a Flower client loads its own data, so tasks_per_endpoint cannot share it out. "
                "Make several endpoints on the same backend, each with its own partition"
            )
        with self._client(config) as client:
            if task_or_idle().aborted:  # The last chance: the client's own loop does not ask.
                return Update(weights, 0, steps=0)
            return as_update(client.fit(as_parameters(weights), scalar_config(config)), weights)

    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        if data is not None and "endpoint" not in config:
            raise SettingsError(
                "a Flower client scores only its own data, so FlowerTrainer cannot use test_data. "
                "Set the config key `evaluate` to true, or give the controller an evaluate_fn"
            )
        _refuse_auc(config)
        with self._client(config) as client:
            return as_evaluation(client.evaluate(as_parameters(weights), scalar_config(config)))

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        if config.get("evaluate"):
            _refuse_auc(config)
        if not weights:
            self.initial_weights_at_endpoint(data, config)
            if self.initial_parameters_fn is None:
                return
        with self._client(config) as client:
            own = _client_weights(client, config)
        if weights and own:
            try:
                check_structure(
                    weights_like(weights, as_parameters(own), "get_parameters"), weights
                )
            except WeightsError as error:
                raise WeightsError(f"the client does not fit the model: {error}") from None

    def load_model(self, source: WeightsSource) -> list[Array]:
        """Return the model as a Flower client takes it: a list of arrays, which are copies.

        Args:
            source: A `Run`, a run's folder, a safetensors file or a dict of weights.
        """
        return [array.copy() for array in as_parameters(weights_in(source))]

    def __reduce__(self) -> tuple[Any, ...]:
        # Restoring the attributes imports the client's module, which needs the process prepared.
        return _blank, (type(self),), vars(self)

    @contextmanager
    def _client(self, config: Config) -> Iterator[Any]:
        client_fn = _imported("client_fn", self.client_fn)
        with exclusive_process(config) as seed_again, built_client(client_fn, config) as client:
            seed_again()  # From here on, the task's own seed decides.
            yield client


def _blank(kind: type[FlowerTrainer]) -> FlowerTrainer:
    allow_repeated_start_method()
    return kind.__new__(kind)


def _refuse_auc(config: Config) -> None:
    if config.get("auc"):
        raise SettingsError(
            "auc: true needs each row's score, which a Flower client does not return. Remove "
            "the key. An `auc` among the client's own metrics is a mean over the endpoints"
        )


def _client_weights(client: Any, config: Config) -> Weights:
    if not hasattr(client, "get_parameters"):
        return {}
    return named_weights(client.get_parameters(config=scalar_config(config)), "get_parameters")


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


def _imported(argument: str, value: CallableOrName) -> Callable[..., Any]:
    try:
        return resolved(argument, value)
    except SettingsError as error:
        if not isinstance(error.__cause__, ImportError):
            raise
        raise SettingsError(
            f"{error}. The controller could not import it either, so it did not send the code: "
            "check the name, or install that module and what it imports here"
        ) from error
