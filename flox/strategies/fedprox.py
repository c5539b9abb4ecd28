"""A pull toward the global model during local training (Li et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass

from flox.core.arguments import real_number
from flox.core.config import Config
from flox.core.correction import Correction, GradientRule
from flox.core.weights import Weights
from flox.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class FedProx(FedAvg):
    """FedAvg in which each endpoint adds (mu / 2) * |w - the round's model|^2 to its loss.

    Args:
        mu: The strength of the pull toward the round's model.
        aggregator: Combines a round's updates into one.
    """

    mu: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("mu", self.mu, minimum=0)

    def config(self) -> Config:
        return {"flox_proximal_term": ProximalTerm(float(self.mu))}


@dataclass(frozen=True)
class ProximalTerm(GradientRule):
    """The endpoint's half of FedProx."""

    mu: float

    def prepare(self, correction: Correction, extras: Weights, kept: Weights) -> None:
        correction.mu = self.mu
