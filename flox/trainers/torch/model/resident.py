"""Keeping a model in the worker, so that it is built, and its base hashed and moved, only once."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from flox.client.cache.call_inputs import CallInputs, NotRepeatableError
from flox.client.cache.worker_cache import worker_cache
from flox.client.machine.hardware import free_unused_memory
from flox.core.config import Config
from flox.trainers.torch.devices import choose_device
from flox.trainers.torch.model.snapshot import ModelSnapshot
from flox.trainers.torch.model.weights import FederatedModel
from flox.trainers.torch.tensors import float_dtype

_log = logging.getLogger(__name__)
#: The sizes at which a model without a frozen base is kept. A smaller one is built as quickly as
#: it is copied, and a larger one might not fit beside its copy.
_KEPT_BYTES = range(2**20, 2**28)


class _Resident(NamedTuple):
    inputs: CallInputs
    default_dtype: torch.dtype
    snapshot: ModelSnapshot


def resident_model(
    build: Callable[[], FederatedModel], recipe: object, config: Config | None
) -> FederatedModel:
    """A model as `build` gives it, on the device for `config`. If it can be, it is a copy.

    `recipe` holds the user's code and all else that decides what `build` gives. A snapshot takes
    longer than most builds without a frozen base, so such a model gets no second one.
    """
    (resident, surroundings), settings = _kept(recipe), _settings()
    federated: FederatedModel
    if resident:
        inputs, federated = resident.inputs, resident.snapshot.copy(surroundings)
    else:
        with (inputs := CallInputs()).recording():
            federated = build()
    device = None if config is None else choose_device(config, float_dtype(federated.model))
    if device and device != federated.device:
        resident = None  # First, so that the memory on the old device is freed.
        federated.move_to(device)
    if resident is None:
        frozen = federated.frozen_tensors()
        try:
            if not (frozen or _may_keep_whole(federated)):
                worker_cache.decline()
                return federated
            if _settings() != settings:
                raise NotRepeatableError("it changes PyTorch's default dtype or threads")
            surroundings = surroundings or inputs.settle(recipe)
            snapshot = ModelSnapshot(federated, frozen, surroundings)
            resident = _Resident(inputs, torch.get_default_dtype(), snapshot)
            federated = snapshot.copy(surroundings)
        except Exception as error:  # Pickling the user's objects may raise anything.
            _log.info("the model is not kept, and so each task builds it: %s", error)
            if not frozen:
                worker_cache.decline()
            return federated
    worker_cache.keep(resident)
    return federated


def _kept(recipe: object) -> tuple[_Resident | None, list[object]]:
    """The kept model and this task's surroundings for it, if it is as a new one would be."""
    if not isinstance(kept := worker_cache.take(), _Resident):
        return None, []
    surroundings = kept.inputs.unchanged(recipe)
    if surroundings and kept.default_dtype == _settings()[0] and kept.snapshot.is_intact():
        return kept, surroundings
    _log.info("the model is built anew: its inputs or its frozen tensors have changed")
    if not kept.snapshot.has_base:
        worker_cache.decline()
        return None, []
    del kept
    free_unused_memory()  # Two bases might not fit.
    return None, []


def _may_keep_whole(federated: FederatedModel) -> bool:
    tensors = (*federated.model.parameters(), *federated.model.buffers())
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided)
    return worker_cache.is_open and sum(tensor.nbytes for tensor in dense) in _KEPT_BYTES


def _settings() -> tuple[torch.dtype, int]:
    """What flox puts back after each task, so that only a new build would set it again."""
    return torch.get_default_dtype(), torch.get_num_threads()
