"""Why a request to the service failed, and whether it is worth making again."""

from __future__ import annotations

from collections import Counter

from flox.core.errors import BackendError

#: With the pauses between them, about 35 s.
TRIES = 8


class RequestError(BackendError):
    """A failed request. `tries` is how often in a row it may fail so before it is given up."""

    def __init__(
        self, reason: str, *, tries: int = 1, of_login: bool = False, pause: float | None = None
    ) -> None:
        super().__init__(reason)
        self.tries = tries
        self.of_login = of_login
        #: Set if the service wants fewer requests: the seconds that it asked for, or 0.
        self.pause = pause


class RetryCount:
    """A count of requests that failed in a row. An outage does not use up a login's tries."""

    def __init__(self) -> None:
        self._by_tries: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._by_tries.total()

    def add(self, error: RequestError) -> bool:
        """Return whether the request has failed too often in this way."""
        self._by_tries[error.tries] += 1
        return self._by_tries[error.tries] >= error.tries


def as_request_error(error: Exception) -> RequestError:
    """Wrap any error: the connection's threads serve every endpoint, so none may end them."""
    if isinstance(error, RequestError):
        return error
    return RequestError(f"a request to the Globus service failed: {type(error).__name__}: {error}")
