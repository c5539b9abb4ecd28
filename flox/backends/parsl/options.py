"""Checking the user's options for Parsl's executor, and the defaults that flox changes."""

from __future__ import annotations

import inspect
from typing import Any

from parsl.executors import HighThroughputExecutor
from parsl.launchers import SimpleLauncher, SingleNodeLauncher
from parsl.providers import LocalProvider
from parsl.providers.base import ExecutionProvider

from flox.core.arguments import check_kind, real_number, whole_number
from flox.core.errors import SettingsError, suggest

LOOPBACK = "127.0.0.1"

_DEFAULTS: dict[str, Any] = {
    "label": "flox",
    # A job that ends is noticed sooner by other means. These find a node that falls silent, and
    # heartbeats come from a process that runs no task, so a busy node is not taken for one.
    "heartbeat_period": 2,
    "heartbeat_threshold": 30,
}


def checked_options(provider: ExecutionProvider, given: dict[str, Any]) -> dict[str, Any]:
    wanted = "a Parsl provider, such as parsl.providers.SlurmProvider(...)"
    check_kind("provider", provider, ExecutionProvider, wanted, optional=False)
    whole_number("the provider's max_blocks", provider.max_blocks)
    known = {*inspect.signature(HighThroughputExecutor).parameters} - {"provider"}
    for name in given.keys() - known:
        if name in inspect.signature(type(provider)).parameters:
            raise SettingsError(f"{name} is an argument of the provider, not of ParslBackend")
        choices = sorted({*known, "shared_dir", "max_preemptions"})
        raise SettingsError(f"ParslBackend has no option {name!r}. {suggest(name, choices)}")

    options = _DEFAULTS | given
    for name, value in given.items():
        if name.endswith("port_range") and isinstance(value, list):  # YAML has no tuples.
            options[name] = tuple(value)
    if "cores_per_worker" in given:
        real_number("cores_per_worker", given["cores_per_worker"], above=0)
    period = whole_number("heartbeat_period", options["heartbeat_period"])
    if "heartbeat_threshold" not in given:
        options["heartbeat_threshold"] = max(options["heartbeat_threshold"], 4 * period)
    whole_number("heartbeat_threshold", options["heartbeat_threshold"], minimum=period + 1)
    if not options.get("address") and stays_on_this_machine(provider):
        options["address"] = LOOPBACK
    try:
        new_executor(provider, options)
    except Exception as error:  # Its class depends on the version of Parsl's type checker.
        raise SettingsError(f"ParslBackend: {error}") from None
    return options


def new_executor(provider: ExecutionProvider, options: dict[str, Any]) -> HighThroughputExecutor:
    """An executor that has not started. Without an address, Parsl would ask the internet for it."""
    addressed: dict[str, Any] = options | {"address": options.get("address") or LOOPBACK}
    return HighThroughputExecutor(provider=provider, **addressed)


def stays_on_this_machine(provider: ExecutionProvider) -> bool:
    """Whether all jobs run here. A `LocalProvider` can reach other nodes by srun or mpiexec."""
    return isinstance(provider, LocalProvider) and (
        provider.nodes_per_block == 1
        or isinstance(provider.launcher, SingleNodeLauncher | SimpleLauncher)
    )
