"""Federated averaging (McMahan et al., 2017), from which every other strategy departs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from flox.aggregation.base import Aggregator
from flox.aggregation.weighted_mean import WeightedMean
from flox.core.arguments import check_kind
from flox.core.config import Config
from flox.core.trainer import Update
from flox.core.weights import Weights, as_weights, change_from, moved


@dataclass(frozen=True, kw_only=True)
class FedAvg:
    """The next model is the aggregate of the endpoints' models.

    The methods see only the tensors that gradients train. `state` is empty at first, and a
    checkpoint saves it. No method may change an array that it is given.
    """

    aggregator: Aggregator = WeightedMean()  # noqa: RUF009  (it is frozen)

    #: Whether each endpoint's change is divided by its number of steps.
    normalizes_steps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        wanted = "one such as WeightedMean()"
        check_kind("aggregator", self.aggregator, Aggregator, wanted, optional=False)

    def config(self) -> Config:
        """Keys for the config of every training task."""
        return {}

    def extras(self, model: Weights, state: Weights, endpoint_count: int) -> Weights:
        """Arrays that travel with the model, and become `current_task().extras`."""
        return {}

    def check_update(self, update: Update, start: Weights) -> None:
        """Raise `WeightsError` to reject an update, before it touches the model or the state."""

    def observe(self, endpoint: str, update: Update, start: Weights, state: Weights) -> None:
        """See an accepted update that was trained from `start`. It may set entries of `state`."""

    def step(self, model: Weights, aggregate: Weights, state: Weights) -> tuple[Weights, Weights]:
        """The next model and state."""
        return aggregate, state

    def restart_endpoints(self, state: Weights) -> Weights:
        """The state to go on with when what the strategy kept at the endpoints is given up."""
        return state


class ServerOptimizer(FedAvg, ABC):
    """A strategy that works on changes alone, which keep digits that a weight has no room for."""

    @abstractmethod
    def steps_for(self, model: Weights, change: Weights, state: Weights) -> tuple[Weights, Weights]:
        """What to add to the model, and the next state. It may write the steps over `change`."""

    def step(self, model: Weights, aggregate: Weights, state: Weights) -> tuple[Weights, Weights]:
        change = {name: change_from(x, aggregate[name]) for name, x in model.items()}
        steps, state = self.steps_for(model, change, state)
        return {name: moved(model[name], step) for name, step in as_weights(steps).items()}, state
