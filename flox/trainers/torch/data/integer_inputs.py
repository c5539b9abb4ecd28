"""Finding out whether a model takes integer inputs as they are (token ids) or as floats."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from flox.trainers.torch.data.batch import map_batch, split_batch, tensors_in
from flox.trainers.torch.tensors import float_dtype, undo_buffers_on_error

T = TypeVar("T")


class IntegerInputs:
    """Tries other input dtypes if the model fails on its first batch, and keeps what works."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        #: The dtype for each input tensor that needs another, by its place in the batch.
        self._dtypes: dict[int, torch.dtype] | None = None

    def call(self, function: Callable[[Any], T], batch: Any) -> T:
        if self._dtypes is not None:
            return function(_converted(batch, self._dtypes))
        failure = None
        for dtypes in self._choices(batch):
            try:
                with undo_buffers_on_error(self._model):
                    result = function(_converted(batch, dtypes))
            except torch.cuda.OutOfMemoryError:
                raise
            except (IndexError, RuntimeError) as error:
                failure = failure or error
            else:
                self._dtypes = dtypes
                return result
        assert failure is not None
        raise failure

    def _choices(self, batch: Any) -> Iterator[dict[int, torch.dtype]]:
        yield {}
        inputs = list(tensors_in(split_batch(batch)[0]))
        floats = [place for place, tensor in enumerate(inputs) if tensor.is_floating_point()]
        integers = [p for p, t in enumerate(inputs) if p not in floats and not t.is_complex()]
        # Pixels come with more axes and values than ids do.
        integers.sort(key=lambda place: (inputs[place].ndim, inputs[place].numel()), reverse=True)
        groups = [integers[: count + 1] for count in range(len(integers))]
        groups += [[place] for place in integers[1:]]
        yield from (dict.fromkeys(group, float_dtype(self._model)) for group in groups)
        if len(inputs) == 1 and (integers or (floats and not inputs[0].frac().any())):
            yield {0: torch.int64}


def _converted(batch: Any, dtypes: dict[int, torch.dtype]) -> Any:
    if not dtypes:
        return batch
    inputs = list(tensors_in(split_batch(batch)[0]))
    wanted = {id(inputs[place]): dtype for place, dtype in dtypes.items()}
    return map_batch(batch, lambda part: part.to(wanted[id(part)]) if id(part) in wanted else part)
