"""Taking an object apart into what decides its behaviour: by default, all that a pickle saves.

The exceptions are objects whose pickle differs from process to process.
"""

from __future__ import annotations

import copyreg
import functools
import hashlib
import inspect
import io
import sys
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np

from flox.backends.base import Backend
from flox.core.weights import Array
from flox.transfer.code.modules.libraries import counts_by_version
from flox.transfer.code.reductions import portable_recipe

_PIECE_BYTES = 2**24
LOCKS = (type(threading.Lock()), type(threading.RLock()))


def array_digest(array: Array) -> str:
    """A digest of every value, in whatever layout, made without copying a large array."""
    content = hashlib.sha256(ascii((array.dtype.name, array.dtype.descr, array.shape)).encode())
    rows = np.atleast_1d(array)
    step = max(1, _PIECE_BYTES * len(rows) // max(rows.nbytes, 1))
    for start in range(0, len(rows) if rows.nbytes else 0, step):
        content.update(np.ascontiguousarray(rows[start : start + step]).view(np.uint8).data)
    return content.hexdigest()


def contents_of(value: Any) -> dict[str, Any]:
    """An object's parts by name, attributes with a leading dot. Raises if it cannot be read."""
    kind: Any = type(value)
    if (special := _special_contents(value)) is not None:
        return {"type": kind, **special}
    if recipe := portable_recipe(value):
        return {"made": recipe}
    reducer = copyreg.dispatch_table.get(kind)
    reduced: Any = reducer(value) if reducer else kind.__reduce_ex__(value, 4)
    if isinstance(reduced, str):
        return {"type": kind, "name": reduced}
    padded: list[Any] = [*reduced, None, None, None]
    maker, arguments, state, items, entries = padded[:5]
    contents = {"type": kind, "made": (maker, arguments)}
    if items is not None or entries is not None:
        contents |= {"items": list(items or ()), "entries": dict(entries or ())}
    if type(state) is tuple and len(state) == 2 and hasattr(kind, "__slots__"):
        state = {**(state[0] or {}), **state[1]} if type(state[1]) is dict else state
    if type(state) is dict and all(type(key) is str for key in state):
        return contents | attributes(state)
    return contents if state is None else {**contents, "state": state}


def is_address(value: object) -> bool:
    """Whether a value is the `id` of an object, by which libraries keep track of theirs."""
    if type(value) is not int or value < 2**40 or value % 8:
        return False
    return any(abs(value - id(sample)) < 2**35 for sample in (is_address, Backend))


def attributes(namespace: dict[str, Any]) -> dict[str, Any]:
    return {f".{name}": namespace[name] for name in sorted(namespace)}


def holds_plainly(value: Any, attribute: str) -> bool:
    """Whether reading the attribute just gives what the object's own dict holds."""
    with suppress(Exception):
        kind = type(value)
        is_plain = not issubclass(kind, type) and not hasattr(
            type(getattr(kind, attribute, None)), "__get__"
        )
        return is_plain and attribute in vars(value)
    return False


def is_user_defined(name: str, member: object) -> bool:
    """Whether a class has the member from its author, and not from Python's own bookkeeping."""
    if name.startswith("__") and name.endswith("__"):
        is_method = type(member) in (FunctionType, staticmethod, classmethod, property)
        return is_method or name.endswith("_fields__")  # As in a dataclass.
    return name != "_abc_impl" and not inspect.ismemberdescriptor(member)


def _special_contents(value: Any) -> dict[str, Any] | None:
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, staticmethod | classmethod):
        return {"function": value.__func__}
    if isinstance(value, property):
        return {"functions": (value.fget, value.fset)}
    if isinstance(value, functools.cached_property):
        return {"function": value.func}
    if isinstance(value, MappingProxyType):
        return {"entries": dict(value)}
    if isinstance(value, weakref.ref):
        return {"target": value()}
    if isinstance(value, Backend):
        return {"settings": value.describe()}
    if _is_output(value):
        return {"type": None}
    if isinstance(value, uuid.UUID) and value.version == 4:  # It was drawn to be unlike any other.
        return {}
    if _is_a(value, "torch", "Tensor"):
        return _tensor(value)
    if _is_a(value, "keras", "Layer"):
        return _layer(value)
    if any(_is_a(value, "keras", name) for name in ("Loss", "Metric", "Optimizer")):
        state = {k: v for k, v in vars(value).items() if k not in ("name", "_name", "_tracker")}
        return attributes({k: list(v) if isinstance(v, list) else v for k, v in state.items()})
    if _is_a(value, "keras", "Variable") or _is_a(value, "tensorflow", "Variable"):
        return {"values": np.asarray(value.numpy()), "trainable": value.trainable}
    if hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray):
        return {"values": np.asarray(value)}
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        if not type(value).__module__.startswith(("functools", "tensorflow", "jax", "numba")):
            return None
        return {"function": value.__wrapped__}  # The rest is a cache of results, or of its builds.
    return None


def _is_a(value: object, library: str, name: str) -> bool:
    kind = getattr(sys.modules.get(library), name, None)
    return inspect.isclass(kind) and isinstance(value, kind)


def _is_output(value: object) -> bool:
    if value is sys.stdout or value is sys.stderr or _is_a(value, "tqdm.std", "tqdm"):
        return True
    return isinstance(value, io.TextIOWrapper) and value.mode in ("w", "a", "x")


def _tensor(tensor: Any) -> dict[str, Any]:
    """A tensor's parts, without its device and gradient. Its pickle holds a memory address."""
    torch, plain = sys.modules["torch"], tensor.detach().cpu()
    facts = {"facts": (str(plain.dtype), tuple(plain.shape), tensor.requires_grad)}
    if plain.layout != torch.strided:
        sparse = plain.to_sparse_coo().coalesce()
        return {**facts, "indices": sparse.indices(), "values": sparse.values()}
    if plain.is_quantized:
        return {**facts, "values": plain.dequantize()}
    flat = plain.resolve_conj().resolve_neg().contiguous().as_strided((plain.numel(),), (1,))
    return {**facts, "values": flat.view(torch.uint8).numpy()}


def _layer(layer: Any) -> dict[str, Any]:
    """A Keras layer's parts, without the names that Keras numbers. Its pickle holds the time."""
    config = [layer.get_config(), layer.get_compile_config() if hasattr(layer, "fit") else None]
    names = {name: index for index, name in enumerate(dict.fromkeys(_names_in(config)))}
    sublayers = list(getattr(layer, "layers", ()))
    # The config has only the name of an activation that the user wrote.
    own = {
        name: part
        for name, part in vars(layer).items()
        if inspect.isfunction(part)
        and not counts_by_version(str(part.__globals__.get("__name__")))
        and name not in ("build", "call")
    }
    parts = {"config": _renamed(config, names), "weights": list(layer.weights), "layers": sublayers}
    return parts | attributes(own)


def _names_in(config: Any) -> Iterator[str]:
    if isinstance(config, dict) and isinstance(config.get("name"), str):
        yield config["name"]
    if isinstance(config, dict | list | tuple):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _names_in(part)


def _renamed(config: Any, names: dict[str, int]) -> Any:
    if isinstance(config, dict):
        return {k: _renamed(v, names) for k, v in config.items() if k != "shared_object_id"}
    if isinstance(config, list | tuple):
        return [_renamed(part, names) for part in config]
    return names.get(config, config) if isinstance(config, str) else config
