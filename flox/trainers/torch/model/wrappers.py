"""Modules that only change how another one is run: `torch.compile` and `DataParallel`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
#: PyTorch has no public name for it, but every checkpoint of a compiled model holds this one.
COMPILED = "_orig_mod"


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    while child := _wrapped_child(model):
        model = model.get_submodule(child)
    return model


def is_compiled(model: torch.nn.Module) -> bool:
    return any(_wrapped_child(module) == COMPILED for module in model.modules())


@contextmanager
def recording_outputs(model: torch.nn.Module | None) -> Iterator[list[Any]]:
    """Collect the model's outputs during the block. TorchScript takes no hooks, and gives none."""
    outputs: list[Any] = []
    if model is None or isinstance(model, torch.jit.ScriptModule):
        yield outputs
    else:
        with model.register_forward_hook(lambda *call: outputs.append(call[2])):
            yield outputs


def plain_names(model: torch.nn.Module, names: Iterable[str]) -> dict[str, str]:
    """What each of the model's tensors or modules would be called without the wrappers."""
    wrapped = {
        f"{path}.{child}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if (child := _wrapped_child(module))
    }

    def plain(name: str) -> str:
        parts = name.split(".")
        return ".".join(p for at, p in enumerate(parts, 1) if ".".join(parts[:at]) not in wrapped)

    return {name: plain(name) if wrapped else name for name in names}


def _wrapped_child(module: torch.nn.Module) -> str | None:
    if isinstance(module, _PARALLEL):
        return "module"
    return COMPILED if next(module.named_children(), ("",))[0] == COMPILED else None
