"""Momentum on the server with a rate for each tensor, after LARS (You et al., 2017)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flox.core.arguments import real_number
from flox.core.trainer import Update
from flox.core.weights import Array, Weights, change_from, norm_of
from flox.strategies.fedavgm import FedAvgM


@dataclass(frozen=True)
class Flars(FedAvgM):
    """As `FedAvgM`, but a tensor's rate falls as the endpoints' changes grow against its size.

    Args:
        learning_rate: The server's rate: a number, or a function of the round, from 1.
        momentum: The share of the velocity that lasts from round to round.
        eta: A tensor's rate is multiplied by eta * its norm / the mean norm of its changes.
        max_ratio: The most that this factor may be.
        epsilon: Added to the mean norm of the changes.
        nesterov: Whether to use Nesterov's momentum.
        aggregator: Combines a round's updates into one.
    """

    eta: float = 0.01
    max_ratio: float = 1.0
    epsilon: float = 1e-9

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("eta", self.eta, above=0)
        real_number("max_ratio", self.max_ratio, above=0)
        real_number("epsilon", self.epsilon, minimum=0)

    def observe(self, endpoint: str, update: Update, start: Weights, state: Weights) -> None:
        count = np.array(update.samples_count, np.float64)
        state["samples"] = state.get("samples", 0) + count
        for name, x in start.items():
            norm = norm_of(change_from(x, update.weights[name]))
            state[f"norms/{name}"] = state.get(f"norms/{name}", 0) + count * norm

    def _steps_for(
        self, model: Weights, change: Weights, state: Weights
    ) -> tuple[Weights, Weights]:
        steps, state = super()._steps_for(model, change, state)
        sums = {"samples", *(f"norms/{name}" for name in model)}  # They start anew in each round.
        return steps, {key: array for key, array in state.items() if key not in sums}

    def _rate_factor(self, name: str, x: Array, state: Weights) -> float:
        size, change = norm_of(x), float(state[f"norms/{name}"] / state["samples"])
        ratio = self.eta * size / (change + self.epsilon) if size and change else 1.0
        return min(ratio, self.max_ratio)
