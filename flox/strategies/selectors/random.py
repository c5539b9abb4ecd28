"""A uniform sample of the endpoints in each round."""

from __future__ import annotations

from collections.abc import Sequence

from flox.core.arguments import whole_number
from flox.core.seeds import shuffled
from flox.strategies.selectors.base import Selector, SelectorState


class RandomSelector(Selector):
    """Picks a uniform sample of the endpoints in each round.

    Args:
        count: How many it picks, without replacement. If there are no more, it picks all.
    """

    #: Whether its choice follows from its arguments alone, so that it may be asked ahead.
    is_repeatable = True

    def __init__(self, count: int) -> None:
        self.count = whole_number("count", count)

    @property
    def max_endpoints(self) -> int:
        """The most endpoints that a round has."""
        return self.count

    def select(self, endpoints: Sequence[str], seed: int, state: SelectorState) -> Sequence[str]:
        return shuffled(endpoints, seed)[: self.count]
