"""Why a request to the service failed, and whether it is worth making again."""

from __future__ import annotations

from collections import Counter

from flox.core.errors import BackendError

#: With the pauses between them, about 35 s.
TRIES = 8
#: Each try of a refused login has fresh tokens, where there are any.
LOGIN_TRIES = 3


class RequestError(BackendError):
    """A failed request. `tries` is how often in a row it may fail so before it is given up."""

    def __init__(
        self,
        reason: str,
        *,
        tries: int = 1,
        of_login: bool = False,
        pause: float | None = None,
    ) -> None:
        super().__init__(reason)
        self.tries = tries
        self.of_login = of_login
        #: Set if the service wants fewer requests: the seconds that it asked for, or 0.
        self.pause = pause


class LoginDemandError(RequestError):
    """A request for which the tokens are valid, but the service wants a new login all the same.

    An endpoint's authentication policy causes this, so it need not concern other endpoints.
    """

    def __init__(self, reason: str, *, can_be_met: bool) -> None:
        super().__init__(reason, tries=LOGIN_TRIES, of_login=True)
        #: Whether a person's `flox login` in another terminal would reach this process.
        self.can_be_met = can_be_met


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
