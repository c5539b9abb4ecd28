"""The controller's record of one session's keys, which it only passes from site to site."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from flox.core.messages import Reply
from flox.secure.keys import SEED_BYTES, AgreementKey, combine, is_signed
from flox.secure.roster import KeyRoster, is_valid, least_threshold, self_mask, survivors_text


@dataclass
class KeyStep:
    """One step of a session, with the sites that are to take it, and then what came of that."""

    name: str
    session: str
    sites: Collection[str]
    arguments: dict[str, Any]
    #: The session's own record of why sites left.
    left: dict[str, Reply]
    answers: dict[str, Any] = field(default_factory=dict)


class KeyExchange:
    """Each `to_` method says who takes a step and with what, and each `take_` one gets the answers.

    Fewer sites go on from each step than came to it. `left` says why the others did not.
    """

    def __init__(self, names: Collection[str], min_endpoints: int) -> None:
        self.session = os.urandom(12).hex()
        self.invited = frozenset(names)
        self.threshold = max(min_endpoints, least_threshold(len(names)))
        self.left: dict[str, Reply] = {}
        self._roster = KeyRoster(self.session, self.threshold, {})
        #: For each site that has shared its keys, what it sealed for each of the others.
        self._shares: dict[str, dict[str, str]] = {}
        self._signatures: dict[str, str] = {}

    @property
    def sharers(self) -> Collection[str]:
        return self._shares.keys()

    @property
    def is_ready(self) -> bool:
        return len(self._shares) >= self.threshold

    def to_announce(self) -> KeyStep:
        return self._step("announce", self.invited - self.left.keys())

    def take_announcements(self, answers: Mapping[str, Any]) -> None:
        sites = self._sound(answers, lambda name, each: is_valid(self.session, name, each), "keys")
        # A site may insist on a larger sum than the run does. One that asks too much will refuse.
        wishes = (site["min_sites"] for site in sites.values() if site["min_sites"] <= len(sites))
        self.threshold = max([self.threshold, *wishes])
        self._roster = KeyRoster(self.session, self.threshold, sites)

    def to_share(self) -> KeyStep:
        sites = self._roster.sites
        takers = sites if len(sites) >= self.threshold else ()
        return self._step("share", takers, threshold=self.threshold, sites=sites)

    def take_shares(self, answers: Mapping[str, Any]) -> None:
        names = self._roster.sites.keys()
        self._shares = self._sound(answers, lambda _, each: _has_text_for(each, names), "shares")

    def shares_for(self, name: str) -> dict[str, str]:
        return {sender: sealed[name] for sender, sealed in self._shares.items()}

    def to_confirm(self, survivors: Collection[str]) -> KeyStep:
        return self._step("confirm", survivors, survivors=sorted(survivors))

    def take_signatures(
        self, answers: Mapping[str, Any], survivors: Collection[str], subject: str
    ) -> int:
        text = survivors_text(self._roster.context(self._shares, subject), survivors)
        keys = {name: site["signing_key"] for name, site in self._roster.sites.items()}
        self._signatures = self._sound(
            answers, lambda name, each: is_signed(keys[name], each, text), "signature for this sum"
        )
        return len(self._signatures)

    def to_unmask(self) -> KeyStep:
        return self._step("unmask", self._signatures, signatures=self._signatures)

    def take_openings(self, answers: Mapping[str, Any]) -> dict[str, dict[str, str]]:
        def is_sound(_: str, shares: Any) -> bool:
            return _has_text_for(shares, self._shares.keys()) and all(
                map(_is_share, shares.values())
            )

        return self._sound(answers, is_sound, "shares to unmask with")

    def masks_to_remove(
        self, openings: Mapping[str, Mapping[str, str]], survivors: Collection[str], subject: str
    ) -> list[tuple[bytes, int]]:
        """The survivors' own masks, and those between them and the sites that dropped out."""
        roster, holders = self._roster, list(openings)[: self.threshold]
        context, masks = roster.context(self._shares, subject), []
        for name in self._shares:
            seed = combine({roster.places[holder]: openings[holder][name] for holder in holders})
            if name in survivors:
                masks.append((self_mask(seed, context), -1))
            else:  # Adding what it would have added cancels what they did.
                key = AgreementKey(seed)
                masks += [roster.pair_mask(key, name, other, context) for other in survivors]
        return masks

    def _step(self, name: str, takers: Collection[str], **arguments: Any) -> KeyStep:
        return KeyStep(name, self.session, takers, arguments, self.left)

    def _sound(
        self, answers: Mapping[str, Any], is_sound: Callable[[str, Any], bool], what: str
    ) -> dict[str, Any]:
        sound = {name: each for name, each in answers.items() if is_sound(name, each)}
        for name in answers.keys() - sound.keys():
            self.left[name] = Reply("rejected", f"it gave no valid {what}")
        return sound


def _has_text_for(given: Any, names: Collection[str]) -> bool:
    is_complete = isinstance(given, dict) and given.keys() == set(names)
    return is_complete and all(isinstance(v, str) and len(v) < 256 for v in given.values())


def _is_share(text: str) -> bool:
    return len(text) == 2 * SEED_BYTES and set(text) <= set("0123456789abcdef")
