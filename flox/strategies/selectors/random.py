"""A uniform sample of the endpoints in each round."""

from __future__ import annotations

from collections.abc import Sequence

from flox.aggregation.base import SelectorState
from flox.core.arguments import whole_number
from flox.core.seeds import shuffled


class RandomSelector:
    """Picks `count` endpoints without replacement, or all of them if there are no more."""

    def __init__(self, count: int) -> None:
        self.count = whole_number("count", count)

    def select(self, endpoints: Sequence[str], seed: int, state: SelectorState) -> Sequence[str]:
        return shuffled(endpoints, seed)[: self.count]
