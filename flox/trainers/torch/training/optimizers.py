"""Giving the user's optimizer the config's learning rate, also under a scheduler."""

from __future__ import annotations

import gc
import math
from collections.abc import Collection
from typing import Any

import torch

from flox.core.config import Config
from flox.core.errors import SettingsError
from flox.trainers.settings import TrainingSettings
from flox.trainers.unused_keys import refuse_unused_keys


def apply_config(optimizer: Any, config: Config) -> torch.optim.Optimizer:
    """Check what `make_optimizer` returned, and give it the config's learning rate."""
    if not hasattr(optimizer, "param_groups"):
        raise SettingsError(
            f"optimizer_fn must return an optimizer, not {optimizer!r:.80}. To use a scheduler, "
            "step it in a hook that you add with optimizer.register_step_post_hook"
        )
    if config.get("learning_rate") is not None:
        _set_learning_rate(optimizer, TrainingSettings.from_config(config).learning_rate)
    refuse_unused_keys(config, _optimizer_settings(optimizer))
    return optimizer


def _set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """Set the rate as if the optimizer had been built with it. Groups keep their ratios."""
    groups = optimizer.param_groups
    highest = max(_base_rates(optimizer))
    if not any("initial_lr" in group for group in groups):
        if getattr(optimizer, "defaults", {}).get("lr") and highest:  # A hook may start from it.
            optimizer.defaults["lr"] = rate * (optimizer.defaults["lr"] / highest)
        for group in groups:
            group["lr"] = rate * (group["lr"] / highest) if highest else rate
        return

    # A scheduler has already changed the rates, and has its own copy of what they were.
    schedulers = _schedulers_of(optimizer)
    peaks = [group["max_lr"] for group in groups if "max_lr" in group]
    peaks += [peak for scheduler in schedulers for peak in getattr(scheduler, "max_lrs", ())]
    if any(math.isclose(rate, given) for given in (highest, max(peaks, default=highest))):
        return
    if peaks or not highest or not schedulers:
        raise SettingsError(
            "the config has a learning_rate, but the optimizer's scheduler sets rates of its own, "
            "or nothing keeps that scheduler to step it. Give the rate in only one of the two "
            "places, and step the scheduler in a hook that you add with register_step_post_hook"
        )
    for group in groups:
        for key in {"lr", "initial_lr"} & group.keys():
            group[key] = rate * (group[key] / highest)
    for scheduler in schedulers:
        for name in {"base_lrs", "base_values", "_last_lr"} & vars(scheduler).keys():
            setattr(scheduler, name, [rate * (old / highest) for old in getattr(scheduler, name)])


def _optimizer_settings(optimizer: torch.optim.Optimizer) -> dict[str, Collection[object]]:
    groups = optimizer.param_groups
    return {
        "learning_rate": [*_base_rates(optimizer), *(group.get("max_lr") for group in groups)],
        "momentum": [group.get("momentum", group.get("betas", [0])[0]) for group in groups],
        "weight_decay": [group.get("weight_decay", 0) for group in groups],
        "optimizer": [kind.__name__.lower() for kind in type(optimizer).__mro__],
    }


def _base_rates(optimizer: torch.optim.Optimizer) -> list[float]:
    return [float(g.get("initial_lr", g.get("lr")) or 0) for g in optimizer.param_groups]


def _schedulers_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The optimizer's schedulers. It does not know them, so their references to it are sought."""
    holders = gc.get_referrers(optimizer)
    attributes = [h for h in holders if type(h) is dict and h.get("optimizer") is optimizer]
    holders += gc.get_referrers(*attributes) if attributes else []
    found = {
        id(holder): holder
        for holder in holders
        if (own := getattr(holder, "__dict__", {})).get("optimizer") is optimizer
        and ("base_lrs" in own or "base_values" in own)
    }
    return list(found.values())
