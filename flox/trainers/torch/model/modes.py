"""Putting a model in training mode, except for modules that `model_fn` put in `eval` mode."""

from __future__ import annotations

from collections.abc import Iterator

import torch


def start_training(model: torch.nn.Module) -> None:
    in_eval = [m for m in _kept_in_eval(model, chosen=False, parent=None) if not m.training]
    model.train()
    for module in in_eval:
        module.training = False


def _kept_in_eval(
    module: torch.nn.Module, *, chosen: bool, parent: torch.nn.Module | None
) -> Iterator[torch.nn.Module]:
    """The modules that stay in `eval` mode. `chosen` says that the parent is in training mode.

    Only then is `eval` mode the user's choice. Loaders such as `from_pretrained` leave a whole
    network in it, and a plain loop would train its dropout. Within such a network, only a frozen
    normalization keeps its statistics.
    """
    is_leaf = next(module.children(), None) is None
    is_loaded = _is_pretrained(module) and not (parent is not None and _is_pretrained(parent))
    if not module.training:
        if chosen and not is_loaded and (is_leaf or _is_frozen(module)):
            yield from module.modules()
            return
        if getattr(module, "track_running_stats", False):
            has_parameters = next(module.parameters(), None) is not None
            if _is_frozen(module if has_parameters or parent is None else parent):
                yield module
    for child in module.children():
        is_choice = module.training and (chosen or parent is None)
        yield from _kept_in_eval(child, chosen=is_choice, parent=module)


def _is_frozen(module: torch.nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _is_pretrained(module: torch.nn.Module) -> bool:
    """Whether it is a part of a Hugging Face model, or a container of such parts."""
    if type(module) in (torch.nn.Sequential, torch.nn.ModuleList):
        return not module.training and any(map(_is_pretrained, module.children()))
    return type(module).__module__.startswith(("transformers.", "diffusers."))
