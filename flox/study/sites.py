"""Asking every site of a study, and adding their answers up."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flox.analysis.base import Statistic, Sums
from flox.analysis.filters import Filter, checked_filters
from flox.analysis.limits import limits_for
from flox.analysis.rows import described
from flox.client.operations.base import Operation
from flox.client.operations.sums import ReadSchema, SitePart, SumFunction, SumStatistic
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.exchange import Exchange
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Member, Roster
from flox.controller.schedules.base import Schedule
from flox.core.config import Config
from flox.core.errors import SettingsError, StudyError
from flox.core.messages import Reply
from flox.core.weights import Array
from flox.display.live.views import exchange_watcher
from flox.display.wording import some_of
from flox.runs.cells import one_line
from flox.tables.table import Column, Kind, column_key
from flox.transfer.code.program import Program


@dataclass(frozen=True)
class Sites:
    """A study's endpoints, with all that their tasks are made from."""

    roster: Roster
    config: Config
    schedule: Schedule
    #: Those of `Study.where`, which apply on top of the config's.
    filters: list[Filter] = field(default_factory=list)
    #: Makes what carries out one call. By default that sees each site's part.
    inquiry: Callable[[Sites, Exchange, str], Inquiry] | None = None
    #: What the sites' audit logs call the study.
    run_id: str = field(default_factory=lambda: os.urandom(6).hex())

    def config_for(self, member: Member, round: int = 0) -> Config:
        config = self.roster.config_for(
            member, self.config, {}, round=round, total_rounds=0, seed=0
        )
        # On the small blocks of a model, BLAS's threads gain nothing, and on a busy machine they
        # take many times as long.
        config["threads"] = config.get("threads") or 1
        return config | {"where": self.shared_filters + self.own_filters(member)}

    @property
    def shared_filters(self) -> list[Filter]:
        return checked_filters(self.config.get("where")) + self.filters

    def own_filters(self, member: Member) -> list[Filter]:
        """Those in an endpoint's config. They apply as well, and replace none."""
        return checked_filters(member.endpoint.config.get("where"))

    @property
    def applied_filters(self) -> dict[str, Any]:
        """The filters, as a result's `attrs` have them."""
        own = {name: self.own_filters(member) for name, member in self.roster.members.items()}
        by_site = {name: filters for name, filters in own.items() if filters}
        return {"where": self.shared_filters, "where_by_site": by_site}

    def check_configs(self) -> None:
        """Raise unless each endpoint's config has a table and valid limits."""
        for member in self.roster.members.values():
            limits_for(task_config := self.config_for(member))
            if not isinstance(task_config.get("table"), str):
                raise SettingsError(
                    f"endpoint {member.name!r} has no table. Name its file in the config, as in "
                    'config={"table": "patients.csv"}'
                )

    @contextmanager
    def asking(self, call: str) -> Iterator[Inquiry]:
        limits = {k: getattr(self.schedule, k) for k in ("timeout", "round_timeout", "retries")}
        with self.roster.holding_backends(), closing(exchange_watcher(call, True)) as watcher:
            exchange = Exchange(
                program=Program({}), watcher=watcher, run_id=self.run_id, seed=0, **limits
            )
            yield (self.inquiry or Inquiry)(self, exchange, call)


