"""Randomness derived from the run's seed, so that no random state has to be carried or saved."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable


def derive_seed(*parts: int | str) -> int:
    """A seed of 31 bits, which every library accepts, and the same on every machine."""
    digest = hashlib.blake2b(ascii(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(names: Iterable[str], seed: int) -> list[str]:
    """A random order that depends neither on the given order nor on any library's version."""
    return sorted(names, key=lambda name: (derive_seed(seed, name), name))
