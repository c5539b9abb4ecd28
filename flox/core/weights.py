"""A model's weights, their structure, and the pieces in which arithmetic goes through them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from flox.core.errors import WeightsError

Array: TypeAlias = npt.NDArray[Any]
Weights: TypeAlias = dict[str, Array]
#: Weights without their values, as JSON: `{name: [dtype, shape]}`.
Structure: TypeAlias = dict[str, list[Any]]

#: The dtypes that weights may have, with their names in the safetensors format.
DTYPE_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}
METADATA_KEY = "__metadata__"
#: How the name of a tensor begins whose first axis may have another length in each round.
GROWING = "flox_growing/"
_EXTRAS = "flox_extras"
_USUAL_DTYPES = frozenset(map(np.dtype, ["float32", "float64", "int64"]))

# Arithmetic goes through a tensor in blocks that stay in the processor's cache.
BLOCK_ELEMENTS = 1 << 17
# A checkpoint's remainders are stored by bundle, so another size would be another format.
_BUNDLE_ELEMENTS = 1 << 16
#: Beyond so many bytes, the controller spends time to hold as few copies of a model as it can.
LARGE_MODEL = 2**28


@functools.lru_cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time, which takes microseconds.


def dtype_code(dtype: np.dtype[Any]) -> str | None:
    return DTYPE_CODES.get(_dtype_name(dtype))


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (importing it teaches NumPy the name)

    return np.dtype(name)


def is_integral(array: Array) -> bool:
    # bfloat16 is not of kind "f", so floats are told by what they are not.
    return array.dtype.kind in "biu"


def trained_tensors(model: Weights, buffers: Container[str]) -> Weights:
    """The tensors that gradients train: the floats that are not among the `buffers`."""
    return {name: x for name, x in model.items() if name not in buffers and not is_integral(x)}


def working_dtype(array: Array) -> np.dtype[Any]:
    """What arithmetic on a float tensor is done in: never less than float32."""
    return np.dtype("float64" if array.itemsize == 8 else "float32")


def blocks(size: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK_ELEMENTS) for start in range(0, size, BLOCK_ELEMENTS))


def bundles(weights: Weights) -> list[list[str]]:
    """The float tensors' names, in groups of one dtype: a large one alone, small ones together.

    NumPy takes longer to start on a small tensor than to go through it.
    """
    groups: list[list[str]] = []
    open_groups: dict[np.dtype[Any], list[str]] = {}
    sizes: dict[np.dtype[Any], int] = {}
    for name, array in weights.items():
        if (dtype := array.dtype).kind in "biu":
            continue
        sizes[dtype] = sizes.get(dtype, _BUNDLE_ELEMENTS + 1) + array.size
        if sizes[dtype] > _BUNDLE_ELEMENTS:
            groups.append([])
            open_groups[dtype], sizes[dtype] = groups[-1], array.size
        open_groups[dtype].append(name)
    return groups


def joined(weights: Weights, names: Sequence[str]) -> Array:
    """A bundle's values as one flat array. A single tensor is not copied."""
    if len(names) == 1:
        return weights[names[0]].reshape(-1)
    return np.concatenate([weights[name] for name in names], axis=None)


def separated(flat: Array, names: Sequence[str], like: Weights) -> Weights:
    """The inverse of `joined`, as views."""
    tensors, start = {}, 0
    for name in names:
        tensors[name] = flat[start : start + like[name].size].reshape(like[name].shape)
        start += like[name].size
    return tensors


def new_tensors(like: Weights, dtype: Callable[[Array], np.dtype[Any]] | None = None) -> Weights:
    """Empty tensors with the shapes of `like`, and its dtypes or those that `dtype` gives for them.

    Call it on the round's own thread. There malloc hands out what the round before freed, while
    another thread would get memory that the system has yet to map.
    """
    return {name: np.empty(a.shape, dtype(a) if dtype else a.dtype) for name, a in like.items()}


def in_blocks(*tensors: Array) -> Iterator[Sequence[Array]]:
    """Flat views of the same block of each of these C-ordered tensors."""
    flats = [tensor.reshape(-1) for tensor in tensors]
    return ([flat[block] for flat in flats] for block in blocks(flats[0].size))


def widened_block(block: Array, dtype: np.dtype[Any]) -> Array:
    """`block.astype(dtype, copy=False)`, in half the time from a short float to float32."""
    if block.itemsize != 2 or is_integral(block) or dtype != np.float32:
        return block.astype(dtype, copy=False)
    if block.dtype == np.float16:
        return _every_float16().take(block.view(np.uint16), mode="wrap")
    bits = block.view(np.uint16).astype(np.uint32)
    bits <<= 16  # A bfloat16 is the upper half of a float32.
    return bits.view(np.float32)


