"""Portable recipes for values whose own `__reduce__` ties them to one NumPy or Python version.

A recipe is a function and its arguments. Endpoints call the public functions below.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

Recipe: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]

_CACHED_FUNCTION = type(functools.cache(len))


def portable_recipe(value: Any) -> Recipe | None:
    """How any supported version makes `value`, or None if its own recipe will do."""
    if type(value) in (np.ndarray, np.memmap):
        return _array_recipe(value)
    if isinstance(value, np.generic) and value.dtype.itemsize:
        return scalar, (np.asarray(value),)
    if isinstance(value, np.dtype) and value.kind != "T" and value.subdtype is None:
        return _dtype_recipe(value)
    if type(value) is np.random.Generator:
        bits: Any = value.bit_generator
        return generator, (type(bits), getattr(bits._seed_seq, "state", {}), bits.state)
    if type(value) is np.random.RandomState:
        return random_state, (value.get_state(legacy=False),)
    if isinstance(value, Path) and type(value) is type(Path()):
        return Path, (value.as_posix(),)
    if isinstance(value, enum.Enum):
        return type(value), (value.value,)
    if isinstance(value, _CACHED_FUNCTION):
        return cached, (value.__wrapped__, value.cache_parameters())
    return None


def array(data: bytes, dtype: Any, shape: list[int], order: Literal["C", "F"]) -> Any:
    return np.ndarray(shape, dtype, bytearray(data), order=order)


def object_array(items: list[Any], shape: list[int]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def scalar(holder: Any) -> Any:
    return holder[()]


def generator(kind: Any, seed: dict[str, Any], state: dict[str, Any]) -> Any:
    bits = kind(np.random.SeedSequence(**seed))
    bits.state = state
    return np.random.Generator(bits)


def random_state(state: Any) -> Any:
    made = np.random.RandomState(getattr(np.random, state["bit_generator"])())
    made.set_state(state)
    return made


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _array_recipe(value: Any) -> Recipe | None:
    if value.dtype == object:
        return object_array, (list(value.flat), list(value.shape))
    if value.dtype.hasobject:
        return None
    order = "F" if value.flags.fnc else "C"
    return array, (value.tobytes(order), value.dtype, list(value.shape), order)


def _dtype_recipe(dtype: Any) -> Recipe:
    if dtype.names:
        formats, offsets = zip(*(dtype.fields[name][:2] for name in dtype.names), strict=True)
        fields = {"names": dtype.names, "formats": formats, "offsets": offsets}
        return np.dtype, ({**fields, "itemsize": dtype.itemsize},)
    from_another_package = dtype.isbuiltin == 2  # As bfloat16 is: it has no code of its own.
    return np.dtype, (dtype.type if from_another_package else dtype.str,)
