"""Federated averaging (McMahan et al., 2017), from which every other strategy departs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from flox.aggregation.base import Aggregator
from flox.aggregation.round_fold import RoundFold, WeightFold
from flox.aggregation.weighted_mean import WeightedMean
from flox.core.arguments import check_kind
from flox.core.config import Config
from flox.core.trainer import Update, overrides
from flox.core.weights import Weights


@dataclass(frozen=True, kw_only=True)
class FedAvg:
    """Federated averaging: the next model is the mean of the endpoints' models, by sample count.

    Subclass it for a strategy of your own. A round calls these methods in this order:

        select:     extras, config, and endpoint_config for each endpoint
        exchange:   the endpoints train the model on their own data
        aggregate:  check_update, aggregator.begin(model).add(update), and observe
        step:       model, state = step(model, the aggregator's result, state)

    They see only the tensors that gradients train, and may not change an array that they are
    given. `state` is a dict of arrays, empty at first, which every checkpoint saves.

    Args:
        aggregator: Combines a round's updates into one, such as `Median()`. One of your own has
            `begin(model)`, which returns an object with `add(update)` and `result()`. It gets
            weights unless it sets `takes_changes = True`. If it passes the updates on to another
            aggregator, it names that one in its attribute `wraps`.
    """

    aggregator: Aggregator = WeightedMean()  # noqa: RUF009  (it is frozen)

    #: An update's arrays may take twice the bytes that were sent, and so many more.
    max_extras_bytes: ClassVar[int] = 2**24
    #: The copies of the trained tensors that it adds to the model and its sum, at the peak.
    extra_copies: ClassVar[int] = 0
    #: Whether extras have a gradient for each trained tensor, which compression may then round.
    extras_are_gradients: ClassVar[bool] = False
    #: How the updates reach the aggregator.
    fold_type: ClassVar[type[RoundFold]] = WeightFold

    def __post_init__(self) -> None:
        wanted = "one such as WeightedMean()"
        check_kind("aggregator", self.aggregator, Aggregator, wanted, optional=False)

    @property
    def takes_partial_means(self) -> bool:
        """Whether a group's mean can stand for its members' updates."""
        return not any(overrides(self, FedAvg, method) for method in ("observe", "check_update"))

    def config(self) -> Config:
        """Return keys for the config of every training task."""
        return {}

    def endpoint_config(self, endpoint: str, round: int, state: Weights) -> Config:
        """Return keys for the config of one endpoint's training. They overlay all others.

        Args:
            endpoint: The endpoint's name.
            round: The round that it is about to train, from 1.
            state: The strategy's state after the round before.
        """
        return {}

    def extras(self, model: Weights, state: Weights, endpoint_count: int) -> Weights:
        """Return arrays that travel with the model, and become `current_task().extras`.

        Args:
            model: The model that is sent.
            state: The strategy's state.
            endpoint_count: The tasks of a round in which every endpoint trains.
        """
        return {}

    def extras_weights(self, endpoints: Sequence[str], state: Weights) -> list[int | None] | None:
        """Return the weights by which a group averages its members' extras, or None to drop them.

        The extras must be gradients. A member whose weight is None counts by its sample count.

        Args:
            endpoints: The names of the members that are about to train.
            state: The strategy's state.
        """
        return None

    def check_update(self, update: Update, start: Weights) -> None:
        """Raise `ValueError` to reject an update, before it touches the model or the state.

        Args:
            update: Its weights fit the model. Its extras are finite, but may have any shape.
            start: The model that it was trained from.
        """

    def observe(self, endpoint: str, update: Update, start: Weights, state: Weights) -> None:
        """See an update that was accepted.

        Args:
            endpoint: The name of the endpoint that sent it.
            update: Its weights, sample count, metrics and extras.
            start: The model that it was trained from.
            state: The strategy's state, of which this method may set or replace entries.
        """

    def step(self, model: Weights, aggregate: Weights, state: Weights) -> tuple[Weights, Weights]:
        """Return the next model and the next state.

        Args:
            model: The model that the round began with.
            aggregate: The aggregate of the endpoints' weights, in float32 or wider.
            state: The strategy's state, as `observe` left it.
        """
        return aggregate, state

    def restart_endpoints(self, state: Weights) -> Weights:
        """Return the state to go on with when what was kept at the endpoints is given up.

        Args:
            state: The strategy's state until now.
        """
        return state
