"""The members' requests, as they travel out in a group's task."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from operator import is_, itemgetter
from typing import Any, cast

from flox.core.messages import Request
from flox.core.state_versions import Upkeep


@dataclass(frozen=True, kw_only=True)
class SumTerms:
    """How the members' updates are checked and weighted."""

    #: The most rows that each member counts for.
    most_samples: Sequence[int]
    #: The float tensors that the strategy does not see.
    buffers: Sequence[str]
    #: Whether the strategy could overflow on a huge change.
    checks_overflow: bool
    #: What `FedAvg.extras_weights` gave for the members.
    extras_weights: Sequence[int | None] | None

    def extras_weight(self, number: int, samples_count: int) -> int:
        """What that member's extras count for in their sum. It is 0 if they are dropped."""
        return 0 if self.extras_weights is None else self.extras_weights[number] or samples_count


@dataclass(frozen=True, kw_only=True)
class GroupTerms:
    """How the members are run. It may differ between attempts at the same work."""

    controller_id: str
    #: Each member's own seconds.
    timeout: float | None
    retries: int
    first_attempt: int = 1
    #: When the round began, by the controller's wall clock, and the seconds that it may take.
    cutoff: Sequence[float] | None
    #: The seconds for which the controller then still waits for the reply.
    overtime: float
    #: The backend's workers, if their number is fixed, and the tasks that compete for them.
    workers: int | None
    tasks: int
    #: The members that hung last time. They start last, or they could hold every worker.
    hung: Sequence[int]
    #: The members' `state_upkeep`, from `pack_upkeep`.
    upkeep: Sequence[Any]


def pack_requests(requests: Sequence[Request]) -> dict[str, Any]:
    """The requests as JSON, with what they share given once. `GroupTerms` has the rest."""
    apart = "config", "controller_id", "timeout", "state_upkeep"
    return {
        "fields": _as_columns([vars(request) for request in requests], apart),
        "configs": _as_columns([request.config for request in requests]),
    }


def pack_upkeep(requests: Sequence[Request]) -> list[Any]:
    return _as_columns([cast(dict[str, Any], request.state_upkeep or {}) for request in requests])


def unpack_requests(packed: dict[str, Any], terms: GroupTerms) -> list[Request]:
    parts = _as_dicts(*packed["fields"]), _as_dicts(*packed["configs"]), _as_dicts(*terms.upkeep)
    return [
        Request(
            **fields,
            config=config,
            controller_id=terms.controller_id,
            timeout=terms.timeout,
            state_upkeep=cast(Upkeep, upkeep) or None,
        )
        for fields, config, upkeep in zip(*parts, strict=True)
    ]


def _as_columns(dicts: Sequence[dict[str, Any]], left_out: Sequence[str] = ()) -> list[Any]:
    """The entries that are the same in all, the other keys that all have, and each one's rest."""
    same, columns = {}, {}
    for key in [key for key in dicts[0] if key not in left_out]:
        with suppress(KeyError):
            first, *others = column = list(map(itemgetter(key), dicts))
            # By identity, which is quick, and keeps 1 apart from True and 1.0.
            if all(map(is_, others, repeat(first))):
                same[key] = first
            else:
                columns[key] = column
    known = {*same, *columns, *left_out}
    rests = [
        {k: v for k, v in own.items() if k not in known} if len(own) > len(known) else None
        for own in dicts
    ]
    return [same, columns, rests]


def _as_dicts(
    same: dict[str, Any], columns: dict[str, list[Any]], rests: list[dict[str, Any] | None]
) -> Iterator[dict[str, Any]]:
    for number, rest in enumerate(rests):
        yield same | {key: column[number] for key, column in columns.items()} | (rest or {})
