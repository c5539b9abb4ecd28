"""Getting credentials. A person is asked only as a run begins, in the thread that runs it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from globus_compute_sdk import Client
from globus_sdk import AuthAPIError, AuthClient, ComputeClientV3, GlobusApp, GlobusError, UserApp
from globus_sdk.authorizers import GlobusAuthorizer
from globus_sdk.gare import GlobusAuthorizationParameters

from flox.backends.globus.service.demands import SERVICE, LoginDemands
from flox.backends.globus.service.prompts import someone_can_answer
from flox.core.errors import BackendError

_log = logging.getLogger(__name__)
_COMPUTE = str(ComputeClientV3.scopes.resource_server)
_NOBODY_TO_ASK = (
    "Globus needs a login, and there is no terminal or notebook to ask in. Run `flox login` in a "
    "terminal as this user, or set GLOBUS_COMPUTE_CLIENT_ID and GLOBUS_COMPUTE_CLIENT_SECRET"
)


class Login(GlobusAuthorizer):
    """The tokens of one Globus login. As an authorizer it renews them, but can never prompt.

    Making it asks the user to log in if there are no valid tokens, or if `anew` is set.
    """

    def __init__(self, client: Client | None, *, anew: bool = False) -> None:
        _log.info("logging in to Globus")
        self._lock = threading.Lock()  # The SDK's app is not thread-safe.
        with _reporting_failure():
            # The version check would be a request outside the rate limit, with retries of its own.
            client = client or Client(do_version_check=False)
            self.url = _url_of(client)
            self.app, self._authorizer = client.app, client.authorizer
            self.is_a_persons = isinstance(self.app, UserApp)
            self.demands = LoginDemands(str(self.app.client_id) if self.app else None)
            if self.app and (anew or not self._load_stored_tokens(self.app)):
                self._log_in(self.app)

    def get_authorization_header(self) -> str | None:
        return self._authorizer.get_authorization_header() if self._authorizer else None

    def handle_missing_authorization(self) -> bool:
        return bool(self._authorizer and self._authorizer.handle_missing_authorization())

    def meet_demands(self, endpoint_id: str = SERVICE) -> None:
        """Log in again if the service has demanded it for that endpoint, and someone can answer.

        If nobody can, or the login fails, the tokens are still good for other endpoints.
        """
        is_demanded = not self.demands.unmet().keys().isdisjoint({endpoint_id, SERVICE})
        if self.app and is_demanded and (not self.is_a_persons or someone_can_answer()):
            try:
                with _reporting_failure(), self._lock:
                    self._log_in(self.app)
            except BackendError as error:
                _log.warning("%s", error)

    def reload(self) -> None:
        """Take up the tokens that another process may have stored. Any thread may call this."""
        if self.app and self._lock.acquire(blocking=False):  # Else a person is logging in now.
            try:
                with suppress(Exception):  # The next request meets the cause, and reports it.
                    self._load_stored_tokens(self.app)
            finally:
                self._lock.release()

    def _load_stored_tokens(self, app: GlobusApp) -> bool:
        app.add_scope_requirements({_COMPUTE: []})  # This makes it drop the tokens that it holds.
        if app.login_required():
            return False
        authorizer = app.get_authorizer(_COMPUTE)
        try:
            authorizer.get_authorization_header()
        except AuthAPIError as error:
            if error.http_status >= 500:
                raise
            return False  # The refresh token has expired or was revoked.
        self._authorizer = authorizer
        return True

    def _log_in(self, app: GlobusApp) -> None:
        if self.is_a_persons and not someone_can_answer():
            raise BackendError(_NOBODY_TO_ASK)
        _log.info("waiting for a new Globus login")
        unmet = self.demands.unmet()
        for subject in unmet:  # First, or one that cannot be met would bar every later login.
            self.demands.forget(subject)
        for parameters in _joined(list(unmet.values())):
            app.login(auth_params=GlobusAuthorizationParameters(**parameters), force=True)
        self._authorizer = app.get_authorizer(_COMPUTE)


def log_in_anew() -> tuple[str, str]:
    """Log in whatever tokens there are. Returns the identity's user name and id."""
    app = Login(None, anew=True).app
    assert app
    with _reporting_failure():
        authorizer = app.get_authorizer(str(AuthClient.scopes.resource_server))
        with AuthClient(authorizer=authorizer) as auth:
            identity_id = auth.userinfo()["sub"]
            return auth.get_identities(ids=identity_id)["identities"][0]["username"], identity_id


def _joined(demands: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As few logins as meet all the demands.

    Lists of policies, identities and scopes can be joined, because each entry is required. A list
    of domains means "any one of these", so each distinct one needs a login of its own.
    """
    joined: dict[str, Any] = {}
    domain_lists = []
    for demand in demands:
        for name, value in demand.items():
            if name == "session_required_single_domain":
                domain_lists.append(tuple(value))
            elif isinstance(value, list):
                joined[name] = sorted({*joined.get(name, ()), *value})
            else:
                joined[name] = joined.get(name) or value
    return [
        {**joined, "session_required_single_domain": list(domains)}
        for domains in dict.fromkeys(domain_lists)
    ] or [joined]


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except (GlobusError, ValueError, OSError, EOFError) as error:
        raise BackendError(f"cannot log in to Globus: {error}") from error


def _url_of(client: Client) -> str:
    """Where the client's own requests go, so that flox follows one that was pointed elsewhere."""
    try:
        return str(client._compute_web_client.v3.base_url)
    except AttributeError:  # The name is private to the SDK.
        return client.web_service_address
