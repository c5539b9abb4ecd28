"""One newly built model, and which of its tensors travel."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from weakref import WeakValueDictionary

import numpy as np
import torch

from flox.client.context import task_or_idle
from flox.core.errors import SettingsError, WeightsError, suggest
from flox.core.weights import Array, Weights, as_section, check_structure, section
from flox.trainers.torch.machine import seeded
from flox.trainers.torch.tensors import as_array, as_real, as_tensor

#: Travels in place of the frozen tensors. All updates agree on it, so their mean keeps it.
DIGEST = "flox.frozen_digest"
#: Every site builds with this seed, so that what does not travel starts out the same.
COMMON_SEED = 0
_STATE_SECTION = "torch"

_built: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()


def build(model_fn: Callable[[], object], seed: int) -> torch.nn.Module:
    with seeded(seed):
        model: torch.nn.Module = model_fn()
    if not isinstance(model, torch.nn.Module):
        raise SettingsError(f"model_fn must return a torch.nn.Module, not {type(model).__name__}")
    if id(model) in _built:
        raise SettingsError(
            "model_fn returned the same model twice, so one endpoint's training would reach "
            "another. Build a new one at each call, or return copy.deepcopy(model)"
        )
    _built[id(model)] = model
    if any(map(torch.nn.parameter.is_lazy, _tensors_of(model).values())):
        raise SettingsError(
            "the model has lazy layers, whose shapes are not known yet. "
            "In model_fn, call it once on an input of the right shape"
        )
    return model


class Replica:
    """Each tensor is shared, private or left out as frozen. Tied ones go by their first name."""

    def __init__(
        self, model: torch.nn.Module, *, private: Sequence[str | type], share_frozen: bool
    ) -> None:
        self.model = model
        self._shared: list[str] = []
        self._private: list[str] = []
        tensors, frozen = _tensors_of(model), []
        chosen = {name for rule in private for name in _matching(rule, model, tensors)}
        for name, *aliases in _tied_groups(tensors):
            is_parameter = isinstance(tensors[name], torch.nn.Parameter)
            if not chosen.isdisjoint([name, *aliases]):
                self._private.append(name)
            elif is_parameter and not tensors[name].requires_grad and not share_frozen:
                frozen.append(name)
            else:
                self._shared.append(name)
        if not self._shared:
            raise SettingsError("the model has no tensor to share: all are private or frozen")
        self.bookkeeping = {DIGEST: _digest({n: tensors[n] for n in frozen})} if frozen else {}

    def weights(self) -> Weights:
        return self._arrays(self._shared) | self.bookkeeping

    def trained_parameters(self) -> dict[str, torch.Tensor]:
        """The shared tensors that gradients train."""
        tensors = _tensors_of(self.model)
        return {name: tensors[name] for name in self._shared if tensors[name].requires_grad}

    def buffer_names(self) -> set[str]:
        return {*self._shared, *self.bookkeeping} - self.trained_parameters().keys()

    def check_fit(self, weights: Weights) -> None:
        _check(weights, self.weights(), "the weights")

    def load(self, weights: Weights) -> None:
        """Take the shared tensors, and the private ones if this endpoint has saved any."""
        self.check_fit(weights)
        if self.bookkeeping and not np.array_equal(weights[DIGEST], self.bookkeeping[DIGEST]):
            raise WeightsError(
                "the frozen tensors that model_fn builds here are not those that the run began "
                "with. Give every machine the same pretrained files, or pass share_frozen=True"
            )
        self._fill(self._shared, weights)
        if self._private and (saved := section(task_or_idle().state, _STATE_SECTION)):
            _check(saved, self._arrays(self._private), "this endpoint's private tensors")
            self._fill(self._private, saved)

    def move_to(self, device: torch.device) -> None:
        """`Module.to` alone would part tensors that share memory but are not one parameter."""
        groups = _tied_groups(_tensors_of(self.model))
        tensors = _tensors_of(self.model.to(device))
        for name, *aliases in groups:
            first = tensors[name]
            for alias in aliases:
                if tensors[alias].data_ptr() == first.data_ptr():
                    continue
                if first.requires_grad and tensors[alias].requires_grad:
                    # A GPU steps all parameters at once, so two in one memory would lose updates.
                    owner, _, attribute = alias.rpartition(".")
                    setattr(self.model.get_submodule(owner), attribute, first)
                else:
                    tensors[alias].data = first.data

    def keep_private(self) -> None:
        if self._private:
            task_or_idle().state.update(as_section(_STATE_SECTION, self._arrays(self._private)))

    def _arrays(self, names: Iterable[str]) -> Weights:
        # Looked up anew, because a module may replace a buffer instead of changing it.
        tensors = _tensors_of(self.model)
        return {name: as_array(tensors[name]) for name in names}

    def _fill(self, names: Iterable[str], arrays: Weights) -> None:
        tensors = _tensors_of(self.model)
        for name in names:
            as_real(tensors[name].detach()).copy_(as_tensor(arrays[name]))


def _tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _tied_groups(tensors: dict[str, torch.Tensor]) -> Iterable[list[str]]:
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        place = tensor.data_ptr() or id(tensor)  # Empty tensors are all at address 0.
        groups[place, tensor.dtype, tensor.shape, tensor.stride()].append(name)
    return groups.values()


def _matching(rule: str | type, model: torch.nn.Module, names: Iterable[str]) -> list[str]:
    """The tensors that `rule` names, or that lie in a module that it names."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if isinstance(rule, type):
        inside = tuple(f"{name}." for name, module in modules.items() if isinstance(module, rule))
        found = [name for name in names if name.startswith(inside)]
    else:
        found = [n for n in names if fnmatchcase(n, rule) or fnmatchcase(n, f"{rule}.*")]
    if found:
        return found
    if isinstance(rule, type):
        raise SettingsError(f"private: the model has no {rule.__name__} that holds a tensor")
    choices = [*filter(None, modules), *names]
    raise SettingsError(f"private: no tensor matches {rule!r}. {suggest(rule, choices):.300}")


def _digest(tensors: dict[str, torch.Tensor]) -> Array:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return np.frombuffer(digest.digest(), np.uint8).copy()


def _check(given: Weights, expected: Weights, what: str) -> None:
    try:
        check_structure(given, expected)
    except WeightsError as error:
        raise WeightsError(f"{what} do not fit the model that model_fn builds: {error}") from None
