"""The model that tasks start from."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from flox.core.encoding import checksum, encode
from flox.core.weights import Array, Weights, size_in_bytes, with_extras
from flox.transfer.broadcast import Broadcast


class RoundModel:
    """A model, the round that made it, and the strategy's extras that travel with it.

    Whoever makes it closes it, once no reply that rests on it can still count. It takes over
    `plain`, which has the same weights and no extras, so that they are not written again.
    """

    def __init__(
        self,
        made_in: int,
        weights: Weights,
        extras: Weights | None = None,
        encoded_extras: Weights | None = None,
        plain: RoundModel | None = None,
    ) -> None:
        self.weights = weights
        self.extras = extras or {}
        self._encoded_extras = encoded_extras or self.extras
        self._plain = plain
        parts = [plain.broadcast, Broadcast(with_extras({}, extras))] if plain else []
        both = with_extras(weights, extras)
        self.broadcast: Broadcast = Broadcast(both, made_in, parts=parts)
        #: The bytes that the list of the arrays adds to them.
        self.header_bytes = self.broadcast.size - size_in_bytes(both)
        self._partial: dict[int, Broadcast] = {}

    @property
    def made_in(self) -> int:
        return self.broadcast.made_in

    @cached_property
    def digest(self) -> str:
        """The checksum of the model alone."""
        if self._plain:
            return self._plain.digest
        return checksum(encode(self.weights)) if self.extras else self.broadcast.digest

    def since(self, held: int, changes: Mapping[int, Array]) -> Broadcast:
        """What an endpoint needs that has the model of round `held`. `changes` are by round."""
        if held not in self._partial:
            later = {str(number): changes[number] for number in range(held + 1, self.made_in + 1)}
            arrays = with_extras(later, self._encoded_extras)
            self._partial[held] = Broadcast(arrays, self.made_in, stands_for=self.broadcast)
        return self._partial[held]

    def close(self) -> None:
        for broadcast in (self.broadcast, *self.broadcast.parts, *self._partial.values()):
            broadcast.close()
        if self._plain:
            self._plain.close()
        # A task that never ends keeps this object alive.
        self.weights, self.extras, self._encoded_extras = {}, {}, {}
