"""Putting a model in training mode, except for the parts that `model_fn` meant to hold still."""

from __future__ import annotations

from collections.abc import Iterator

import torch


def start_training(model: torch.nn.Module) -> None:
    held = [module for module in _held(model, chosen=False, parent=None) if not module.training]
    model.train()
    for module in held:
        module.training = False


def _held(
    module: torch.nn.Module, *, chosen: bool, parent: torch.nn.Module | None
) -> Iterator[torch.nn.Module]:
    """`chosen` is whether `eval` mode here is the user's choice: the parent is in training mode.

    Loaders such as `from_pretrained` leave a whole network in `eval` mode, and a plain loop would
    train its dropout. Within one, only a frozen normalization keeps its statistics.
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
        yield from _held(child, chosen=is_choice, parent=module)


def _is_frozen(module: torch.nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _is_pretrained(module: torch.nn.Module) -> bool:
    """Whether it is a part of a Hugging Face model, or a container of such parts."""
    if type(module) in (torch.nn.Sequential, torch.nn.ModuleList):
        return not module.training and any(map(_is_pretrained, module.children()))
    return type(module).__module__.startswith(("transformers.", "diffusers."))
