"""A site's five steps in one masked sum, which are the paper's rounds 0 to 4.

The controller may lie, repeat a step, or ask for two at once. A step that is repeated gives the
same answer or none, so a site never masks two vectors alike, nor gives both shares of one site.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from flox.client.secure.rule import SecureRule
from flox.client.secure.session_folder import LAST_STEP, SECRETS, SessionFolder
from flox.client.secure.site_key import read_key
from flox.core.errors import MaskingError, PolicyError
from flox.core.messages import Request
from flox.core.weights import Array
from flox.secure import keys
from flox.secure.keys import AgreementKey, SigningKey
from flox.secure.masks import add_masks
from flox.secure.roster import (
    Announcement,
    KeyRoster,
    is_valid,
    least_threshold,
    self_mask,
    signed_part,
    survivors_text,
)
from flox.secure.words import MAX_SITES

P = ParamSpec("P")
T = TypeVar("T")

#: Those of the paper's c, s and b, of a signing key where none is lasting, and of `secret_digest`.
_SEEDS = ("channel", "mask", "self", "signing", "digest")


def _as_one_step(
    step: Callable[Concatenate[SiteSession, P], T],
) -> Callable[Concatenate[SiteSession, P], T]:
    @wraps(step)
    def locked(session: SiteSession, /, *args: P.args, **keywords: P.kwargs) -> T:
        with session._folder.locked():
            return step(session, *args, **keywords)

    return locked


class SiteSession:
    def __init__(self, request: Request, session: str, rule: SecureRule) -> None:
        self._name: str = request.config["endpoint"]
        self._session, self._rule = session, rule
        self._folder = SessionFolder(request, session)

    @_as_one_step
    def announce(self) -> Announcement:
        """Round 0: new keys, signed."""
        self._folder.begin()
        self._folder.once(SECRETS, lambda: {name: keys.new_seed() for name in _SEEDS})
        return self._announcement()

    @_as_one_step
    def share(self, threshold: int, sites: dict[str, Announcement]) -> dict[str, str]:
        """Round 1: for each site, its shares of this one's two seeds, encrypted."""
        roster = KeyRoster(self._session, threshold, sites)
        self._check_roster(roster)
        seeds, name = self._folder.read(SECRETS), self._name

        def sealed() -> dict[str, str]:
            of_mask, of_self = (
                keys.split(seeds[s], threshold, len(sites)) for s in ("mask", "self")
            )
            own = AgreementKey(seeds["channel"])
            return {
                other: keys.encrypt(
                    roster.channel(own, other, sender=name, receiver=other),
                    of_mask[place] + of_self[place],
                )
                for other, place in roster.places.items()
            }

        return self._once("share", {"threshold": threshold, "sites": sites}, sealed)  # type: ignore[no-any-return]

    @_as_one_step
    def check_shares(self, shares: Mapping[str, str]) -> int:
        """Raise unless `mask` would take these shares. Return the number of their sites."""
        return len(self._opened(shares, self._roster()))

    def mask(self, vector: Array, shares: Mapping[str, str], subject: str) -> None:
        """Round 2: mask the vector in place, for a sum with the sites whose shares these are."""
        with self._folder.locked():
            seed = self._folder.read(SECRETS)["digest"]
        digest = keys.secret_digest(seed, vector.data.cast("B"))
        with self._folder.locked():
            roster, seeds = self._roster(), self._folder.read(SECRETS)
            context = roster.context(self._opened(shares, roster), subject)
            self._once(
                "mask", {"shares": shares, "context": context, "vector": digest}, lambda: None
            )
        own, others = AgreementKey(seeds["mask"]), shares.keys() - {self._name}
        pairs = [roster.pair_mask(own, self._name, other, context) for other in others]
        add_masks(vector, [(self_mask(seeds["self"], context), 1), *pairs])

    @_as_one_step
    def confirm(self, survivors: list[str]) -> str:
        """Round 3: sign the list of the sites whose vectors count."""
        roster, masked = self._roster(), self._folder.read("mask")["asked"]
        self._check_enough(survivors, masked["shares"], roster, "sent their masked part")
        text = survivors_text(masked["context"], survivors)
        return self._once("confirm", sorted(survivors), lambda: self._signing_key().sign(text))  # type: ignore[no-any-return]

    @_as_one_step
    def unmask(self, signatures: Mapping[str, str]) -> dict[str, str]:
        """Round 4: a share of each survivor's self mask, and of each other site's mask key."""
        roster, masked = self._roster(), self._folder.read("mask")["asked"]
        survivors = self._folder.read("confirm")["asked"]
        self._check_enough(signatures, survivors, roster, "confirmed the survivors")
        text = survivors_text(masked["context"], survivors)
        for name, signature in signatures.items():
            if not keys.is_signed(roster.sites[name]["signing_key"], signature, text):
                raise MaskingError(f"{name!r} has not signed the same survivors of the same sum")

        def chosen() -> dict[str, str]:
            both, half = self._opened(masked["shares"], roster), 2 * keys.SEED_BYTES
            return {n: text[half:] if n in survivors else text[:half] for n, text in both.items()}

        shares: dict[str, str] = self._once(LAST_STEP, None, chosen)
        self._folder.erase_secrets()
        return shares

    def _announcement(self) -> Announcement:
        seeds, signing = self._folder.read(SECRETS), self._signing_key()
        announcement: Any = {
            "signing_key": signing.public,
            "channel_key": AgreementKey(seeds["channel"]).public,
            "mask_key": AgreementKey(seeds["mask"]).public,
            "min_sites": self._rule.min_sites,
        }
        signature = signing.sign(signed_part(self._session, self._name, announcement))
        return Announcement(**announcement, signature=signature)  # type: ignore[typeddict-item, no-any-return]

    def _once(self, step: str, asked: Any, answer: Callable[[], Any]) -> Any:
        record = self._folder.once(step, lambda: {"asked": asked, "answer": answer()})
        if record["asked"] != asked:
            raise MaskingError(f"this site has done the step {step!r} already, with other values")
        return record["answer"]

    def _roster(self) -> KeyRoster:
        roster = KeyRoster(self._session, **self._folder.read("share")["asked"])
        self._check_peers(roster)  # The policy may have changed since.
        return roster

    def _check_roster(self, roster: KeyRoster) -> None:
        sites, threshold = roster.sites, roster.threshold
        if len(sites) > MAX_SITES:
            raise MaskingError(f"a masked sum may have {MAX_SITES} sites")
        if sites.get(self._name) != self._announcement():
            raise MaskingError("the roster does not have this site's own keys")
        for name, announcement in sites.items():
            if not is_valid(self._session, name, announcement):
                raise MaskingError(f"the keys of {name!r:.200} are not signed for this session")
        public = {key for site in sites.values() for key in (site["channel_key"], site["mask_key"])}
        if len(public) < 2 * len(sites):
            raise MaskingError("two keys in the roster are the same")
        self._check_peers(roster)
        least = max(least_threshold(len(sites)), self._rule.min_sites)
        if type(threshold) is not int or not least <= threshold <= len(sites):
            raise MaskingError(
                f"among {len(sites)} sites, the threshold cannot be {threshold!r:.20}"
            )

    def _check_peers(self, roster: KeyRoster) -> None:
        if (peers := self._rule.peers) is None:
            return
        found = {n: keys.fingerprint(site["signing_key"]) for n, site in roster.sites.items()}
        for name, fingerprint in found.items():
            if name != self._name and fingerprint not in peers:
                raise _refusal(f"the key of {name!r:.200}, {fingerprint}, is not among its peers")
        if len(set(found.values())) < len(found):
            raise _refusal("two endpoints in the roster have the same key")
        if min(len(found), roster.threshold) < self._rule.min_sites:
            raise _refusal(
                f"a sum must cover {self._rule.min_sites} sites, but this one has {len(found)}, "
                f"of which it needs {roster.threshold}"
            )

    def _check_enough(
        self, names: Collection[str], among: Collection[str], roster: KeyRoster, deed: str
    ) -> None:
        if self._name not in names or len(set(names) & set(among)) != len(names):
            raise MaskingError(f"the list of the sites that {deed} does not fit the step before")
        if len(names) < roster.threshold:
            raise MaskingError(f"only {len(names)} sites {deed}, and it takes {roster.threshold}")

    def _opened(self, shares: Mapping[str, str], roster: KeyRoster) -> dict[str, str]:
        self._check_enough(shares, roster.sites, roster, "shared their keys")
        own, opened = AgreementKey(self._folder.read(SECRETS)["channel"]), {}
        for name, sealed in shares.items():
            text = keys.decrypt(roster.channel(own, name, sender=name, receiver=self._name), sealed)
            if text is None:
                raise MaskingError(f"the shares of {name!r} were not made for this site and roster")
            opened[name] = text
        return opened

    def _signing_key(self) -> SigningKey:
        lasting = read_key(self._rule.key_file) if self._rule.key_file else None
        if lasting is None and self._rule.peers is not None:
            raise _refusal("the site has no key yet. `flox site key` makes it")
        return lasting or SigningKey(self._folder.read(SECRETS)["signing"])


def _refusal(cause: str) -> PolicyError:
    return PolicyError("secure_aggregation", cause)
