"""Getting credentials, in the thread that starts a backend, where a person can be asked."""

from __future__ import annotations

import logging
import sys
from typing import TYPE_CHECKING

from globus_compute_sdk import Client
from globus_sdk import AuthAPIError, ComputeClientV3, GlobusApp, GlobusError, UserApp

from flox.core.errors import BackendError

if TYPE_CHECKING:
    from globus_sdk.authorizers import GlobusAuthorizer
    from globus_sdk.gare import GlobusAuthorizationParameters

_log = logging.getLogger(__name__)
_NOBODY_TO_ASK = (
    "Globus needs a login, and there is no terminal or notebook to ask in. Run flox once in a "
    "terminal as this user, or set GLOBUS_COMPUTE_CLIENT_ID and GLOBUS_COMPUTE_CLIENT_SECRET"
)


def log_in(
    client: Client | None, demanded: GlobusAuthorizationParameters | None
) -> tuple[str, GlobusAuthorizer | None]:
    """The service's URL, and an authorizer that renews its tokens but can never prompt.

    `demanded` is what the service last said that the login lacks.
    """
    _log.info("logging in to Globus")
    try:
        # The version check would be a request outside the rate limit, with retries of its own.
        client = client or Client(do_version_check=False)
        authorizer = _authorizer(client.app, demanded) if client.app else client.authorizer
    except (GlobusError, ValueError, OSError, EOFError) as error:
        raise BackendError(f"cannot log in to Globus: {error}") from error
    return _url_of(client), authorizer


def _url_of(client: Client) -> str:
    """Where the client's own requests go, so that flox follows one that was pointed elsewhere."""
    try:
        return str(client._compute_web_client.v3.base_url)
    except AttributeError:  # The name is private to the SDK.
        return client.web_service_address


def _authorizer(app: GlobusApp, demanded: GlobusAuthorizationParameters | None) -> GlobusAuthorizer:
    if demanded or app.login_required():
        _run_login(app, demanded)
    server = str(ComputeClientV3.scopes.resource_server)
    try:
        app.get_authorizer(server).get_authorization_header()
    except AuthAPIError as error:
        if error.http_status >= 500:
            raise
        _run_login(app, None)  # The refresh token has expired or was revoked.
    return app.get_authorizer(server)


def _run_login(app: GlobusApp, demanded: GlobusAuthorizationParameters | None) -> None:
    if isinstance(app, UserApp) and not _someone_can_answer():
        raise BackendError(_NOBODY_TO_ASK)
    _log.info("waiting for a new Globus login")
    app.login(auth_params=demanded, force=True)


def _someone_can_answer() -> bool:
    ipython = sys.modules.get("IPython")
    if kernel := getattr(ipython and ipython.get_ipython(), "kernel", None):
        return bool(getattr(kernel, "_allow_stdin", True))  # False in a notebook run as a batch.
    return sys.stdin is not None and sys.stdin.isatty()
