"""Momentum on the server (Hsu, Qi and Brown, 2019)."""

from __future__ import annotations

from dataclasses import dataclass

from flox.core.arguments import real_number
from flox.core.weights import Array, Weights
from flox.strategies.fedavg import ServerOptimizer


@dataclass(frozen=True)
class FedAvgM(ServerOptimizer):
    learning_rate: float = 1.0
    momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("learning_rate", self.learning_rate, above=0)
        real_number("momentum", self.momentum, minimum=0, below=1)

    def steps_for(self, model: Weights, change: Weights, state: Weights) -> tuple[Weights, Weights]:
        steps, velocity = {}, {}
        for name, x in model.items():
            u = self.momentum * state.get(f"u/{name}", 0) + change[name]
            steps[name] = self._rate(name, x, state) * u
            velocity[f"u/{name}"] = u
        return steps, velocity

    def _rate(self, name: str, x: Array, state: Weights) -> float:
        return self.learning_rate
