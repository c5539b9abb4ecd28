"""What the trainers of a `torch.nn.Module` share: building it, and moving weights in and out."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from flox.client.cache.worker_cache import worker_cache
from flox.core.arguments import boolean
from flox.core.config import Config
from flox.core.errors import WeightsError
from flox.core.references import CallableOrName, resolved
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Trainer, overrides
from flox.core.weights import Weights
from flox.trainers.settings import TrainingSettings
from flox.trainers.torch import devices
from flox.trainers.torch.arguments import (
    checked_private,
    is_run_or_endpoint,
    refuse_built,
)
from flox.trainers.torch.data.value_checks import checking_indices
from flox.trainers.torch.global_state import (
    enabling_grad,
    limited_threads,
    repeatable_cudnn,
    seeded,
)
from flox.trainers.torch.model.building import COMMON_SEED, build_model
from flox.trainers.torch.model.weights import DIGEST, FederatedModel
from flox.trainers.torch.tensors import float_dtype


class ModuleTrainer(Trainer):
    """A trainer whose `model_fn` builds a `torch.nn.Module`. Subclasses say how it is trained."""

    def __init__(
        self, model_fn: CallableOrName, *, private: Sequence[str | type], share_frozen: bool
    ) -> None:
        refuse_built(model_fn=model_fn)
        self.model_fn = resolved("model_fn", model_fn)
        self.private = checked_private(private)
        self.share_frozen = boolean("share_frozen", share_frozen)

    @property
    def builds_at_endpoints(self) -> bool:  # type: ignore[override]
        """Whether there may be a frozen base, and the initial model is all `model_fn`'s."""
        methods = ("initial_weights", "import_weights", "buffer_names")
        return not (self.share_frozen or any(overrides(self, ModuleTrainer, m) for m in methods))

    def load_model(
        self, source: WeightsSource, *, untrained_private: bool = False
    ) -> torch.nn.Module:
        """Return a new model with the given weights, in `eval` mode.

        Args:
            source: A `Run`, a run's folder, a safetensors file, weights or a `state_dict`. A run
                gives the model that `test_data` scored, whose private tensors are untrained.
            untrained_private: Whether other weights may lack the private tensors, too.
        """
        with enabling_grad():
            federated = self._new_federated()
            shared, private = federated.split_state_dict(weights_in(source))
            lacks_private = federated.private and not private
            if lacks_private and not untrained_private and not is_run_or_endpoint(source):
                raise WeightsError(
                    f"these weights lack the private tensors, such as {federated.private[0]!r}, "
                    "which never leave an endpoint. For its model, call load_model in a client's "
                    "hook there. To have them as model_fn builds them, pass untrained_private=True"
                )
            federated.load(shared, private)
            return federated.model.eval()

    @enabling_grad()
    def initial_weights(self, seed: int) -> Weights:
        federated = self._federated() if seed == COMMON_SEED else self._new_federated(seed)
        self._check_model(federated.model)
        if federated.frozen_digest and seed != COMMON_SEED:
            # Trained tensors may be derived from frozen ones, so both must come from one build.
            weights = federated.weights()
            del federated  # Two bases might not fit.
            common = self._federated().weights()
            return weights if np.array_equal(weights[DIGEST], common[DIGEST]) else common
        return federated.weights()

    @enabling_grad()
    def import_weights(self, weights: Mapping[str, Any]) -> Weights:
        federated = self._federated()
        shared, private = federated.split_state_dict(weights)
        for name, built in federated.private_weights().items():
            if not np.array_equal(private.get(name, built), built):
                raise WeightsError(
                    f"the private tensor {name!r} does not travel, so it starts as model_fn "
                    "builds it. Load it in model_fn, or leave it out of the weights"
                )
        return shared

    @enabling_grad()
    def buffer_names(self) -> set[str]:
        return self._federated().buffer_names()

    @abstractmethod
    def _check_model(self, model: torch.nn.Module) -> None:
        """Raise if this trainer is not the one for such a model."""

    def _new_federated(self, seed: int = COMMON_SEED) -> FederatedModel:
        model = build_model(self.model_fn, seed, may_copy=not self.private)
        return FederatedModel(model, private=self.private, share_frozen=self.share_frozen)

    def _federated(self, config: Config | None = None) -> FederatedModel:
        """A model as new. One that the worker keeps may already be on the device for `config`."""
        if not worker_cache.is_open or (self.share_frozen and config is None):
            return self._new_federated()
        from flox.trainers.torch.model.resident import resident_model

        return resident_model(self._new_federated, (self.model_fn, self.private), config)

    @contextmanager
    def _module(
        self, weights: Weights | None, config: Config
    ) -> Iterator[tuple[FederatedModel, torch.device]]:
        """A task's model on its device, under the task's seed and number of threads."""
        seed = TrainingSettings.from_config(config).seed
        with limited_threads(config), enabling_grad():
            federated = self._federated(config)
            self._check_model(model := federated.model)
            if weights is not None:
                federated.load(weights)
            device = devices.choose_device(config, float_dtype(model))
            federated.move_to(device)
            with seeded(seed, device), repeatable_cudnn(), checking_indices(model):
                yield federated, device
