"""From a round's updates to the next model."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

import numpy as np

from flox.aggregation.base import Fold
from flox.aggregation.changes import ChangeFold
from flox.aggregation.private_mean import PrivateMean
from flox.aggregation.remainders import round_and_carry
from flox.aggregation.unrounded import Unrounded, unrounded_result
from flox.controller.acceptance import MAX_SAMPLES_COUNT
from flox.controller.schedules.base import Schedule
from flox.core.errors import RoundError, WeightsError, warn
from flox.core.trainer import Update, overrides
from flox.core.weights import (
    Weights,
    as_section,
    as_weights,
    check_finite,
    check_structure,
    is_integral,
    read_only,
    section,
    widened,
)
from flox.runs.checkpoints import Checkpoint
from flox.strategies.balanced import GradualNova
from flox.strategies.fedavg import FedAvg, ServerOptimizer
from flox.strategies.overflow import OverflowCheck

#: The sections of a checkpoint's strategy state that are not the strategy's own.
_BALANCE, _REMAINDERS = "flox_balance", "flox_remainders"
_AGGREGATE_REMAINDERS = f"{_REMAINDERS}/aggregate"


class ServerStep:
    """The strategy sees only what gradients train.

    The rest is just averaged, so that momentum cannot drive a BatchNorm variance below zero.
    """

    def __init__(
        self,
        strategy: FedAvg,
        schedule: Schedule,
        before: Checkpoint,
        buffers: Set[str],
    ) -> None:
        self._strategy = strategy
        self._schedule = schedule
        self._before = before
        state, model = before.strategy_state, before.weights
        self._state = read_only(
            {name: a for name, a in state.items() if not name.startswith((_BALANCE, _REMAINDERS))}
        )
        self._trained = read_only(
            {name: a for name, a in model.items() if name not in buffers and not is_integral(a)}
        )
        self._fold: GradualNova | ChangeFold | Fold
        self._overflow: OverflowCheck | None = None
        self._widens = False
        #: The steps that each update reported, and its endpoint.
        self._steps: list[tuple[int, str]] = []

    def begin(self, *, selected: int) -> None:
        strategy, schedule, aggregator = self._strategy, self._schedule, self._strategy.aggregator
        state, model = self._before.strategy_state, self._before.weights
        trained, per_step = self._trained.keys(), strategy.normalizes_steps
        # What GradualNova owes acts as momentum. With a server optimizer's too, it diverges.
        harmonic = schedule.balance and overrides(strategy, FedAvg, "step")
        stretches = (per_step or schedule.balance) and not harmonic
        check = OverflowCheck(strategy, self._trained, MAX_SAMPLES_COUNT if stretches else None)
        self._overflow, has_room = check, check.has_room_for
        if schedule.balance and not harmonic:
            self._fold = GradualNova(aggregator, model, trained, section(state, _BALANCE), has_room)
        elif harmonic or per_step or schedule.buffer_size:
            self._fold = ChangeFold(
                aggregator,
                model,
                trained,
                has_room,
                per_step=per_step or harmonic,
                harmonic=harmonic,
            )
        elif isinstance(aggregator, PrivateMean):
            self._fold = aggregator.begin(model, trained=trained, selected=selected)
            self._overflow = None  # It clips every change.
        else:
            self._widens = not getattr(aggregator, "takes_short_floats", False)
            self._fold = aggregator.begin(widened(model) if self._widens else model)
            if not _may_overflow(strategy):
                self._overflow = None

    def extras(self, endpoint_count: int) -> Weights:
        return as_weights(self._strategy.extras(self._trained, self._state, endpoint_count))

    def add(self, endpoint: str, update: Update, start: Weights, staleness: int) -> None:
        """Raises `WeightsError` for an update that cannot be used, and is then unchanged."""
        trained = {name: start[name] for name in self._trained} if staleness else self._trained
        self._strategy.check_update(update, trained)
        if self._overflow:
            self._overflow.check(endpoint, update, trained, self._state)
        if isinstance(self._fold, GradualNova | ChangeFold):
            self._fold.add(update, start, staleness)
            self._steps.append((update.steps or 1, endpoint))
        elif self._widens:
            self._fold.add(replace(update, weights=widened(update.weights)))
        else:
            self._fold.add(update)
        with np.errstate(all="ignore"):
            self._strategy.observe(endpoint, update, trained, self._state)

    def result(self) -> tuple[Weights, Weights]:
        """The next model and strategy state."""
        model, done = self._before.weights, self._before.round
        try:
            with np.errstate(all="ignore"):
                exact, state = self._stepped(unrounded_result(self._fold, model))
                weights, remainders = self._rounded(exact, model, _REMAINDERS)
            if isinstance(self._fold, GradualNova):
                state = {**state, **as_section(_BALANCE, self._fold.state)}
            state = as_weights(state) | remainders
            check_structure(weights, model)
            check_finite(weights)
            check_finite(state)
        except WeightsError as error:
            raise RoundError(
                f"round {done + 1} failed: {type(self._strategy).__name__} made a model or state "
                f"that cannot be used: {error}. The model of round {done} is kept."
            ) from None
        if isinstance(self._fold, GradualNova | ChangeFold) and self._fold.is_cut:
            self._warn_of_steps()
        return weights, state

    def _warn_of_steps(self) -> None:
        (fewest, slowest), (most, fastest) = min(self._steps), max(self._steps)
        warn(
            f"round {self._before.round + 1}: endpoint {fastest!r} reported {most:,} steps and "
            f"endpoint {slowest!r} {fewest:,}. Making up for that would overflow the model, so no "
            "change was stretched in this round. Check the `steps` that these two report"
        )

    def _stepped(self, aggregate: Unrounded) -> tuple[Unrounded, Weights]:
        strategy, trained = self._strategy, self._trained
        if not overrides(strategy, FedAvg, "step"):
            return aggregate, self._state
        if isinstance(strategy, ServerOptimizer) and not overrides(
            strategy, ServerOptimizer, "step"
        ):
            change = {name: aggregate.take_change(name, x) for name, x in trained.items()}
            steps, state = strategy.steps_for(trained, change, self._state)
            return aggregate | Unrounded(trained, as_weights(steps)), state
        averaged, remainders = self._rounded(aggregate, widened(trained), _AGGREGATE_REMAINDERS)
        stepped, state = strategy.step(trained, averaged, self._state)
        stepped = as_weights(stepped)
        check_structure(stepped, trained, any_dtype=True)  # It may calculate in wider ones.
        # The strategy may have kept `averaged`, so the memory that it took is not spare.
        return replace(aggregate | Unrounded(stepped), spare={}), as_weights(state) | remainders

    def _rounded(self, exact: Unrounded, like: Weights, title: str) -> tuple[Weights, Weights]:
        """The weights in the dtypes of `like`, and the state's section for their remainders."""
        carried = section(self._before.strategy_state, title)
        weights, remainders = round_and_carry(exact, like, carried)
        return weights, as_section(title, remainders)


def _may_overflow(strategy: FedAvg) -> bool:
    """Whether it calculates with updates that it does not check. A mean alone lies among them."""
    step, observe, check = (
        overrides(strategy, FedAvg, m) for m in ("step", "observe", "check_update")
    )
    return step or (observe and not check)
