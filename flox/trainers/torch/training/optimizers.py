"""Building a task's optimizer and scheduler, with the config's learning rate."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from flox.core.config import Config
from flox.core.errors import SettingsError
from flox.trainers.settings import TrainingSettings
from flox.trainers.torch.global_state import seed_secretly
from flox.trainers.torch.signatures import parameters_of
from flox.trainers.torch.training.options import LoopOptions
from flox.trainers.unused_keys import refuse_unused_keys

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
#: The greatest number that float16 rounds to 0.
_FLOAT16_ZERO = 2.0**-25


class Optimization(NamedTuple):
    """All that decides how gradients become new weights."""

    optimizer: torch.optim.Optimizer
    scheduler: Any
    scaler: torch.amp.GradScaler | None
    max_grad_norm: float
    keep_optimizer: bool


def build_optimization(
    trainer: Any, model: torch.nn.Module, device: torch.device, config: Config
) -> Optimization:
    """Call a `TorchTrainer`'s `make_optimizer` and `scheduler_fn`, and check what they give."""
    options, optimizer = LoopOptions.from_config(config), trainer.make_optimizer(model)
    if not hasattr(optimizer, "param_groups"):
        raise SettingsError(
            f"optimizer_fn must return an optimizer, not {optimizer!r:.80}. To use a scheduler, "
            "give the trainer a scheduler_fn"
        )
    _check_parameters(optimizer, model)
    _keep_noise_secret(optimizer)
    rate = None
    if config.get("learning_rate") is not None:
        _set_learning_rate(optimizer, rate := TrainingSettings.from_config(config).learning_rate)
    scheduler = trainer.scheduler_fn and _scheduler(trainer.scheduler_fn, optimizer, rate)
    refuse_unused_keys(config, _optimizer_settings(optimizer))
    is_fp16 = options.autocast == torch.float16
    if needs_closure(optimizer) and (is_fp16 or options.max_grad_norm):
        raise SettingsError(
            f"{type(optimizer).__name__} compares losses with their true gradients, so it cannot "
            f"be used with {'precision fp16' if is_fp16 else 'max_grad_norm'}"
        )
    scaler = _scaler(model, device) if is_fp16 else None
    return Optimization(optimizer, scheduler, scaler, options.max_grad_norm, trainer.keep_optimizer)


def apply_config(
    optimizers: Sequence[torch.optim.Optimizer], model: torch.nn.Module, config: Config
) -> None:
    """Check optimizers that came with their schedulers. They keep the ratio of their rates."""
    highest = max(rate for each in optimizers for rate in _base_rates(each))
    in_force: dict[str, list[object]] = {}
    for optimizer in optimizers:
        _check_parameters(optimizer, model)
        _keep_noise_secret(optimizer)
        if config.get("learning_rate") is not None:
            share = max(_base_rates(optimizer)) / highest if highest else 1
            _set_learning_rate(
                optimizer, TrainingSettings.from_config(config).learning_rate * share
            )
        for key, values in _optimizer_settings(optimizer).items():
            in_force.setdefault(key, []).extend(values)
    refuse_unused_keys(config, in_force)


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.LBFGS) or "closure" in _required(optimizer.step)


def _required(function: Callable[..., Any]) -> list[str]:
    """The arguments without which `function` cannot be called."""
    return [
        name
        for name, each in parameters_of(function).items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def _check_parameters(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    own = set(model.parameters())
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        is_trained = isinstance(parameter, torch.nn.Parameter) and parameter.requires_grad
        if is_trained and parameter not in own:
            raise SettingsError(
                f"the optimizer holds a parameter shaped {list(parameter.shape)} that is not the "
                "model's, so its training would be lost. Make it a part of the model that "
                "model_fn builds"
            )
    for group in optimizer.param_groups if isinstance(optimizer, _ADAMS) else ():
        is_half = any(p.requires_grad and p.dtype == torch.float16 for p in group["params"])
        if is_half and not group.get("fused") and group["eps"] <= _FLOAT16_ZERO:
            raise SettingsError(
                f"{type(optimizer).__name__} would turn the float16 parameters into NaN, since its "
                "eps rounds to 0 in that dtype. Have model_fn give them in float32, as with "
                "from_pretrained(..., dtype=torch.float32), and set the config's precision"
            )


def _keep_noise_secret(optimizer: torch.optim.Optimizer) -> None:
    """Opacus draws from the global generators, whose seed would let the controller subtract it."""
    if any(base.__module__.startswith("opacus.") for base in type(optimizer).__mro__):
        seed_secretly()


def _scheduler(
    scheduler_fn: Callable[..., Any], optimizer: torch.optim.Optimizer, rate: float | None
) -> Any:
    scheduler = scheduler_fn(optimizer)
    if not callable(getattr(scheduler, "step", None)) or hasattr(scheduler, "param_groups"):
        raise SettingsError(f"scheduler_fn must return a scheduler, not {scheduler!r:.80}")
    if required := _required(scheduler.step):
        raise SettingsError(
            f"{type(scheduler).__name__}.step needs {required[0]!r}, but flox steps a scheduler "
            "with the optimizer, and gives it nothing. To follow a score, let the controller's "
            "config be a function of the round that sets learning_rate"
        )
    if rate is not None and not _is_in_force(rate, optimizer, [scheduler]):
        raise SettingsError(
            f"the config has a learning_rate, but {type(scheduler).__name__} sets rates of its "
            "own. Give the rate in only one of the two places"
        )
    return scheduler


def _scaler(model: torch.nn.Module, device: torch.device) -> torch.amp.GradScaler:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16):
            raise SettingsError(
                f"precision fp16 needs the trained parameters in float32, but {name!r} is in "
                f"{parameter.dtype}. Convert them in model_fn. Frozen ones may stay as they are"
            )
    return torch.amp.GradScaler(device.type)


def _peaks(optimizer: torch.optim.Optimizer, schedulers: list[Any]) -> list[float]:
    """The highest rates of schedulers that set their own, such as `OneCycleLR`."""
    peaks = [group["max_lr"] for group in optimizer.param_groups if "max_lr" in group]
    return peaks + [peak for scheduler in schedulers for peak in getattr(scheduler, "max_lrs", ())]


def _is_in_force(rate: float, optimizer: torch.optim.Optimizer, schedulers: list[Any]) -> bool:
    """Whether the schedule starts from `rate`, or peaks at it."""
    highest = max(_base_rates(optimizer))
    peak = max(_peaks(optimizer, schedulers), default=highest)
    return any(math.isclose(rate, given, rel_tol=1e-6) for given in (highest, peak))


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
    if _is_in_force(rate, optimizer, schedulers):
        return
    if _peaks(optimizer, schedulers) or not highest or not schedulers:
        raise SettingsError(
            "the config has a learning_rate, but the optimizer's scheduler sets rates of its own, "
            "or nothing keeps that scheduler to step it. Give the rate in only one of the two "
            "places, and give the scheduler to the trainer as scheduler_fn"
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
