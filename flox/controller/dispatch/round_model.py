"""The model as one round gives it out."""

from __future__ import annotations

from flox.core.weights import Weights, with_extras
from flox.transfer.broadcast import Broadcast


class RoundModel:
    """It stays open for as long as an update that was trained from it may still count."""

    def __init__(self, round_number: int, weights: Weights, extras: Weights) -> None:
        self.round = round_number
        self.weights = weights
        self.extras = extras
        self.broadcast = Broadcast(with_extras(weights, extras))

    def close(self) -> None:
        self.broadcast.close()
