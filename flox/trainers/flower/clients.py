"""Building a `NumPyClient` with `client_fn`, and calling it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from flox.client.client import data_seed
from flox.core.config import Config
from flox.core.disclosure import confidential
from flox.core.errors import SettingsError
from flox.core.trainer import Evaluation, Update
from flox.core.weights import Weights
from flox.trainers.flower.configs import scalar_config, with_flower_names
from flox.trainers.flower.contexts import load_context, save_context
from flox.trainers.flower.conversion import as_evaluation, as_parameters, as_update, named_weights
from flox.trainers.flower.process import call_seeded


@dataclass(frozen=True)
class ClientCaller:
    """Calls a `NumPyClient` for one task."""

    client: Any
    config: Config

    def train(self, weights: Weights) -> Update:
        result = self.client.fit(as_parameters(weights), scalar_config(self.config))
        return as_update(result, weights)

    def evaluate(self, weights: Weights) -> Evaluation:
        result = self.client.evaluate(as_parameters(weights), scalar_config(self.config))
        return as_evaluation(result)

    def own_weights(self) -> Weights:
        if not hasattr(self.client, "get_parameters"):
            return {}
        parameters = self.client.get_parameters(config=scalar_config(self.config))
        return named_weights(parameters, "get_parameters")


def argument_kind(client_fn: Callable[..., Any]) -> Literal["config", "context", "cid"] | None:
    """What `client_fn` takes, judged as Flower does: by the parameter's name or annotation."""
    signature = inspect.signature(client_fn)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
    if len(required) > 1 or any(p.kind is p.KEYWORD_ONLY for p in required):
        raise SettingsError(
            f"client_fn must take one argument, the config or Flower's Context, not {signature}. "
            "Wrap it in a function that supplies the rest"
        )
    if not parameters or parameters[0].kind is parameters[0].KEYWORD_ONLY:
        return None
    first = parameters[0]
    annotation = str(getattr(first.annotation, "__name__", first.annotation))
    if first.name in ("context", "ctx") or "Context" in annotation:
        return "context"
    if first.name == "cid" or (annotation == "str" and first in required):
        return "cid"
    # `Client(epochs=1)` has no use for a config in the place of its default.
    return "config" if first.default is first.empty or first.name == "config" else None


@contextmanager
def built_client(client_fn: Callable[..., Any], config: Config) -> Iterator[Any]:
    """Build a client for the block, and save what it leaves in `context.state` afterwards.

    A client loads its data as it is built, so that happens under a seed that is the same in every
    task of the endpoint. Otherwise a random split would let test rows into training.
    """
    kind, seed = argument_kind(client_fn), data_seed(config)
    config = {**config, "seed": seed}

    def build() -> tuple[Any, Any]:
        if kind == "context":
            # flox has laid the endpoint's config over the run's, so both hold every key.
            node = config.get("endpoint_index", 0)
            context = load_context(node, scalar_config(config), scalar_config(config))
            return client_fn(context), context
        plain = str(config.get("endpoint_index", 0)) if kind == "cid" else with_flower_names(config)
        return client_fn(plain) if kind else client_fn(), None

    client, context = call_seeded(build, seed)
    yield _as_numpy_client(client)
    if context is not None:
        save_context(context)


def _as_numpy_client(client: Any) -> Any:
    # `to_client()` gives a private wrapper, which would serialize every array twice.
    if type(client).__name__ == "NumPyClientWrapper" and hasattr(client, "numpy_client"):
        return client.numpy_client
    is_low_level = hasattr(client, "to_client") and not _is_numpy_client(client)
    if is_low_level or isinstance(client, type) or not callable(getattr(client, "fit", None)):
        hint = ". If that is from to_client(), leave the call out" if is_low_level else ""
        found = type(client).__name__ + confidential(f" ({client!r:.80})")
        raise SettingsError(f"client_fn must return a Flower NumPyClient, not {found}{hint}")
    return client


def _is_numpy_client(client: object) -> bool:
    return any(kind.__name__ == "NumPyClient" for kind in type(client).__mro__)
