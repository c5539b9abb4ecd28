"""Adam, Yogi and Adagrad on the server (Reddi et al., "Adaptive Federated Optimization", 2021)."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from flox.core.arguments import real_number
from flox.core.weights import Array, Weights
from flox.strategies.fedavg import ServerOptimizer


class _Adaptive(ServerOptimizer):
    """Takes the endpoints' mean change for a gradient. As in the paper, no bias is corrected."""

    learning_rate: float
    beta_1: float
    tau: float

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("learning_rate", self.learning_rate, above=0)
        real_number("beta_1", self.beta_1, minimum=0, below=1)
        real_number("tau", self.tau, above=0)

    def steps_for(self, model: Weights, change: Weights, state: Weights) -> tuple[Weights, Weights]:
        steps, moments = {}, {}
        for name, d in change.items():
            m = self.beta_1 * state.get(f"m/{name}", 0) + (1 - self.beta_1) * d
            v = self._second_moment(state.get(f"v/{name}", np.array(self.tau**2, d.dtype)), d**2)
            steps[name] = self.learning_rate * m / (np.sqrt(v) + self.tau)
            moments[f"m/{name}"], moments[f"v/{name}"] = m, v
        return steps, moments

    @abstractmethod
    def _second_moment(self, v: Array, square: Array) -> Array: ...


@dataclass(frozen=True)
class FedAdagrad(_Adaptive):
    learning_rate: float = 0.01
    beta_1: float = 0.9
    tau: float = 1e-3

    def _second_moment(self, v: Array, square: Array) -> Array:
        return np.asarray(v + square)


@dataclass(frozen=True)
class FedAdam(_Adaptive):
    learning_rate: float = 0.01
    beta_1: float = 0.9
    beta_2: float = 0.99
    tau: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("beta_2", self.beta_2, minimum=0, below=1)

    def _second_moment(self, v: Array, square: Array) -> Array:
        return np.asarray(self.beta_2 * v + (1 - self.beta_2) * square)


@dataclass(frozen=True)
class FedYogi(FedAdam):
    def _second_moment(self, v: Array, square: Array) -> Array:
        return np.asarray(v - (1 - self.beta_2) * square * np.sign(v - square))
