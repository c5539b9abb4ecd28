"""When tasks go out, and which of their updates make a round."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from flox.core.arguments import real_number

if TYPE_CHECKING:
    from flox.controller.dispatch.attempt import Attempt
    from flox.controller.dispatch.dispatcher import Dispatcher
    from flox.controller.round import Round


class Player(ABC):
    """A schedule at work in one run."""

    @abstractmethod
    def play(self, round: Round) -> None:
        """Send tasks, and have `round` absorb their ends until it can step."""

    @abstractmethod
    def stop(self) -> list[Attempt]:
        """Give up what is still out. Return each attempt that no round has absorbed."""


class Schedule(ABC):
    timeout: float | None
    retries: int
    round_timeout: float | None = None
    min_endpoints: int = 1
    balance: bool = False
    #: The updates in a round, where that is fixed and they may stem from older models.
    buffer_size: int | None = None

    @abstractmethod
    def player(self, dispatcher: Dispatcher) -> Player: ...


def seconds_or_none(name: str, value: float | None) -> float | None:
    return None if value is None else real_number(name, value, above=0)
