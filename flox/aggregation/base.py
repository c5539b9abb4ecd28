"""The parts that the round loop puts together, beside the strategy.

None of them keeps anything between rounds. What must last is a value that the loop hands in
and takes back, so a checkpoint can save it and one object can serve many runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

from flox.core.trainer import Update
from flox.core.weights import Weights

#: A selector's state. It is JSON, and empty at first.
SelectorState: TypeAlias = dict[str, Any]


class Fold(Protocol):
    """One round's aggregation."""

    def add(self, update: Update) -> None:
        """Take in an update that has passed every check. The order is the same in every rerun."""

    def result(self) -> Weights:
        """New arrays with the model's names, shapes and dtypes. At least one update was added."""


@runtime_checkable
class Aggregator(Protocol):
    """It may have `min_updates`, the fewest that it can work with.

    Unless it sets `takes_short_floats`, it is given float16 and bfloat16 tensors as float32, so
    that its result keeps small steps.
    """

    def begin(self, model: Weights) -> Fold:
        """Start on the updates that were trained from `model`."""


@runtime_checkable
class Selector(Protocol):
    def select(self, endpoints: Sequence[str], seed: int, state: SelectorState) -> Sequence[str]:
        """The names of this round's endpoints. `seed` is the only source of chance."""


@runtime_checkable
class LearningSelector(Protocol):
    """A selector that has state."""

    def learn(self, tasks: Sequence[Mapping[str, Any]], state: SelectorState) -> SelectorState:
        """The state after a round with these rows of tasks.csv. No argument may change."""
