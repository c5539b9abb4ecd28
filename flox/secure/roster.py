"""Who takes part in one masked sum, and what both sides must derive alike from that."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

from flox.secure.keys import AgreementKey, derived, digest, encoded, is_signed


class Announcement(TypedDict):
    """A site's public keys for one session."""

    signing_key: str
    #: The paper's c and s: one to encrypt shares, and one to agree on masks.
    channel_key: str
    mask_key: str
    #: The least threshold that the site accepts.
    min_sites: int
    signature: str


def least_threshold(sites: int) -> int:
    """Over two thirds, as the paper needs against a lying controller with colluding sites."""
    return 2 * sites // 3 + 1


def signed_part(session: str, name: str, announcement: Any) -> bytes:
    keys = ("signing_key", "channel_key", "mask_key", "min_sites")
    return encoded("announcement", session, name, [announcement[key] for key in keys])


def is_valid(session: str, name: str, announcement: Any) -> bool:
    match announcement:
        case {
            "signing_key": str(signing),
            "channel_key": str(channel),
            "mask_key": str(mask),
            "min_sites": int(),
            "signature": signature,
        } if all(re.fullmatch("[0-9a-f]{64}", key) for key in (signing, channel, mask)):
            return is_signed(signing, signature, signed_part(session, name, announcement))
    return False


@dataclass(frozen=True)
class KeyRoster:
    """The sites that announced keys for a session. Sites with unequal rosters share no key."""

    session: str
    threshold: int
    sites: dict[str, Announcement]

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(sorted(self.sites))}

    @cached_property
    def _digest(self) -> str:
        return digest("roster", self.session, self.threshold, self.sites)

    def channel(self, own: AgreementKey, other: str, *, sender: str, receiver: str) -> bytes:
        """The key for the shares that go one way between `own`'s site and the `other`."""
        info = encoded("channel", self._digest, sender, receiver)
        return own.agree(self.sites[other]["channel_key"], info)

    def context(self, sharers: Collection[str], subject: str) -> str:
        """What the masks are bound to. `subject` is the digest of what is being summed."""
        return digest("context", self._digest, sorted(sharers), subject)

    def pair_mask(
        self, own: AgreementKey, name: str, other: str, context: str
    ) -> tuple[bytes, int]:
        """The key of the mask between two sites, and its sign in the words of `name`."""
        key = own.agree(self.sites[other]["mask_key"], encoded("pair mask", context))
        return key, 1 if self.places[name] > self.places[other] else -1


def self_mask(seed: str, context: str) -> bytes:
    return derived(bytes.fromhex(seed), encoded("self mask", context))


def survivors_text(context: str, survivors: Collection[str]) -> bytes:
    """What a site signs to confirm whose words count."""
    return encoded("survivors", context, sorted(survivors))
