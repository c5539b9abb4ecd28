"""A run's codec, applied to what travels: updates, the model's changes and a strategy's extras."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from flox.compression.base import Codec, left_over
from flox.compression.quantization import Quantization
from flox.core.errors import ProtocolError, SettingsError, WeightsError
from flox.core.weights import (
    Array,
    Weights,
    size_in_bytes,
    split_extras,
    structure_of,
    trained_tensors,
    with_extras,
    working_dtype,
)

#: An endpoint runs these and no others, whatever a controller sends.
CODECS: dict[str, type[Codec]] = {"Quantization": Quantization}
#: The names under which payloads travel among arrays.
_CHANGE, _CHANGE_AND_EXTRAS, _EXTRAS = "flox_change", "flox_change_and_extras", "flox_gradients"


@dataclass(frozen=True)
class Compressor:
    """Both halves of each encoding. An endpoint gets its own from the controller's `to_json`."""

    codec: Codec
    #: The float tensors that gradients do not train. They stay exact.
    buffers: Set[str] = frozenset()
    #: The strategy's `extras_are_gradients`. Other extras stay exact.
    rounds_extras: bool = False
    #: Whether the aggregator may drop or clip parts of an update, as a median does.
    updates_are_votes: bool = False

    @property
    def update_codec(self) -> Codec:
        """The codec that endpoints are told to use.

        A residual counts on all that was sent being added up. Each endpoint would send a value in
        a round of its own, and a median would drop every one of them as an outlier.
        """
        return self.codec.without_residual() if self.updates_are_votes else self.codec

    def to_json(self, model: Weights) -> dict[str, Any]:
        return {
            "codec": [type(self.update_codec).__name__, vars(self.update_codec)],
            "buffers": [place for place, name in enumerate(model) if name in self.buffers],
            "rounds_extras": self.rounds_extras,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any], model: Weights) -> Compressor:
        names = list(model)
        buffers = {names[place] for place in fields["buffers"]}
        return cls(codec_in(fields), buffers, fields["rounds_extras"])

    def encode_step(
        self, start: Weights, end: Weights, seed: int, residual: Weights
    ) -> tuple[Array, Weights, Weights]:
        """The change of the global model, the model that it decodes to, and the next residual."""
        payload = self._encode(start, end, seed, residual)
        decoded = self.codec.decode(start, payload.data)
        return payload, decoded, self._residual(end, decoded, residual)

    def encode_update(
        self, start: Weights, arrays: Weights, seed: int, residual: Weights
    ) -> tuple[Weights, Weights]:
        """What travels of a trained model and its extras, and the next residual.

        A model of the wrong structure travels as it is, for the controller to say what is wrong.
        """
        end, extras = split_extras(arrays)
        if structure_of(end) != structure_of(start):
            return arrays, residual
        key, gradients = _CHANGE, {}
        if self._are_rounded(extras, start):
            key, gradients, extras = _CHANGE_AND_EXTRAS, with_extras({}, extras), {}
            start = with_extras(start, self._no_gradients(start))
        payload, left = self._encode(start, end | gradients, seed, residual), {}
        if gradients or self.codec.keeps_residual:
            decoded = self.codec.decode(start, payload.data)
            # The controller sums gradients up for the whole run, so none of one may be lost.
            left = self._residual(end, decoded, residual) | left_over(gradients, decoded, residual)
        return with_extras({key: payload}, extras), left

    def decode_update(self, start: Weights, arrays: Weights) -> Weights:
        """The inverse of `encode_update`, for arrays that need not be trusted."""
        sent, extras = split_extras(arrays)
        if list(sent) == [_CHANGE_AND_EXTRAS] and self.rounds_extras:
            start = with_extras(start, self._no_gradients(start))
        elif list(sent) != [_CHANGE]:
            return arrays
        return with_extras(self._decode(start, *sent.values()), extras)

    def expected_update_bytes(self, model: Weights, extras: Weights) -> int:
        if self._are_rounded(extras, model):
            return self.update_codec.expected_bytes(with_extras(model, extras), self.buffers)
        return self.update_codec.expected_bytes(model, self.buffers) + size_in_bytes(extras)

    def encode_extras(self, model: Weights, extras: Weights, seed: int) -> tuple[Weights, Weights]:
        """What travels of the extras that go out with `model`, and what that decodes to."""
        if not self._are_rounded(extras, model):
            return extras, extras
        # They are no change, so there is no later one to take a residual.
        codec, zeros = self.codec.without_residual(), self._no_gradients(model)
        payload = codec.encode(zeros, extras, exact=self.buffers, seed=seed, residual={})
        sent = {_EXTRAS: np.frombuffer(payload, np.uint8)}
        return sent, self.decode_extras(model, sent)

    def decode_extras(self, model: Weights, sent: Weights) -> Weights:
        if list(sent) != [_EXTRAS]:
            return sent
        return self._decode(self._no_gradients(model), sent[_EXTRAS])

    def _encode(self, start: Weights, end: Weights, seed: int, residual: Weights) -> Array:
        payload = self.codec.encode(start, end, exact=self.buffers, seed=seed, residual=residual)
        return np.frombuffer(payload, np.uint8)

    def _residual(self, end: Weights, decoded: Weights, last: Weights) -> Weights:
        codec = self.codec
        return left_over(end, decoded, last, codec.retention) if codec.keeps_residual else {}

    def _decode(self, start: Weights, payload: Array) -> Weights:
        if payload.dtype != np.uint8 or payload.ndim != 1:
            raise WeightsError("the compressed change is damaged: it is not a list of bytes")
        return self.codec.decode(start, payload.data)

    def _are_rounded(self, extras: Weights, model: Weights) -> bool:
        if not (self.rounds_extras and extras):
            return False
        return structure_of(extras) == structure_of(self._no_gradients(model))

    def _no_gradients(self, model: Weights) -> Weights:
        trained = trained_tensors(model, self.buffers)
        return {name: np.zeros(x.shape, working_dtype(x)) for name, x in trained.items()}


def codec_in(fields: dict[str, Any]) -> Codec:
    """The codec that `Compressor.to_json` names."""
    try:
        name, arguments = fields["codec"]
        return CODECS[name](**arguments)
    except (KeyError, TypeError, ValueError, SettingsError):
        raise ProtocolError(
            f"this endpoint's flox has no compression {fields.get('codec')!r:.80}"
        ) from None
