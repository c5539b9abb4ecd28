"""From a round's updates to the next model."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from flox.aggregation.base import RoundContext, Traits, traits_of
from flox.aggregation.remainders import round_and_carry
from flox.aggregation.round_fold import FoldInputs, RoundFold
from flox.aggregation.unrounded import Unrounded
from flox.core.errors import RoundError, SettingsError, WeightsError, warn
from flox.core.trainer import MAX_SAMPLES_COUNT, Update, overrides
from flox.core.weight_checks import check_finite, check_structure
from flox.core.weights import (
    Weights,
    as_section,
    as_weights,
    read_only,
    section,
    trained_tensors,
    widened,
)
from flox.strategies.fedavg import FedAvg
from flox.strategies.overflow import OverflowCheck
from flox.strategies.server_optimizer import ServerOptimizer

#: The sections of a checkpoint's strategy state that are not the strategy's own.
_BALANCE, _REMAINDERS = "flox_balance", "flox_remainders"
_AGGREGATE_REMAINDERS = f"{_REMAINDERS}/aggregate"
#: What compression has rounded away of the model's changes.
RESIDUAL = "flox_residual"


def own_state(state: Weights) -> Weights:
    """The part of a checkpoint's strategy state that the strategy sees, read-only."""
    others = (_BALANCE, _REMAINDERS, RESIDUAL)
    return read_only({name: a for name, a in state.items() if not name.startswith(others)})


class ServerStep:
    """The controller's arithmetic in one round: `begin`, `add` for each update, then `result`.

    The strategy sees only what gradients train. The rest is just aggregated, so that momentum
    cannot drive a BatchNorm variance below zero.
    """

    def __init__(
        self, strategy: FedAvg, number: int, model: Weights, state: Weights, buffers: Set[str]
    ) -> None:
        self._strategy = strategy
        self._number = number
        self._model = model
        self._stored_state = state
        self._state = own_state(state)
        self._trained = read_only(trained_tensors(model, buffers))

    def extras(self, endpoint_count: int) -> Weights:
        return as_weights(self._strategy.extras(self._trained, self._state, endpoint_count))

    def extras_weights(self, endpoints: Sequence[str]) -> list[int | None] | None:
        return self._strategy.extras_weights(endpoints, self._state)

    def begin(self, fold_type: type[RoundFold], *, selected: int) -> Traits:
        """Get ready for updates. Return the aggregator's traits, and those of any that it uses."""
        strategy, trained = self._strategy, self._trained.keys()
        privacy = traits_of(strategy.aggregator).privacy
        self._context = RoundContext(self._number, trained, selected, privacy)
        most_steps = MAX_SAMPLES_COUNT if fold_type.stretches else None
        check = OverflowCheck(strategy, self._trained, most_steps)
        # A private aggregator clips every change.
        is_safe = privacy or (fold_type.only_averages and not _may_overflow(strategy))
        self._overflow = None if is_safe else check
        carried = section(self._stored_state, _BALANCE)
        inputs = FoldInputs(strategy.aggregator, self._model, trained, check.has_room_for, carried)
        with self._context.entered():
            self._fold = fold_type(inputs)
        return traits_of(strategy.aggregator, self._context.begun)

    @property
    def checks_overflow(self) -> bool:
        """Whether `add` may reject an update for its size. It is known after `begin`."""
        return self._overflow is not None

    def add(self, endpoint: str, update: Update, start: Weights, staleness: int) -> None:
        """Fold an update in. Raise `WeightsError` if it cannot be used, and change nothing."""
        trained = {name: start[name] for name in self._trained} if staleness else self._trained
        try:
            self._strategy.check_update(update, trained)
        except ValueError as error:
            raise WeightsError(str(error)) from None
        with self._context.entered():
            if self._overflow:
                self._overflow.check(endpoint, update, trained, self._state)
            self._fold.add(endpoint, update, start, staleness)
            with np.errstate(all="ignore"):
                self._strategy.observe(endpoint, update, trained, self._state)

    def add_mean(self, mean: Update) -> None:
        """Take the mean from a masked sum, in place of single updates."""
        self._fold.add("", mean, self._model, 0)

    def result(self) -> tuple[Weights, Weights]:
        """The next model and strategy state."""
        try:
            with self._context.entered(), np.errstate(all="ignore"):
                exact, state = self._stepped(self._fold.unrounded())
                weights, remainders = self._rounded(exact, self._model, _REMAINDERS)
            state = as_weights(state) | as_weights(as_section(_BALANCE, self._fold.state))
            state |= remainders
            check_structure(weights, self._model, may_grow=True)
            check_finite(weights)
            check_finite(state)
        except WeightsError as error:
            raise RoundError(
                f"round {self._number} failed: {type(self._strategy).__name__} made a model or "
                f"state that cannot be used: {error}. The model of round {self._number - 1} "
                "is kept."
            ) from None
        self._check_noise_was_added()
        if self._fold.warning:
            warn(f"round {self._number}: {self._fold.warning}")
        return weights, state

    @property
    def columns(self) -> dict[str, float]:
        """What the aggregator has reported for rounds.csv."""
        return self._context.columns

    def _check_noise_was_added(self) -> None:
        if self._context.privacy and not self._context.has_begun_private:
            raise SettingsError(
                f"{type(self._strategy.aggregator).__name__} stands for a PrivateMean, but did not "
                f"use it in round {self._number}, so epsilon would not hold"
            )

    def _stepped(self, aggregate: Unrounded) -> tuple[Unrounded, Weights]:
        strategy, trained = self._strategy, self._trained
        if not overrides(strategy, FedAvg, "step"):
            return aggregate, self._state
        if isinstance(strategy, ServerOptimizer) and not overrides(
            strategy, ServerOptimizer, "step"
        ):
            change = {name: aggregate.take_change(name, x) for name, x in trained.items()}
            steps, state = strategy._steps_for(trained, change, self._state)
            return aggregate | Unrounded(trained, as_weights(steps)), state
        averaged, remainders = self._rounded(aggregate, widened(trained), _AGGREGATE_REMAINDERS)
        stepped, state = strategy.step(trained, averaged, self._state)
        stepped = as_weights(stepped)
        check_structure(stepped, trained, any_dtype=True)  # It may calculate in wider ones.
        # The strategy may have kept `averaged`, so the memory that it took is not spare.
        return replace(aggregate | Unrounded(stepped), spare={}), as_weights(state) | remainders

    def _rounded(self, exact: Unrounded, like: Weights, title: str) -> tuple[Weights, Weights]:
        """The weights in the dtypes of `like`, and the state's section for their remainders."""
        carried = section(self._stored_state, title)
        weights, remainders = round_and_carry(exact, like, carried)
        return weights, as_section(title, remainders)


def _may_overflow(strategy: FedAvg) -> bool:
    """Whether it calculates with updates that it does not check. A mean alone lies among them."""
    step, observe, check = (
        overrides(strategy, FedAvg, m) for m in ("step", "observe", "check_update")
    )
    return step or (observe and not check)
