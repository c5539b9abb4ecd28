"""Flower's `Context`, whose state is kept as endpoint state."""

from __future__ import annotations

from typing import Any

import numpy as np

from flox.client.context import task_or_idle
from flox.core.config import Config
from flox.core.errors import SettingsError

_STATE_KEY = "flower.context_state"
_ENCODING = ("ProtoRecordDict", "recorddict_from_proto", "recorddict_to_proto")


def load_context(node_id: int, node_config: Config, run_config: Config) -> Any:
    from flwr.common import Context

    serde = _serde()
    saved = serde.ProtoRecordDict.FromString(bytes(task_or_idle().state.get(_STATE_KEY, b"")))
    return Context(0, node_id, node_config, serde.recorddict_from_proto(saved), run_config)


def save_context(context: Any) -> None:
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
