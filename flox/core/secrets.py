"""Keeping credentials out of a run directory, which people hand on."""

from __future__ import annotations

import re
from typing import Any

from flox.core.encoding import checksum

_SECRET_NAME = re.compile(
    r"(?i)(passw(or)?d|passphrase|secret|token|credentials?|auth(orization)?"
    r"|(api|access|account|private|secret)[_-]?key)$"
)
_USER_IN_URL = re.compile(r"(?<=://)[^/@\s<]+(?=@)")
_QUERY = re.compile(r"(?<=\?)[^\s<]+")
_SECRET_IN_QUERY = re.compile(r"(?i)(sig|token|key)\w{0,20}=")


def without_secrets(value: Any, name: str = "") -> Any:
    """A copy with a short digest for each text that is named like a credential, or is in a URL."""
    if isinstance(value, dict):
        return {key: without_secrets(part, str(key)) for key, part in value.items()}
    if isinstance(value, list):
        return [without_secrets(part, name) for part in value]
    if not isinstance(value, str):
        return value
    # The digest itself, and a tokenizer's "<pad>" or "[PAD]", stay as they are.
    if _SECRET_NAME.search(name) and not value.startswith(("<", "[")):
        return _hidden(value)
    if "://" not in value:
        return value
    value = _USER_IN_URL.sub(lambda user: _hidden(user[0]), value)
    return _QUERY.sub(lambda q: _hidden(q[0]) if _SECRET_IN_QUERY.search(q[0]) else q[0], value)


def _hidden(secret: str) -> str:
    return f"<hidden {checksum([ascii(secret).encode()])[:4]}>"
