"""A snapshot of a model, whose copies share nothing with each other but the frozen tensors' memory.

It is a pickle that never leaves the process. Unlike `deepcopy`, it also copies closures and local
classes, which would otherwise go on referring to the original's modules.
"""

from __future__ import annotations

import functools
import io
import pickle
import random
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from flox.client.cache.call_inputs import NotRepeatableError

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
#: One that the system seeded draws other numbers after each build, and nothing tells it apart.
_GENERATORS = (random.Random, np.random.BitGenerator, np.random.RandomState, torch.Generator)
_FUNCTION_PARTS = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__")
_MADE_BY_PYTHON = ("__dict__", "__weakref__", "_abc_impl", "__abstractmethods__")
_HEAP_TYPE = 1 << 9
#: Where a compiled module notes its own `id`, only to be unwrapped if it is compiled again.
_OWN_ID = "_torchdynamo_wrapper_id"
#: A prime, so that the rows of a checksum line up with those of no tensor.
_CHECKSUM_WIDTH = 1021


class ModelSnapshot:
    """The state of `model` and of all that it holds. Do not use `model` itself any more.

    `surroundings` are the user's objects that it may refer to, and that each task has anew.
    """

    def __init__(
        self, model: object, frozen: Iterable[torch.Tensor], surroundings: Sequence[object]
    ) -> None:
        self._frozen = {
            id(storage): storage for storage in map(torch.Tensor.untyped_storage, frozen)
        }
        pickler = _ModelPickler(file := io.BytesIO(), surroundings)
        pickler.dump(model)
        pickler.refuse_overlaps()
        pickler.refuse_ids()
        self._pickle, self._shared = file.getvalue(), pickler.kept
        #: The memory that each copy gets anew, and its device. On a GPU it would take room.
        self._copied = {
            key: (self._shared.pop(key).cpu(), kept.device)
            for key, kept in list(self._shared.items())
            if isinstance(kept, torch.UntypedStorage) and key not in self._frozen
        }
        self._checksums = list(map(_checksum, self._frozen.values()))

    @property
    def has_base(self) -> bool:
        return bool(self._frozen)

    def is_intact(self) -> bool:
        """Whether no copy has written to a frozen tensor. `_version` misses `.data` and NumPy."""
        return all(map(torch.equal, self._checksums, map(_checksum, self._frozen.values())))

    def copy(self, surroundings: Sequence[object]) -> Any:
        given = {~index: each for index, each in enumerate(surroundings)} | self._shared
        for key, (storage, device) in self._copied.items():
            given[key] = torch.UntypedStorage(storage.nbytes(), device=device).copy_(storage)
        return _ModelUnpickler(self._pickle, given).load()