class Inquiry:
    """The exchanges of one call. Each covers every site, and the same table there, or raises."""

    def __init__(self, sites: Sites, exchange: Exchange, call: str) -> None:
        self._sites, self._exchange, self._call = sites, exchange, call
        self._versions: dict[str, str] = {}
        self.exchanges = 0
        self.sites = list(sites.roster.members)
        #: What the latest exchange rested on. A count that is masked is None.
        self.basis: dict[str, Any] = {}

    def __call__(self, statistic: Statistic) -> Sums:
        operation = SumStatistic(type(statistic).__name__, vars(statistic))
        return self._sums(operation, self._exchange, statistic.has_optional_keys)

    def schemas(self) -> dict[str, dict[str, Column]]:
        """For each column, under the name that most sites give it: what each site has."""
        return _by_column(self._ask(ReadSchema(), self._exchange))

    def sum_function(self, function: Callable[..., Any]) -> Sums:
        """The sums of a user's function, whose frame has the columns on which the sites agree."""
        schemas, sites = self.schemas(), len(self.sites)
        shared = [n for n, found in schemas.items() if len(found) == sites and shared_kind(found)]
        exchange = replace(self._exchange, program=Program({"function": function}))
        try:
            return self._sums(SumFunction(shared), exchange, False)
        except StudyError as error:
            if others := [repr(name) for name in schemas if name not in shared]:
                error.args = (
                    f"{error}\nThe frame lacks {some_of(others, 10)}, which not all sites have as "
                    "one kind. See study.columns()",
                )
            raise

    def _attempts(
        self, operation: Operation[SitePart], exchange: Exchange, model: RoundModel
    ) -> list[Attempt]:
        self.exchanges += 1
        return [
            exchange.attempt(operation, m, self._sites.config_for(m, self.exchanges), model)
            for m in self._sites.roster.members.values()
        ]

    def _ask(self, operation: Operation[SitePart], exchange: Exchange) -> dict[str, SitePart]:
        parts: dict[str, SitePart] = {}
        failed: dict[str, Reply] = {}
        with closing(RoundModel(0, {})) as model:
            for attempt in exchange.ask(self._attempts(operation, exchange, model)):
                if attempt.reply.status == "ok":  # Its arrays last only until the next attempt.
                    arrays = {name: _widest(a) for name, a in attempt.value.arrays.items()}
                    parts[attempt.member.name] = attempt.value._replace(arrays=arrays)
                elif not attempt.retried:
                    failed[attempt.member.name] = attempt.reply
        if failed:
            raise self._failure(failed)
        self._note(parts)
        return parts

    def _note(self, parts: dict[str, SitePart], rows: int | None = None) -> None:
        for site, part in parts.items():
            if self._versions.setdefault(site, part.version) != part.version:
                raise self._error(site, "its table changed in the middle. Ask again")
        known = {site: part.rows for site, part in parts.items() if part.rows is not None}
        by_site = known if len(known) == len(parts) else None
        rows = sum(by_site.values()) if by_site else rows
        self.basis = {"sites": self.sites, "rows": rows, "rows_by_site": by_site}

    def _sums(self, operation: Operation[SitePart], exchange: Exchange, optional: bool) -> Sums:
        """`optional` says whether a site may leave a key out."""
        parts = self._ask(operation, exchange)
        kinds = self._agreed(parts)
        first_site, first = next(iter(parts.items()))
        sums: dict[str, Array] = {}
        for site, part in parts.items():
            if not optional and (odd := part.arrays.keys() ^ first.arrays.keys()):
                has = "has" if min(odd) in part.arrays else "lacks"
                raise self._error(site, f"its result {has} {min(odd)!r}, unlike {first_site!r}")
            for name, array in part.arrays.items():
                total = sums.setdefault(name, np.zeros_like(array))
                if array.shape != total.shape:
                    cause = f"its {name!r}, shaped {list(array.shape)}, has another shape than"
                    raise self._error(site, f"{cause} that of {first_site!r}")
                if not np.isfinite(array).all():
                    raise self._error(site, f"its {name!r} has a value that is NaN or infinite")
                sums[name] = total + array
        return Sums(sums, self.basis, kinds, {site: part.arrays for site, part in parts.items()})

    def _agreed(self, parts: dict[str, SitePart]) -> dict[str, Kind]:
        """The kinds of the columns that were used. Raises unless the parts can be added."""
        (first_site, first), kinds = next(iter(parts.items())), {}
        for site, part in parts.items():
            for name in part.labels.keys() & first.labels.keys():
                if part.labels[name] != first.labels[name]:
                    cause = f"its {name!r} has other labels than that of {first_site!r}"
                    raise self._error(site, f"{cause}. Reindex both to one list")
        for name, found in _by_column(parts).items():
            if (kind := shared_kind(found)) is None:
                raise StudyError(f"{self._call} failed: {disagreement(found)}")
            kinds[column_key(name)] = kind
        if not self.basis["rows"]:
            raise StudyError(f"{self._call} failed: no site has a row that passes the filters")
        return kinds

    def _failure(self, failed: dict[str, Reply]) -> StudyError:
        alike = defaultdict(list)
        for site, reply in failed.items():
            alike[reply.status, reply.error].append(repr(site))
        lines = [
            one_line(f"  endpoint{'s' * (len(sites) > 1)} {some_of(sites, 50)} ({status}): {error}")
            for (status, error), sites in list(alike.items())[:20]
        ]
        unforeseen = [r.traceback for r in failed.values() if r.traceback and not r.foreseen]
        lines += map(one_line, "".join(unforeseen[:1]).splitlines())
        total = len(self._sites.roster.members)
        heading = f"{self._call} needs every site, and failed at {len(failed)} of {total}:"
        return StudyError("\n".join([heading, *lines]))

    def _error(self, site: str, cause: str) -> StudyError:
        return StudyError(one_line(f"{self._call} failed at endpoint {site!r}: {cause}"))


def _by_column(parts: dict[str, SitePart]) -> dict[str, dict[str, Column]]:
    by_key: dict[str, dict[str, Column]] = defaultdict(dict)
    for site, part in parts.items():
        for column in part.columns:
            by_key[column_key(column.name)][site] = column
    return {
        Counter(column.name for column in found.values()).most_common(1)[0][0]: found
        for found in by_key.values()
    }


def disagreement(found: dict[str, Column]) -> str:
    """In words, how the kinds of one column differ."""
    sites = defaultdict(list)
    for site, column in found.items():
        sites[described(column)].append(repr(site))
    told = "; ".join(f"at endpoint {some_of(names)}, {kind}" for kind, names in sites.items())
    return one_line(f"the sites differ in the column {next(iter(found.values())).name!r}: {told}")


def shared_kind(found: dict[str, Column]) -> Kind | None:
    """None if the sites disagree. A column that is empty agrees with any."""
    kinds = {column.kind for column in found.values()} - {"empty"}
    return None if len(kinds) > 1 else next(iter(kinds), "empty")


def _widest(array: Array) -> Array:
    is_whole = array.dtype.kind in "bi" or (array.dtype.kind == "u" and array.itemsize < 8)
    return array.astype(np.int64 if is_whole else np.float64)
