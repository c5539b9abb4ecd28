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
from flox.analysis.rows import described
from flox.client.operations.base import Operation
from flox.client.operations.sums import ReadSchema, SitePart, SumFunction, SumStatistic
from flox.controller.dispatch.exchange import Exchange
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Member, Roster
from flox.controller.schedules.base import Schedule
from flox.core.config import Config
from flox.core.errors import StudyError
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
    #: What the sites' audit logs call the study.
    run_id: str = field(default_factory=lambda: os.urandom(6).hex())

    def config_for(self, member: Member, round: int = 0) -> Config:
        config = self.roster.config_for(
            member, self.config, {}, round=round, total_rounds=0, seed=0
        )
        # On the small blocks of a model, BLAS's threads gain nothing, and on a busy machine they
        # take many times as long.
        config["threads"] = config.get("threads") or 1
        return config | {"where": checked_filters(config.get("where")) + self.filters}

    @contextmanager
    def asking(self, call: str) -> Iterator[Inquiry]:
        limits = {k: getattr(self.schedule, k) for k in ("timeout", "round_timeout", "retries")}
        with self.roster.holding_backends(), closing(exchange_watcher(call, True)) as watcher:
            exchange = Exchange(
                program=Program({}), watcher=watcher, run_id=self.run_id, seed=0, **limits
            )
            yield Inquiry(self, exchange, call)


class Inquiry:
    """The exchanges of one call. Each covers every site, and the same table there, or raises."""

    def __init__(self, sites: Sites, exchange: Exchange, call: str) -> None:
        self._sites, self._exchange, self._call = sites, exchange, call
        self._versions: dict[str, str] = {}
        self.exchanges = 0
        #: What the latest exchange rested on.
        self.rows_by_site: dict[str, int] = {}

    def __call__(self, statistic: Statistic) -> Sums:
        parts = self._ask(SumStatistic(type(statistic).__name__, vars(statistic)), self._exchange)
        return self._summed(parts, statistic.has_optional_keys)

    def schemas(self) -> dict[str, dict[str, Column]]:
        """For each column, under the name that most sites give it: what each site has."""
        return _by_column(self._ask(ReadSchema(), self._exchange))

    def sum_function(self, function: Callable[..., Any]) -> Sums:
        """The sums of a user's function, whose frame has the columns on which the sites agree."""
        schemas, sites = self.schemas(), len(self.rows_by_site)
        shared = [n for n, found in schemas.items() if len(found) == sites and shared_kind(found)]
        exchange = replace(self._exchange, program=Program({"function": function}))
        try:
            return self._summed(self._ask(SumFunction(shared), exchange), False)
        except StudyError as error:
            if others := [repr(name) for name in schemas if name not in shared]:
                error.args = (
                    f"{error}\nThe frame lacks {some_of(others, 10)}, which not all sites have as "
                    "one kind. See study.columns()",
                )
            raise

    def _ask(self, operation: Operation[SitePart], exchange: Exchange) -> dict[str, SitePart]:
        self.exchanges += 1
        parts: dict[str, SitePart] = {}
        failed: dict[str, Reply] = {}
        with closing(RoundModel(0, {})) as model:
            attempts = (
                exchange.attempt(operation, m, self._sites.config_for(m, self.exchanges), model)
                for m in self._sites.roster.members.values()
            )
            for attempt in exchange.ask(attempts):
                if attempt.reply.status == "ok":  # Its arrays last only until the next attempt.
                    arrays = {name: _widest(a) for name, a in attempt.value.arrays.items()}
                    parts[attempt.member.name] = attempt.value._replace(arrays=arrays)
                elif not attempt.retried:
                    failed[attempt.member.name] = attempt.reply
        if failed:
            raise self._failure(failed)
        for site, part in parts.items():
            if self._versions.setdefault(site, part.version) != part.version:
                raise self._error(site, "its table changed in the middle. Ask again")
        self.rows_by_site = {site: part.rows for site, part in parts.items()}
        return parts

    def _summed(self, parts: dict[str, SitePart], has_optional_keys: bool) -> Sums:
        kinds = self._kinds(parts)
        if not any(self.rows_by_site.values()):
            raise StudyError(f"{self._call} failed: no site has a row that passes the filters")
        first_site, first = next(iter(parts.items()))
        sums: dict[str, Array] = {}
        for site, part in parts.items():
            if not has_optional_keys and (odd := part.arrays.keys() ^ first.arrays.keys()):
                has = "has" if min(odd) in part.arrays else "lacks"
                raise self._error(site, f"its result {has} {min(odd)!r}, unlike {first_site!r}")
            for name, array in part.arrays.items():
                total = sums.setdefault(name, np.zeros_like(array))
                if array.shape != total.shape or part.labels.get(name) != first.labels.get(name):
                    raise self._error(
                        site,
                        f"its {name!r}, shaped {list(array.shape)}, has another shape or other "
                        f"labels than that of {first_site!r}. Reindex both to one list",
                    )
                if not np.isfinite(array).all():
                    raise self._error(site, f"its {name!r} has a value that is NaN or infinite")
                sums[name] = total + array
        return Sums(sums, self.rows_by_site, kinds)

    def _kinds(self, parts: dict[str, SitePart]) -> dict[str, Kind]:
        kinds = {}
        for name, found in _by_column(parts).items():
            if (kind := shared_kind(found)) is None:
                raise StudyError(f"{self._call} failed: {disagreement(found)}")
            kinds[column_key(name)] = kind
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
