"""Why a request to the service failed, and whether it is worth making again."""

from __future__ import annotations

from collections import Counter

from flox.core.errors import BackendError

#: With the pauses between them, about 35 s.
TRIES = 8


class Refusal(BackendError):
    """`tries` is how often in a row the request may fail this way before it is given up."""

    def __init__(
        self, reason: str, *, tries: int = 1, of_login: bool = False, pause: float | None = None
    ) -> None:
        super().__init__(reason)
        self.tries = tries
        self.of_login = of_login
        #: Set if the service wants fewer requests: the seconds that it asked for, or 0.
        self.pause = pause


class Failures:
    """Requests that failed in a row. Those of an outage do not use up the tries of a login."""

    def __init__(self) -> None:
        self._by_tries: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._by_tries.total()

    def add(self, refusal: Refusal) -> bool:
        """Return whether the request has failed too often in this way."""
        self._by_tries[refusal.tries] += 1
        return self._by_tries[refusal.tries] >= refusal.tries


def as_refusal(error: Exception) -> Refusal:
    """The connection's threads serve every endpoint, so no surprise may end them."""
    if isinstance(error, Refusal):
        return error
    return Refusal(f"a request to the Globus service failed: {type(error).__name__}: {error}")
