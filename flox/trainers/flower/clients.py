"""Building a `NumPyClient` with `client_fn`, and keeping the state of its `Context`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from flox.client.client import data_seed
from flox.client.context import task_or_idle
from flox.core.config import Config
from flox.core.disclosure import confidential
from flox.core.errors import SettingsError
from flox.trainers.flower.configs import scalar_config, with_flower_names
from flox.trainers.flower.process import call_seeded

_STATE_KEY = "flower.context_state"
_ENCODING = ("ProtoRecordDict", "recorddict_from_proto", "recorddict_to_proto")


def argument_kind(client_fn: Callable[..., Any]) -> Literal["config", "context", "cid"] | None:
    """What `client_fn` takes, judged as Flower does: by the parameter's name or annotation."""
    if type(client_fn).__name__ == "ClientApp":
        raise SettingsError("client_fn is a ClientApp: pass the client_fn that it was made from")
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
            context = _load_context(config)
            return client_fn(context), context
        plain = str(config.get("endpoint_index", 0)) if kind == "cid" else with_flower_names(config)
        return client_fn(plain) if kind else client_fn(), None

    client, context = call_seeded(build, seed)
    yield _as_numpy_client(client)
    if context is not None:
        _save_context(context)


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


def _load_context(config: Config) -> Any:
    from flwr.common import Context

    serde = _serde()
    saved = serde.ProtoRecordDict.FromString(bytes(task_or_idle().state.get(_STATE_KEY, b"")))
    return Context(
        run_id=0,
        node_id=config.get("endpoint_index", 0),
        # flox has laid the endpoint's config over the run's, so both hold every key.
        node_config=scalar_config(config),
        run_config=scalar_config(config),
        state=serde.recorddict_from_proto(saved),
    )


def _save_context(context: Any) -> None:
    state = task_or_idle().state
    encoded = _serde().recorddict_to_proto(context.state).SerializeToString(deterministic=True)
    if encoded:
        state[_STATE_KEY] = np.frombuffer(encoded, np.uint8)
    else:
        state.pop(_STATE_KEY, None)


def _serde() -> Any:
    """Flower's private module for encoding state. The public alternative would be to pickle."""
    from flwr import __version__ as version

    try:
        import flwr.common.serde as serde
    except ImportError:
        serde = None
    if not all(hasattr(serde, name) for name in _ENCODING):
        raise SettingsError(
            f"flox cannot keep a Context's state in flwr {version}. It needs 1.17 or newer; "
            "if this one is newer, install a newer flox or an older flwr"
        )
    return serde
