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
from flox.secure.summands import ArraySlot, Layout
from flox.secure.words import LIMBS, WORD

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
        #: The first vector to come gives it its arrays, which the others must have too.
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
                    self._add(attempt.member.name, attempt.value, attempt.reply.result)
                except WeightsError as error:
                    exchange.reject(attempt, str(error))
                attempt.value = None
                self.seconds += time.perf_counter() - start
            yield attempt

    def _add(self, site: str, vector: Array, result: dict[str, Any]) -> None:
        layout = replace(self.layout, arrays=[] if self.layout.model else _slots(result))
        if vector.size != layout.size:
            raise WeightsError(f"its vector has {vector.size:,} words, not {layout.size:,}")
        if not self._first:
            self._first, self.layout, self.total = site, layout, vector.copy()
        elif layout.arrays == self.layout.arrays:
            self.total += vector
        else:
            both = layout.arrays + self.layout.arrays
            odd = next(slot.name for slot in both if both.count(slot) == 1)
            raise WeightsError(f"its {odd!r:.200} does not match that of {self._first!r} in shape")


def _slots(result: dict[str, Any]) -> list[ArraySlot]:
    try:
        slots = [ArraySlot(*slot) for slot in result.get("slots", ())]
        sizes = (size for slot in slots for size in slot.shape)
        are_sound = len({s.name for s in slots}) == len(slots) and all(
            isinstance(s.name, str) and s.width in (1, LIMBS) for s in slots
        )
        if are_sound and all(type(size) is int and size >= 0 for size in sizes):
            return sorted(slots)
    except TypeError:
        pass
    raise WeightsError("the list of its arrays is malformed")