@functools.lru_cache
def _every_float16() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def widened(weights: Weights) -> Weights:
    """The weights with their floats in their working dtypes."""
    return {
        name: array if is_integral(array) else array.astype(working_dtype(array), copy=False)
        for name, array in weights.items()
    }


def change_from(start: Array, end: Array) -> Array:
    return np.asarray(np.subtract(end, start, dtype=working_dtype(start)), order="C")


def moved(start: Array, change: Array) -> Array:
    """`start + change`, except that a change of zero leaves -0.0 as it is."""
    total = np.asarray(np.subtract(0, change, dtype=np.result_type(start, change)))
    np.subtract(start, total, out=total)
    return total


@functools.lru_cache
def largest_finite(dtype: np.dtype[Any]) -> float:
    # In every float format it is the bit pattern before infinity's.
    bits = np.full(1, np.inf, dtype).view(f"u{dtype.itemsize}") - 1
    return float(bits.view(dtype)[0])


def norm_of(tensor: Array) -> float:
    flat = tensor.reshape(-1)
    return math.hypot(*(np.linalg.norm(flat[b].astype(np.float64)) for b in blocks(flat.size)))


def size_in_bytes(weights: Weights) -> int:
    return sum([array.nbytes for array in weights.values()])


def as_weights(value: object, names: Sequence[str] | None = None) -> Weights:
    """`value` as C-ordered arrays in native byte order, copied only where they are not.

    A list of arrays is accepted when `names` gives the model's order.
    """
    if names is not None and isinstance(value, list | tuple):
        if len(value) != len(names):
            raise WeightsError(f"got a list of {len(value)} tensors for a model of {len(names)}")
        value = dict(zip(names, value, strict=True))
    if not isinstance(value, Mapping):
        kind = type(value).__name__
        raise WeightsError(f"weights must be a dict of NumPy arrays, not {kind}{_advice(value)}")
    return {name: _as_tensor(name, tensor) for name, tensor in value.items()}


def _as_tensor(name: object, tensor: object) -> Array:
    if not isinstance(name, str) or name == METADATA_KEY:
        raise WeightsError(f"{name!r} cannot be the name of a tensor")
    if type(tensor) is np.ndarray and tensor.dtype in _USUAL_DTYPES and tensor.flags.c_contiguous:
        return tensor
    try:
        array = np.asarray(tensor, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise WeightsError(f"tensor {name!r} is not an array: {error}{_advice(tensor)}") from error
    if dtype_code(array.dtype) is None:
        if advice := _advice(tensor):
            raise WeightsError(
                f"tensor {name!r} is a {type(tensor).__name__}, not an array{advice}"
            )
        raise WeightsError(
            f"tensor {name!r} has dtype {array.dtype}; weights may be {', '.join(DTYPE_CODES)}"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _advice(value: object) -> str:
    """What to do about a value that is a tree of arrays, as JAX's models are."""
    parts = value if isinstance(value, list | tuple) else ()
    has_arrays = any(isinstance(p, Mapping | list | tuple) or hasattr(p, "shape") for p in parts)
    if not (has_arrays or isinstance(value, Mapping) or is_dataclass(value)):
        return ""
    return (
        ". Weights are one flat dict of arrays, so flatten a nested tree. In JAX, that is "
        "{jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in "
        "jax.tree_util.tree_leaves_with_path(params)}. docs/trainers/jax.md has a whole trainer"
    )


def read_only(weights: Weights) -> Weights:
    """Views through which the model cannot be changed."""
    views = {name: array.view() for name, array in weights.items()}
    for view in views.values():
        view.flags.writeable = False
    return views


def copy_of(weights: Weights) -> Weights:
    return {name: array.copy() for name, array in weights.items()}


def as_section(title: str, weights: Weights) -> Weights:
    """`weights` under names with which they can share a file or a state with others."""
    return {f"{title}/{name}": array for name, array in weights.items()}


def section(weights: Weights, title: str) -> Weights:
    """The inverse of `as_section`."""
    prefix = f"{title}/"
    return {name.removeprefix(prefix): a for name, a in weights.items() if name.startswith(prefix)}


def with_extras(weights: Weights, extras: Weights | None) -> Weights:
    """A model and a strategy's arrays, as the one dict in which they travel."""
    return weights | as_section(_EXTRAS, extras) if extras else weights


def split_extras(both: Weights) -> tuple[Weights, Weights]:
    if _EXTRAS not in "".join(both):
        return both, {}
    weights = {name: array for name, array in both.items() if not name.startswith(f"{_EXTRAS}/")}
    return weights, section(both, _EXTRAS)


def structure_of(weights: Weights) -> Structure:
    return {name: [_dtype_name(a.dtype), list(a.shape)] for name, a in weights.items()}


def zeros_of(structure: Structure) -> Weights:
    return {name: np.zeros(shape, dtype_named(dtype)) for name, (dtype, shape) in structure.items()}
