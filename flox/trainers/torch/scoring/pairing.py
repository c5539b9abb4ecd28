"""Giving the user's code the targets in the shape and dtype in which they meet their outputs.

No one shape suits all code: for outputs `(n, 1)`, `outputs - targets` needs a column, and
`outputs[:, 0] - targets` does not. So the first batch of each kind is traced, and gets the first
form of the targets with which nothing fails or broadcasts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from flox.core.errors import ArrayError, FloxError
from flox.trainers.torch.scoring.watch import BroadcastError, Watch, differ_only_in_ones


class Paired(NamedTuple):
    result: Any
    watch: Watch


class Pairing:
    """For one function of the user's, which messages call `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._chosen: dict[Hashable, int] = {}

    def call(self, function: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> Paired:
        """Call `function(outputs, targets)`, which must be free of side effects if it fails."""
        if not isinstance(targets, torch.Tensor):
            return _watched(Watch(), function, outputs, targets)
        shape = outputs.shape if isinstance(outputs, torch.Tensor) else None
        forms = _forms(targets, outputs)
        return self._first_fit(function, outputs, targets, forms, Exception, lambda result: shape)

    def call_model(
        self,
        function: Callable[[Any, Any], Any],
        inputs: Any,
        targets: Any,
        shape_of: Callable[[Any], Any],
    ) -> Paired:
        """As `call`, for code that runs the model too. `shape_of(result)` is its outputs'."""
        if not isinstance(targets, torch.Tensor):
            return _watched(Watch(), function, inputs, targets)
        forms = _forms(targets, None)
        return self._first_fit(function, inputs, targets, forms, BroadcastError, shape_of)

    def _first_fit(
        self,
        function: Callable[[Any, Any], Any],
        first: Any,
        targets: torch.Tensor,
        forms: list[tuple[torch.Size, torch.dtype]],
        retried: type[Exception],
        shape_of: Callable[[Any], Any],
    ) -> Paired:
        kind = tuple((_ones(shape), dtype) for shape, dtype in forms), _ones(_shape(first))
        if (chosen := self._chosen.get(kind)) is not None:
            return _watched(Watch(), function, first, _in_form(targets, *forms[chosen]))

        failures: dict[tuple[torch.Size, torch.dtype], Exception] = {}
        found = None
        for index, (shape, dtype) in enumerate(forms):
            if found and shape != targets.shape:
                continue
            watch, formed = Watch(), _in_form(targets, shape, dtype)
            watch.trace(first, formed)
            try:
                paired = _watched(watch, function, first, formed)
                if (outputs := shape_of(paired.result)) in watch.unequal:
                    raise BroadcastError(outputs, shape)
            except FloxError:
                raise
            except Exception as error:
                if not failures and not isinstance(error, retried):
                    raise
                is_unequal = (outputs := shape_of(None)) in watch.unequal
                failures[shape, dtype] = BroadcastError(outputs, shape) if is_unequal else error
                continue
            found, self._chosen[kind] = paired, index
            # Code that sorts or indexes by the targets was written for their shape as given.
            if shape == targets.shape or not watch.shape_matters or retried is BroadcastError:
                break
        if found:
            return found
        raise self._explained(failures[targets.shape, targets.dtype])

    def _explained(self, error: Exception) -> Exception:
        if not isinstance(error, BroadcastError):
            return error
        return ArrayError(
            "y",
            f"{self._name} compares {error}, so that an output would meet targets that are not "
            "its own. Give y one value for each output. If one target is meant for several "
            "outputs, use targets.expand_as(outputs)",
        )


def _watched(watch: Watch, function: Callable[[Any, Any], Any], *arguments: Any) -> Paired:
    with watch:
        return Paired(function(*arguments), watch)


def _forms(targets: torch.Tensor, outputs: Any) -> list[tuple[torch.Size, torch.dtype]]:
    """The shapes and dtypes to try, the likeliest first."""
    given = targets.shape
    flat = torch.Size([*given[:1], *(size for size in given[1:] if size != 1)])
    if not isinstance(outputs, torch.Tensor):
        shapes = [given, flat, torch.Size([*given, 1]), torch.Size([*given[:1], 1, *given[1:]])]
        dtypes = [targets.dtype]
    elif differ_only_in_ones(outputs.shape, given):
        shapes = [outputs.shape, given, flat]
        is_castable = outputs.is_floating_point() and not targets.is_complex()
        dtypes = [outputs.dtype if is_castable else targets.dtype, targets.dtype]
    else:
        shapes = [given, flat, torch.Size([*given, 1])]
        is_integral = not (targets.is_floating_point() or targets.is_complex())
        are_labels = is_integral or (targets.is_floating_point() and not targets.frac().any())
        dtypes = [targets.dtype, torch.int64 if are_labels else targets.dtype]
    return list(dict.fromkeys((shape, dtype) for shape in shapes for dtype in dtypes))


def _in_form(targets: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return (targets if shape == targets.shape else targets.reshape(shape)).to(dtype)


def _shape(value: Any) -> torch.Size:
    return value.shape if isinstance(value, torch.Tensor) else torch.Size()


def _ones(shape: torch.Size) -> tuple[bool, ...]:
    return tuple(size == 1 for size in shape)
