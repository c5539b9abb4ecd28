"""What a user can do about a refusal by the Globus service or by an endpoint."""

from __future__ import annotations

LOG_IN_AGAIN = (
    "the Globus login has expired or falls short. Run again to log in, or run `flox login`"
)

_OWNER_ONLY = (
    "the endpoint takes tasks only from its owner. To admit you, the site must run it as root, "
    "from `flox endpoint init locked-down --coordinator` with the identity that `flox login` prints"
)
_BY_CODE = {
    "ENDPOINT_NOT_ONLINE": "the endpoint is offline. Start it with `globus-compute-endpoint start`",
    "ENDPOINT_NOT_FOUND": "the Globus service knows no such endpoint. "
    "Its id is in the file endpoint.json, in its folder under ~/.globus_compute",
    "ENDPOINT_ACCESS_FORBIDDEN": _OWNER_ONLY,
    "FUNCTION_NOT_PERMITTED": "the endpoint does not allow this function. Give the id that the "
    "site sent you as function_id. If the endpoint is your own, that is the id in its "
    "allowed_functions, which `flox endpoint register` printed",
    "FUNCTION_NOT_FOUND": "the Globus service knows no such function_id. "
    "`flox endpoint register` prints a new one",
    "FUNCTION_ACCESS_FORBIDDEN": "the function_id is not shared with you. Its owner must add you "
    "to its group, or make a new one with `flox endpoint register --public` or `--group`, and put "
    "that in the endpoint's allowed_functions",
}
#: Globus's endpoint sends these words when it starts no workers for a caller. It has no codes.
_BY_WORDS = {
    "Ignoring start request for untrusted identity": _OWNER_ONLY,
    "Identity failed to map to a local user name": "the endpoint does not admit your Globus "
    "identity. Ask the site to add the one that `flox login` prints to its identity mapping",
    "but local user does not exist": "the endpoint maps your Globus identity to a local user that "
    "does not exist. Ask the site to create that user, or to correct its identity mapping",
    "skew between system clocks is too large": "the endpoint ignored the order to start its "
    "workers as over 180 s old. Ask the site to check its clock",
}


def for_refusal(code: str, message: str) -> str | None:
    """Advice on a request that the service refused, with its own cause or an endpoint's."""
    return _BY_CODE.get(code) or for_start_failure(message)


def for_start_failure(text: str) -> str | None:
    return next((advice for words, advice in _BY_WORDS.items() if words in text), None)
