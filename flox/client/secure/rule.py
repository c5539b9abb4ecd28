"""What a site's policy says of secure aggregation."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class SecureRule:
    #: Holds the site's lasting signing key. Without one, each session has a key of its own.
    key_file: Path | None = None
    #: The fingerprints of the only sites that it sums with. None allows any.
    peers: frozenset[str] | None = None
    #: The fewest sites in a sum.
    min_sites: int = 2
