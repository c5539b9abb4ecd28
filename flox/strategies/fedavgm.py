"""Momentum on the server (Hsu, Qi and Brown, 2019)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flox.core.arguments import real_number
from flox.core.weights import Array, Weights, in_blocks, new_tensors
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
        velocity = new_tensors({f"u/{name}": d for name, d in change.items()})
        for name, x in model.items():
            rate, key = self._rate(name, x, state), f"u/{name}"
            earlier = state[key] if key in state else np.zeros_like(change[name])
            for d, u, old in in_blocks(change[name], velocity[key], earlier):
                np.multiply(old, self.momentum, out=u)
                u += d
                np.multiply(u, rate, out=d)
        return change, velocity

    def _rate(self, name: str, x: Array, state: Weights) -> float:
        return self.learning_rate
