"""The protocol's primitives, each one call of a library. Keys and shares travel as hex."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from flox.core.errors import MissingExtraError

try:
    from Crypto.Protocol.SecretSharing import Shamir
    from cryptography.exceptions import InvalidSignature, InvalidTag
    from cryptography.hazmat.primitives.asymmetric import ed25519, x25519
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF
    from cryptography.hazmat.primitives.poly1305 import Poly1305
except ModuleNotFoundError as error:
    raise MissingExtraError("Secure aggregation", "secure", error) from error

#: Every secret is a seed of this size, which is what `Shamir` splits.
SEED_BYTES = 16
_NONCE_BYTES = 12


def new_seed() -> str:
    """It comes from the system's entropy, because the controller knows the run's seed."""
    return os.urandom(SEED_BYTES).hex()


def encoded(purpose: str, *parts: Any) -> bytes:
    """The one text for these JSON values, which no text for another purpose can equal."""
    return json.dumps(["flox secure aggregation 1", purpose, *parts], sort_keys=True).encode()


def digest(purpose: str, *parts: Any) -> str:
    return hashlib.sha256(encoded(purpose, *parts)).hexdigest()


def derived(secret: bytes, info: bytes, size: int = SEED_BYTES) -> bytes:
    return HKDF(SHA256(), size, salt=None, info=info).derive(secret)


class SigningKey:
    def __init__(self, seed: str) -> None:
        secret = derived(bytes.fromhex(seed), encoded("signing key"), 32)
        self._key = ed25519.Ed25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw().hex()

    def sign(self, message: bytes) -> str:
        return self._key.sign(message).hex()


def is_signed(public: str, signature: object, message: bytes) -> bool:
    try:
        key = ed25519.Ed25519PublicKey.from_public_bytes(bytes.fromhex(public))
        key.verify(bytes.fromhex(signature), message)  # type: ignore[arg-type]
    except (InvalidSignature, TypeError, ValueError):
        return False
    return True


def fingerprint(public: str) -> str:
    """What a site's policy knows a peer's signing key by."""
    return hashlib.sha256(bytes.fromhex(public)).hexdigest()


class AgreementKey:
    def __init__(self, seed: str) -> None:
        secret = derived(bytes.fromhex(seed), encoded("agreement key"), 32)
        self._key = x25519.X25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw().hex()

    def agree(self, public: str, info: bytes) -> bytes:
        """A key that only this key's owner and the other's can compute, for the use in `info`."""
        other = x25519.X25519PublicKey.from_public_bytes(bytes.fromhex(public))
        return derived(self._key.exchange(other), info)


def encrypt(key: bytes, text: str) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    return (nonce + AESGCM(key).encrypt(nonce, bytes.fromhex(text), None)).hex()


def decrypt(key: bytes, sealed: object) -> str | None:
    """None if it was not encrypted under this key, or has been changed."""
    try:
        content = bytes.fromhex(sealed)  # type: ignore[arg-type]
        return AESGCM(key).decrypt(content[:_NONCE_BYTES], content[_NONCE_BYTES:], None).hex()
    except (InvalidTag, TypeError, ValueError):
        return None


def secret_digest(seed: str, content: memoryview) -> str:
    """A quick digest that tells whether two contents are equal. It must never leave the site."""
    return Poly1305.generate_tag(derived(bytes.fromhex(seed), encoded("digest"), 32), content).hex()


def split(seed: str, threshold: int, count: int) -> list[str]:
    """Shares for the places 0 to `count` - 1, of which any `threshold` give the seed."""
    return [share.hex() for _, share in Shamir.split(threshold, count, bytes.fromhex(seed), False)]


def combine(shares: Mapping[int, str]) -> str:
    """The seed, from exactly `threshold` shares by their places."""
    numbered = [(place + 1, bytes.fromhex(share)) for place, share in shares.items()]
    return Shamir.combine(numbered, False).hex()
