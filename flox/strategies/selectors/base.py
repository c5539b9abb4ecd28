"""What a selector is. It keeps nothing itself: the loop hands its state in and takes it back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

#: A selector's state. It is JSON, and empty at first.
SelectorState: TypeAlias = dict[str, Any]


@runtime_checkable
class Selector(Protocol):
    """A rule for who trains in a round. It may have `max_endpoints`, the most that it picks."""

    def select(self, endpoints: Sequence[str], seed: int, state: SelectorState) -> Sequence[str]:
        """Return the names of this round's endpoints.

        Args:
            endpoints: The names to choose from.
            seed: The round's seed, which must be the only source of randomness.
            state: What `learn` last returned, or an empty dict.
        """


@runtime_checkable
class LearningSelector(Selector, Protocol):
    """A selector that chooses by what the endpoints have reported."""

    def learn(self, tasks: Sequence[Mapping[str, Any]], state: SelectorState) -> SelectorState:
        """Return the state after a round, as JSON. No argument may be changed.

        Args:
            tasks: The round's rows of tasks.csv.
            state: The state before the round.
        """
