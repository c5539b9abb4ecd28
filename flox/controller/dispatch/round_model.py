"""The model that tasks start from."""

from __future__ import annotations

from flox.core.weights import Weights, size_in_bytes, with_extras
from flox.transfer.broadcast import Broadcast


class RoundModel:
    """A model, the round that made it, and the strategy's extras that travel with it.

    Whoever makes it closes it, once no reply that rests on it can still count.
    """

    def __init__(self, made_in: int, weights: Weights, extras: Weights | None = None) -> None:
        self.weights = weights
        self.extras = extras or {}
        self.broadcast = Broadcast(both := with_extras(weights, extras), made_in)
        #: The bytes that the list of the arrays adds to them.
        self.header_bytes = self.broadcast.size - size_in_bytes(both)

    @property
    def made_in(self) -> int:
        return self.broadcast.made_in

    def close(self) -> None:
        self.broadcast.close()
        self.weights, self.extras = {}, {}  # A task that never ends keeps this object alive.