class _ModelUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, given: dict[int, object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._given = given

    def persistent_load(self, key: int) -> object:
        return self._given[key]


class _ModelPickler(pickle.Pickler):
    """Pickles what belongs to the model. All else is `kept` by reference, as is tensors' memory."""

    def __init__(self, file: io.BytesIO, surroundings: Sequence[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.kept: dict[int, Any] = {}
        self._surroundings = {id(each): ~index for index, each in enumerate(surroundings)}
        self._globals = _module_globals()
        self._arrays: list[Any] = []
        self._integers: set[int] = set()
        self._ids: set[int] = set()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is int:
            self._integers.add(value)
        if type(value) in _PLAIN:
            return None
        if id(value) not in self._surroundings and not self._is_kept(value):
            return None
        if isinstance(value, torch.nn.Module | torch.nn.Parameter):
            raise NotRepeatableError("a global variable holds a part of the model")
        if id(value) in self._surroundings:
            return self._surroundings[id(value)]
        self.kept[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _GENERATORS):
            raise NotRepeatableError("it holds a random generator")
        if isinstance(value, torch.Tensor | torch.nn.Module) and _OWN_ID not in vars(value):
            self._ids.add(id(value))
        if isinstance(value, torch.Tensor):
            return _reduce_tensor(value)
        if _pickles_itself(type(value)):
            # It may leave things out, such as a compiled module's hooks.
            if any(vars(base).get("__slots__") for base in type(value).__mro__):
                raise NotRepeatableError(f"it holds a {type(value).__name__} that pickles itself")
            return _new, (type(value),), vars(value), None, None, _set_vars
        if isinstance(value, np.ndarray):
            self._arrays.append(value)
        return _reduce_code(value)

    def refuse_overlaps(self) -> None:
        """Raise if an array shares memory with a tensor or another array, as no copy would."""
        storages = (each for each in self.kept.values() if isinstance(each, torch.UntypedStorage))
        arrays = (a.base if isinstance(a.base, np.ndarray) else a for a in self._arrays)
        spans = [(s.data_ptr(), s.nbytes()) for s in storages]
        spans += [(array.ctypes.data, array.nbytes) for array in arrays]
        ordered = sorted(span for span in spans if span[1])
        if any(start + size > following for (start, size), (following, _) in pairwise(ordered)):
            raise NotRepeatableError("two of its arrays share memory")

    def refuse_ids(self) -> None:
        """Raise if the model knows one of its parts by its `id`, which is another in each copy."""
        if self._ids & self._integers:
            raise NotRepeatableError("it holds the id() of one of its modules or tensors")

    def _is_kept(self, value: Any) -> bool:
        if id(value) in self._globals:
            return True
        if isinstance(value, type) and not value.__flags__ & _HEAP_TYPE:
            return True
        if isinstance(value, type | FunctionType):
            with suppress(AttributeError, KeyError):
                path, module = value.__qualname__.split("."), sys.modules[value.__module__]
                return functools.reduce(getattr, path, module) is value
        return isinstance(value, CodeType | ModuleType | torch.UntypedStorage)


def _module_globals() -> dict[int, object]:
    """The namespaces of all modules, and their values, such as sentinels and global generators."""
    namespaces = [vars(m) for m in list(sys.modules.values()) if isinstance(m, ModuleType)]
    return {id(each): each for names in namespaces for each in (names, *names.values())}


def _pickles_itself(kind: type) -> bool:
    """Whether a class outside Python's own library decides what its pickle holds."""
    return any(
        base.__flags__ & _HEAP_TYPE
        and base.__module__.partition(".")[0] not in sys.stdlib_module_names
        and not vars(base).keys().isdisjoint(("__getstate__", "__reduce__", "__reduce_ex__"))
        for base in kind.__mro__
    )


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    has_own_kernels = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if has_own_kernels or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        raise NotRepeatableError("it holds a tensor that is more than its memory")
    if not tensor.is_leaf or tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        raise NotRepeatableError("it holds a tensor with a history or a hook")
    view = tensor.untyped_storage(), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    arguments = type(tensor), tensor.dtype, view, tensor.requires_grad, tensor.grad
    return _tensor, arguments, vars(tensor) or None, None, None, _set_vars


def _reduce_code(value: Any) -> Any:
    """Recipes for what `model_fn` may define, and pickle refuses or only names."""
    parts: dict[str, Any] = {}
    if isinstance(value, FunctionType):
        arguments = value.__code__, value.__globals__, value.__name__, None, value.__closure__
        parts = {name: getattr(value, name) for name in _FUNCTION_PARTS}
        return FunctionType, arguments, parts, None, None, _set_attributes
    if isinstance(value, CellType):
        with suppress(ValueError):  # The variable has no value.
            parts = {"cell_contents": value.cell_contents}
        return CellType, (), parts, None, None, _set_attributes
    if isinstance(value, type):
        parts = {name: part for name, part in vars(value).items() if name not in _MADE_BY_PYTHON}
        return (
            type(value),
            (value.__name__, value.__bases__, {}),
            parts,
            None,
            None,
            _set_attributes,
        )
    if isinstance(value, MethodType):
        return MethodType, (value.__func__, value.__self__)
    if type(value) is property:
        return property, (value.fget, value.fset, value.fdel)
    if type(value) in (staticmethod, classmethod):
        return type(value), (value.__func__,)
    if type(value) is weakref.ref:
        return weakref.ref, (value(),)
    return NotImplemented


def _new(kind: type) -> object:
    return object.__new__(kind)


def _tensor(
    kind: Any, dtype: torch.dtype, view: tuple[Any, ...], requires_grad: bool, grad: Any
) -> torch.Tensor:
    plain = torch.empty(0, dtype=dtype, device=view[0].device).set_(*view)
    tensor = torch.Tensor._make_subclass(kind, plain, requires_grad)
    tensor.grad = grad
    return tensor


def _set_vars(target: object, values: dict[str, Any]) -> None:
    vars(target).update(values)


def _set_attributes(target: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(target, name, value)


def _checksum(storage: torch.UntypedStorage) -> torch.Tensor:
    """The sums of the rows and of the columns of its 64-bit words, on the storage's own device.

    It reads at the speed of memory. Unlike one sum, it also shows values that were only moved.
    """
    content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole = len(content) - len(content) % (8 * _CHECKSUM_WIDTH)
    words = content[:whole].view(torch.int64).view(-1, _CHECKSUM_WIDTH)
    return torch.cat([torch.cat([words.sum(0), words.sum(1)]).view(torch.uint8), content[whole:]])
