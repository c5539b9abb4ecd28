"""Putting the tasks of each group's members into one."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from flox.client.groups.requests import GroupTerms, SumTerms, pack_requests, pack_upkeep
from flox.controller.dispatch.attempt import Attempt
from flox.controller.groups.attempt import GroupAttempt
from flox.controller.roster import Member
from flox.core.messages import GROUP_KIND, MAX_REPLY_CHARACTERS, Request
from flox.core.state_versions import Upkeep
from flox.core.weights import is_integral, size_in_bytes, working_dtype

#: The bytes that a member's reply is likely to take, and the room for what surrounds it.
_USUAL_REPLY_BYTES, _FRAMING_BYTES = 500, 256
#: Seconds that a group's task has beside its members' timeouts: for each, and for all of them.
_SECONDS_TO_KILL, _SECONDS_TO_START = 1.0, 30.0
#: After `round_timeout` a group stops its members and replies. That may take so many seconds, and
#: one more for so many bytes. Only a group that has fallen silent makes a round wait for all.
_OVERTIME, _OVERTIME_BYTES = 5.0, 10**6


@dataclass(frozen=True, kw_only=True)
class Summing:
    """What a round tells its groups, which are to sum their updates."""

    buffers: Sequence[str]
    checks_overflow: bool
    #: Given the labels of a group's members.
    extras_weights: Callable[[Sequence[str]], Sequence[int | None] | None]
    #: The version and upkeep of a group's own state, which holds what compression has left over.
    state_of: Callable[[Member], tuple[str | None, Upkeep]]

    def terms_for(self, members: Sequence[Attempt]) -> SumTerms:
        return SumTerms(
            most_samples=[attempt.most_samples for attempt in members],
            buffers=self.buffers,
            checks_overflow=self.checks_overflow,
            extras_weights=self.extras_weights([attempt.member.label for attempt in members]),
        )


@dataclass(frozen=True, kw_only=True)
class GroupPacker:
    """Packs tasks under one exchange's limits."""

    retries: int
    round_timeout: float | None
    round_timeout_name: str
    #: The labels of the members that hung last time.
    hung: Collection[str]
    summing: Summing | None

    def packed(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """The tasks to send. A group's takes the place of its first member's."""
        batches: dict[Hashable, list[Attempt]] = {}
        asked: dict[tuple[str, str], int] = {}
        for attempt in attempts:
            member = attempt.member
            place: Hashable = attempt
            if member.group:
                # An endpoint that is asked twice for the same thing is asked in two tasks.
                kind = attempt.operation.kind
                times = asked[member.label, kind] = asked.get((member.label, kind), 0) + 1
                place = member.group.index, attempt.model, kind, times
            batches.setdefault(place, []).append(attempt)
        tasks = Counter(batch[0].member.backend for batch in batches.values())
        return [
            self._as_one(group, batch, tasks[group.backend])
            if (group := batch[0].member.group) and (self.summing or len(batch) > 1)
            else batch[0]
            for batch in batches.values()
        ]

    def _as_one(self, group: Member, members: Sequence[Attempt], tasks: int) -> GroupAttempt:
        first, requests = members[0], [member.task.request for member in members]
        own = first.task.request
        sum_terms, version, upkeep = None, None, None
        if self.summing:
            sum_terms = self.summing.terms_for(members)
            version, upkeep = self.summing.state_of(group)
        expected, limit = self._sizes(members, sum_terms)
        terms = self._terms(members, expected, tasks)
        request = Request(
            task_id=f"{own.task_id}-group",
            kind=GROUP_KIND,
            config={"endpoint": group.name, "round": own.config.get("round")},
            arguments={"members": pack_requests(requests), "sum": sum_terms and vars(sum_terms)},
            run_id=own.run_id,
            controller_id=own.controller_id,
            run_dir=own.run_dir,
            state_dir=group.endpoint.state_dir,
            state_version=version,
            state_upkeep=upkeep,
            timeout=own.timeout and self._timeout(own.timeout, len(members)),
            group_terms=vars(terms),
        )
        beside_arrays = max(first.task.max_update_size - first.max_array_bytes, 2**20)
        most = limit + beside_arrays + _FRAMING_BYTES * len(members)
        task = replace(first.task, request=request, update_size=expected, max_update_size=most)
        return GroupAttempt(
            group,
            task,
            first.operation,
            first.model,
            limit,
            members=members,
            terms=terms,
            sum_terms=sum_terms,
            cutoff_name=self.round_timeout_name,
        )

    def _terms(self, members: Sequence[Attempt], reply_bytes: int, tasks: int) -> GroupTerms:
        first, seconds = members[0], self.round_timeout
        return GroupTerms(
            controller_id=first.task.request.controller_id,
            timeout=first.task.request.timeout,
            retries=self.retries,
            cutoff=None if seconds is None else [time.time(), seconds],
            overtime=_OVERTIME + min(reply_bytes / _OVERTIME_BYTES, seconds or 0),
            workers=first.member.backend.workers,
            tasks=tasks,
            hung=[n for n, a in enumerate(members) if a.member.label in self.hung],
            upkeep=pack_upkeep([member.task.request for member in members]),
        )

    def _timeout(self, each: float, members: int) -> float:
        """The longest that a sound group can take: on one core, with every attempt overdue."""
        return members * (self.retries + 1) * (each + _SECONDS_TO_KILL) + _SECONDS_TO_START

    def _sizes(self, members: Sequence[Attempt], sum_terms: SumTerms | None) -> tuple[int, int]:
        """The bytes of arrays that are expected back, and the most that are taken."""
        if sum_terms:
            model = members[0].model
            integers = [x for x in model.weights.values() if is_integral(x)]
            floats = [x for x in model.weights.values() if not is_integral(x)]
            expected = sum(x.size * working_dtype(x).itemsize for x in floats)
            expected += sum(x.nbytes for x in integers) + model.header_bytes
            expected += size_in_bytes(model.extras) if sum_terms.extras_weights else 0
            limit = 2 * expected + sum(8 * x.size for x in integers)  # With their remainders.
        else:
            expected = sum(member.task.update_size for member in members)
            limit = sum(member.task.max_update_size for member in members)
        replies = (self.retries + 1) * (MAX_REPLY_CHARACTERS + _FRAMING_BYTES)
        return expected + len(members) * _USUAL_REPLY_BYTES, limit + len(members) * replies
