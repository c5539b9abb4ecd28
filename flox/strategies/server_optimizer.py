"""Strategies that take the endpoints' mean change for a gradient, and step along it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from flox.aggregation.base import current_round
from flox.core.arguments import real_number
from flox.core.errors import SettingsError
from flox.core.weights import Weights, as_weights, change_from, moved
from flox.strategies.fedavg import FedAvg


class ServerOptimizer(FedAvg, ABC):
    """A strategy that works on changes alone, which keep digits that a weight has no room for."""

    learning_rate: float | Callable[[int], float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.learning_rate):
            real_number("learning_rate, unless it is a function,", self.learning_rate, above=0)

    def step(self, model: Weights, aggregate: Weights, state: Weights) -> tuple[Weights, Weights]:
        change = {name: change_from(x, aggregate[name]) for name, x in model.items()}
        steps, state = self._steps_for(model, change, state)
        return {name: moved(model[name], step) for name, step in as_weights(steps).items()}, state

    @abstractmethod
    def _steps_for(
        self, model: Weights, change: Weights, state: Weights
    ) -> tuple[Weights, Weights]:
        """What to add to the model, and the next state. It may write the steps over `change`."""

    def _current_rate(self) -> float:
        if not callable(self.learning_rate):
            return self.learning_rate
        if (context := current_round.get()) is None:
            raise SettingsError("learning_rate is a function of the round, and no round is running")
        name = f"the server's learning_rate in round {context.number}"
        return real_number(name, np.asarray(self.learning_rate(context.number)).tolist(), minimum=0)
