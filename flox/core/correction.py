"""The endpoint's half of a strategy: what it adds to the gradients of local training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from flox.core.weights import Weights


@dataclass
class Correction:
    """What a trainer adds to the gradient of each w: `mu * (w - w at the start) + offsets[name]`.

    Args:
        mu: The strength of the pull toward the round's model.
        offsets: A constant for each of the tensors that it names.
        gradient_sums: For the trainer to fill: for each name in `offsets`, the sum over all steps
            of the gradient as it was before the correction.
    """

    mu: float = 0.0
    offsets: Weights = field(default_factory=dict)
    gradient_sums: Weights = field(default_factory=dict)


class GradientRule(ABC):
    """A strategy's part in each training task. It is a dataclass whose fields travel as JSON.

    A strategy gives it as a value in its `config()`, from where it moves into the operation.
    """

    #: Whether it keeps arrays at the endpoint and sends extras back.
    has_state: ClassVar[bool] = False

    @abstractmethod
    def prepare(self, correction: Correction, extras: Weights, kept: Weights) -> None:
        """Fill in `correction`, from the extras that are named after tensors and what it kept."""

    def finish(
        self, correction: Correction, steps: object, kept: Weights
    ) -> tuple[Weights, Weights]:
        """The extras to send and the arrays to keep, after training. Only with `has_state`."""
        return {}, kept
