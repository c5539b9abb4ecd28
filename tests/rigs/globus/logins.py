"""The part of Globus Auth that the SDK and the endpoint use. Every credential is made up.

An identity is known by its user name, and a client identity by its client id.
"""

import base64
import functools
import json
import secrets
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

from tests.rigs.globus.server import ApiError

COMPUTE_SERVER = "funcx_service"
AUTH_SERVER = "auth.globus.org"


def id_of(identity):
    try:
        return str(uuid.UUID(identity))
    except ValueError:
        return str(uuid.uuid5(uuid.NAMESPACE_DNS, identity))


@dataclass
class Session:
    """One login: who logged in, and which authentication policies that still satisfies."""

    identity: str
    policies: set = field(default_factory=set)


class Logins:
    def __init__(self):
        #: The members of each Globus group, by its id.
        self.groups = defaultdict(set)
        self._sessions = {}  # by token
        self._codes = {}
        self._linked = {}
        self._expired = set()
        self._consent_needed = False

    def link(self, *identities):
        """Join identities in one account."""
        self._linked |= dict.fromkeys(identities, identities)

    def account_of(self, identity):
        return self._linked.get(identity, (identity,))

    def identity_set(self, identity):
        """The identities of an account, as Globus describes them."""
        return [
            {"id": id_of(name), "sub": id_of(name), "username": name, "status": "used"}
            for name in self.account_of(identity)
        ]

    def expire(self):
        """Refuse every token so far. Client credentials can fetch another; a bare token cannot."""
        self._expired = set(self._sessions)

    def demand_consent(self):
        """Give the error on which the SDK starts an interactive login, where it can."""
        self._consent_needed = True

    def restore(self):
        self._expired = set()
        self._consent_needed = False

    def issue_token(self, identity):
        return self._token_for(Session(identity))

    def authorize(self, url, identity):
        """What a person does in a browser with the URL of a login. Returns the code to type."""
        query = dict(parse_qsl(urlsplit(url).query))
        policies = set(query.get("session_required_policies", "").split(","))
        code = secrets.token_hex(8)
        self._codes[code] = Session(identity, policies), query["scope"]
        return code

    def identify(self, request):
        token = _token_in(request)
        if token not in self._sessions or token in self._expired:
            raise ApiError(401, "UNAUTHORIZED", "The token is expired or not known")
        if self._consent_needed:
            raise _demand()
        return self._sessions[token].identity

    def check_policy(self, request, policy):
        """Demand a new login, unless the request's own satisfies an endpoint's `policy`."""
        if policy and policy not in self._sessions[_token_in(request)].policies:
            raise _demand(session_required_policies=[policy])

    def grant(self, request):
        """Answer a grant with a token for each server that the scopes name."""
        form = dict(parse_qsl(request.body.decode()))
        if form["grant_type"] == "client_credentials":
            credentials = base64.b64decode(request.authorization.removeprefix("Basic ")).decode()
            return self._tokens(Session(credentials.partition(":")[0]), form["scope"])
        if (grant := self._codes.pop(form.get("code"), None)) is None:
            raise ApiError(400, "invalid_grant", "The stand-in knows no such code")
        return self._tokens(*grant) | {"id_token": _id_token(grant[0].identity, form["client_id"])}

    def describe_user(self, request):
        identity = self.identify(request)
        return {"sub": id_of(identity), "identity_set": self.identity_set(identity)}

    def public_keys(self):
        from jwt.algorithms import RSAAlgorithm

        return {"keys": [json.loads(RSAAlgorithm.to_jwk(_signing_key().public_key()))]}

    def _token_for(self, session):
        token = secrets.token_hex(16)
        self._sessions[token] = session
        return token

    def _tokens(self, session, scope_text):
        scopes = {}
        for scope in scope_text.split():
            server = COMPUTE_SERVER if scope.startswith("https://") else AUTH_SERVER
            scopes.setdefault(server, []).append(scope)
        first, *others = (
            {
                "access_token": self._token_for(session),
                "refresh_token": secrets.token_hex(16),
                "resource_server": server,
                "scope": " ".join(names),
                "expires_in": 3600,
                "token_type": "Bearer",
            }
            for server, names in scopes.items()
        )
        return {**first, "other_tokens": others}


def _token_in(request):
    return request.authorization.removeprefix("Bearer ")


def _demand(**parameters):
    return ApiError(
        403,
        "AuthorizationRequired",
        "The session is too old for this endpoint's policy",
        authorization_parameters={"prompt": "login", **parameters},
    )


@functools.cache
def _signing_key():
    from cryptography.hazmat.primitives.asymmetric import rsa

    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def _id_token(identity, client_id):
    import jwt

    claims = {"sub": id_of(identity), "aud": client_id, "exp": int(time.time()) + 3600}
    return jwt.encode(claims, _signing_key(), algorithm="RS512")
