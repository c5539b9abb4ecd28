"""The gradient of each row of a sample, a few rows at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch.func import functional_call, grad, vmap

from flox.client.context import task_or_idle
from flox.core.disclosure import library_message
from flox.core.errors import SettingsError
from flox.core.weights import Array
from flox.trainers.torch.data.batch import map_tensors, on_device, tensors_in
from flox.trainers.torch.dpsgd.failures import MACHINE_ERRORS
from flox.trainers.torch.dpsgd.row_loss import RowLoss
from flox.trainers.torch.dpsgd.rows import IndexedRows, form_of
from flox.trainers.torch.model.wrappers import is_compiled

T = TypeVar("T")

#: The most rows in a physical batch. On a CPU, more are no quicker.
_MOST_ROWS = 128
#: The most values in a physical batch's gradients: 128 MB of float32.
_MOST_GRADIENT_VALUES = 2**25
#: The same for its inputs, which stand in for the activations that grow with them.
_MOST_INPUT_VALUES = 2**20


class PhysicalBatch(NamedTuple):
    """The results of some rows. Each tensor has the rows on its first axis."""

    #: One tensor for each trained parameter.
    gradients: Sequence[torch.Tensor]
    #: As `RowLoss` gives them.
    scores: torch.Tensor


class RowGradients:
    """Runs the model on each row alone: under `vmap` if it can, and else in a loop.

    Opacus's hooks see whole batches, and so trust the model and the loss to keep rows apart.
    Which way a row takes depends on its form and on the `made_up` rows, never on another's values.
    """

    def __init__(
        self, loss: RowLoss, rows: IndexedRows, made_up: list[Any], device: torch.device
    ) -> None:
        self._loss, self._rows, self._device = loss, rows, device
        self._trained = {name: p for name, p in loss.named_parameters() if p.requires_grad}
        self.parameters: list[torch.Tensor] = list(self._trained.values())
        self._template, self._form = made_up[0], form_of(made_up[0])
        inputs = sum(tensor.numel() for tensor in tensors_in(self._template))
        self._size = min(
            _MOST_ROWS,
            _MOST_GRADIENT_VALUES // max(sum(p.numel() for p in self.parameters), 1),
            _MOST_INPUT_VALUES // max(inputs, 1),
        )
        self._try_backward()
        self.is_vectorized = self._size > 1 and self._vmap_agrees(made_up)

    def of(self, sample: Array) -> Iterator[PhysicalBatch]:
        """The results of the sample's rows, without those on which the code raises an error."""
        task, size = task_or_idle(), self._size if self.is_vectorized else 1
        for start in range(0, len(sample), size):
            if task.aborted:
                return
            numbers = sample[start : start + size]
            if self.is_vectorized and self._rows.are_arrays:
                yield from self._of_stack(
                    [t[:, None] for t in tensors_in(self._rows.take(numbers))]
                )
                continue
            alike = []
            for row in (_unless_faulty(self._rows.row, number) for number in numbers):
                if self.is_vectorized and _unless_faulty(form_of, row) == self._form:
                    alike.append(row)
                elif row is not None and (result := _unless_faulty(self.of_one, row)):
                    yield result
            if alike:
                yield from self._of_stack(_stacked(alike))

    def of_one(self, row: Any) -> PhysicalBatch:
        loss, scores = self._loss(on_device(row, self._device))
        # Not `backward`, which would show this gradient to an optimizer that steps in a hook.
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return PhysicalBatch([each.to_dense()[None] for each in gradients], scores[None])

    def _try_backward(self) -> None:
        """Raise an error that every row would have, and that would leave only the noise."""
        try:
            self.of_one(self._template)
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise SettingsError(
                f"DPSGD cannot take the gradient of a made-up row: {library_message(error)}"
            ) from error

    def _of_stack(self, tensors: list[torch.Tensor]) -> Iterator[PhysicalBatch]:
        if result := _unless_faulty(self._vectorized, tensors):
            yield result
        elif (half := len(tensors[0]) // 2) > 0:  # A faulty row must not take others with it.
            yield from self._of_stack([tensor[:half] for tensor in tensors])
            yield from self._of_stack([tensor[half:] for tensor in tensors])

    def _vectorized(self, tensors: list[torch.Tensor]) -> PhysicalBatch:
        def loss_of(parameters: dict[str, torch.Tensor], parts: list[torch.Tensor]) -> Any:
            remaining = iter(parts)
            row = map_tensors(self._template, lambda _: next(remaining))
            return functional_call(self._loss, parameters, (row,))

        each = vmap(grad(loss_of, has_aux=True), in_dims=(None, 0), randomness="different")
        parameters = {name: parameter.detach() for name, parameter in self._trained.items()}
        with warnings.catch_warnings(), torch.no_grad():  # `grad` has a graph of its own.
            warnings.filterwarnings("ignore", "There is a performance drop")
            gradients, scores = each(parameters, on_device(tensors, self._device))
        return PhysicalBatch(list(gradients.values()), scores)

    def _vmap_agrees(self, made_up: list[Any]) -> bool:
        """Whether `vmap` can run the model, and finds the gradients that `backward` does."""
        if is_compiled(self._loss) or not _unless_faulty(self._vectorized, _stacked(made_up)):
            return False
        with _without_dropout(self._loss), suppress(Exception):
            together = self._vectorized(_stacked(made_up)).gradients
            return all(
                _are_close(stack[place], alone[0])
                for place, row in enumerate(made_up)
                for stack, alone in zip(together, self.of_one(row).gradients, strict=True)
            )
        return False


def _unless_faulty(function: Callable[[Any], T], argument: Any) -> T | None:
    """The result, or None after an error. Weights can be chosen so that just one row raises it."""
    try:
        return function(argument)
    except MACHINE_ERRORS:
        raise
    except Exception:
        return None


def _stacked(rows: list[Any]) -> list[torch.Tensor]:
    return [torch.stack(parts) for parts in zip(*map(tensors_in, rows), strict=True)]


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two gradients differ only by rounding, which on a GPU may be that of TF32."""
    tolerance = max(1e-2, 8 * torch.finfo(second.dtype).eps)
    first, second = first.nan_to_num(), second.nan_to_num()
    return bool((first - second).norm() <= tolerance * second.norm() + 1e-6)


@contextmanager
def _without_dropout(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:  # Not `eval`, in which some LoRA layers merge their weights.
        module.training = False
    try:
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training
