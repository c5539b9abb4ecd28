"""PyTorch's losses and lookups, as they must behave on a batch of one private row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from flox.trainers.torch.tracing.loss_calls import LossCall

_LOOKUPS = (functional.embedding, functional.embedding_bag)


class SingleRowCalls(TorchFunctionMode):  # type: ignore[misc]
    """Keeps class weights from cancelling out, and notes values that are out of range.

    Such a value is replaced, since on a GPU it would end the process, and so give its row away.
    """

    def __init__(self) -> None:
        super().__init__()
        #: Whether the row had such a value. It is a tensor, which `vmap` cannot branch on.
        self.is_faulty: Any = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func in _LOOKUPS:
            args = self._within(args[0], len(args[1]) - 1), *args[1:]
        elif func is functional.binary_cross_entropy:
            args = self._within(args[0], 1), self._within(args[1], 1), *args[2:]
        elif func in (functional.cross_entropy, functional.nll_loss):
            call = LossCall.of(func, args, kwargs)
            if call and call.is_for_classes and not call.targets.is_floating_point():
                return self._class_loss(call)
        return func(*args, **kwargs)

    def _class_loss(self, call: LossCall) -> torch.Tensor:
        counted = call.targets != call.ignored
        labels = self._within(call.targets * counted, call.scores.shape[1] - 1)
        labels = torch.where(counted, labels, call.targets)
        if call.reduction != "mean":
            return call.function(call.scores, labels, **call.options)
        # PyTorch divides by the sum of the labels' weights, which for one label is its own.
        summed = {**call.options, "reduction": "sum", "size_average": None, "reduce": None}
        return call.function(call.scores, labels, **summed) / counted.sum().clamp(min=1)

    def _within(self, values: torch.Tensor, most: int) -> torch.Tensor:
        inside = (values >= 0) & (values <= most)
        self.is_faulty = self.is_faulty | ~inside.all()
        return torch.where(inside, values, torch.zeros_like(values))
