"""A study's exchanges as masked sums, in which the controller sees no site's part."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flox.analysis.base import Sums
from flox.client.operations.base import Operation
from flox.client.operations.sums import SitePart, site_part
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.exchange import Exchange
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Roster
from flox.controller.secure.summation import Summation
from flox.core.errors import SettingsError, StudyError, WeightsError
from flox.secure.arrays import from_words
from flox.secure.summands import Totals
from flox.secure.words import MAX_SITES
from flox.study.sites import Inquiry, Sites

#: Of two sites, each could subtract its own part from a published sum.
_MIN_SITES = 3
#: Room for the names of so many arrays or categories. More cost one further sum.
_USUAL_NAMES = 400


def secure_inquiries(roster: Roster) -> Callable[[Sites, Exchange, str], Inquiry]:
    """They share one `Summation`, so that each call finds its keys set up by the last."""
    if not _MIN_SITES <= (count := len(roster.members)) <= MAX_SITES:
        raise SettingsError(f"secure=True needs {_MIN_SITES} to {MAX_SITES} sites, not {count}")
    return partial(SecureInquiry, summation=Summation(roster, count, names=_USUAL_NAMES))


class SecureInquiry(Inquiry):
    def __init__(self, sites: Sites, exchange: Exchange, call: str, summation: Summation) -> None:
        super().__init__(sites, replace(exchange, masking={}), call)
        self._summation = summation

    def _sums(self, operation: Operation[SitePart], exchange: Exchange, optional: bool) -> Sums:
        for _ in range(2):
            totals, results = self._masked(operation, exchange)
            if (named := totals.named()) is not None:
                break
            self._summation.make_room(totals)
        else:
            raise StudyError(f"{self._call} failed: the masked sum could not be read")
        parts = {}
        for site, result in results.items():
            try:
                parts[site] = site_part(result, {})
            except WeightsError as error:
                raise self._error(site, str(error)) from None
        self._note(parts, rows=totals.rows)
        kinds = self._agreed(parts)
        if optional:
            return Sums({n: np.array(float(s.total)) for n, s in named.items()}, self.basis, kinds)
        try:
            return Sums(from_words(named, totals.array_words, len(parts)), self.basis, kinds)
        except WeightsError as error:
            raise StudyError(f"{self._call} failed: {error}") from None

    def _masked(
        self, operation: Operation[SitePart], exchange: Exchange
    ) -> tuple[Totals, dict[str, dict[str, Any]]]:
        """The sum, and what each site sent beside its vector."""
        ended: list[Attempt] = []
        with closing(RoundModel(0, {})) as model:
            attempts = self._attempts(operation, exchange, model)
            members = [attempt.member for attempt in attempts]
            result = self._summation.add_up(exchange, attempts, ended.append, next_members=members)
        if result.left:
            raise self._failure(result.left)
        if result.totals is None:
            raise StudyError(f"{self._call} failed: a masked sum needs {result.needed}")
        return result.totals, {a.member.name: a.reply.result for a in ended if not a.retried}
