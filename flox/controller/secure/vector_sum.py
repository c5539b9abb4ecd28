"""Asking for a task's reply with a mask on it, and adding up the vectors that come."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flox.client.operations.base import Operation, Output, TaskInputs
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.exchange import Exchange
from flox.controller.secure.key_exchange import KeyExchange
from flox.core.errors import WeightsError
from flox.core.weights import Array, Weights
from flox.secure.summands import Layout
from flox.secure.words import WORD

_HEADER_BYTES = 2**12


@dataclass(frozen=True)
class _MaskedReply(Operation[Array]):
    """Stands for a task's operation on the controller, which can check only a vector's form."""

    def perform(self, inputs: TaskInputs) -> Output:
        raise NotImplementedError

    def accept(self, result: dict[str, Any], arrays: Weights, model: Weights) -> Array:
        vector = arrays.get("masked")
        if vector is None or vector.dtype != WORD or vector.ndim != 1:
            raise WeightsError("the reply is not masked. Install the controller's release there")
        return vector


class VectorSum:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.total: Array = np.zeros(0, WORD)
        self.seconds = 0.0
        self._first = ""

    def masked(self, attempt: Attempt, terms: dict[str, Any], keys: KeyExchange) -> Attempt:
        """The same task, with a masked reply. No journal keeps it, as its keys end with the run."""
        masking = terms | {"shares": keys.shares_for(attempt.member.name)}
        expected = self.layout.size * WORD.itemsize
        limit = expected + (0 if self.layout.model else attempt.max_array_bytes)
        task = replace(
            attempt.task,
            request=replace(attempt.task.request, masking=masking),
            journal=None,
            update_size=expected + _HEADER_BYTES,
            max_update_size=limit + _HEADER_BYTES,
        )
        return replace(attempt, task=task, operation=_MaskedReply(), max_array_bytes=limit)

    def gather(self, exchange: Exchange, attempts: Sequence[Attempt]) -> Iterator[Attempt]:
        """Run the tasks, and give out each attempt once its vector has been added or rejected."""
        for attempt in exchange.ask(attempts):
            if attempt.reply.status == "ok":
                start = time.perf_counter()
                try:
                    self._add(attempt.member.name, attempt.value)
                except WeightsError as error:
                    exchange.reject(attempt, str(error))
                attempt.value = None
                self.seconds += time.perf_counter() - start
            yield attempt

    def _add(self, site: str, vector: Array) -> None:
        if not self._first:
            if vector.size < self.layout.size or (
                self.layout.model and vector.size > self.layout.size
            ):
                raise WeightsError(
                    f"its vector has {vector.size:,} words, not {self.layout.size:,}"
                )
            self._first, self.total = site, vector.copy()
        elif vector.size == self.total.size:
            self.total += vector
        else:
            raise WeightsError(f"its result has other keys or shapes than that of {self._first!r}")
