"""A task's config, under the names and in the form that Flower clients read."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from typing import Any

from flox.core.config import RESERVED_KEYS, Config

# Flower fixes none of these. They are what its templates, tutorials and examples use.
_FLOWER_NAMES = {
    "round": ("server_round", "server-round", "current_round"),
    "total_rounds": ("num_rounds", "num-server-rounds"),
    "endpoint_index": ("partition_id", "partition-id"),
    "endpoint_count": ("num_partitions", "num-partitions"),
    "epochs": ("local_epochs", "local-epochs"),
    "batch_size": ("batch-size",),
    "learning_rate": ("lr", "learning-rate"),
    "fraction_train": ("fraction-train", "fraction_fit", "fraction-fit"),
    "fraction_evaluate": ("fraction-evaluate",),
}


def with_flower_names(config: Config) -> Config:
    """A copy of `config` without the weights, with each setting under all of its names."""
    own = {key: copy.deepcopy(value) for key, value in config.items() if key != "weights"}
    for key, others in _FLOWER_NAMES.items():
        names = (key, *others)
        # Whichever name the user chose, a client that reads another must not fall to its default.
        if (value := next((own[n] for n in names if own.get(n) is not None), None)) is not None:
            own |= {name: value for name in names if own.get(name) is None}
    return own


def scalar_config(config: Config) -> Config:
    """The config with Flower's names, flattened to numbers, booleans and text."""
    return flattened(with_flower_names(config))


def flattened(config: Config) -> Config:
    """Nested keys joined with dots, as Flower does with a pyproject.toml, and lists as JSON."""
    return {key: json.dumps(v) if isinstance(v, list) else v for key, v in _leaves(config)}


def overriding_keys(config: Config) -> Config:
    """The keys of a task's config that replace an app's own, under all of their names.

    Most that flox sets are left out. An app's `seed`, say, must stay the same at every endpoint.
    """
    given = {k: v for k, v in config.items() if k not in RESERVED_KEYS or k == "total_rounds"}
    return dict(_leaves(with_flower_names(given)))


def _leaves(values: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
