"""A group's task, and the checks of its reply."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from flox.aggregation.weighted_mean import PartialMean
from flox.backends.base import Outcome
from flox.client.groups.replies import OWN_ARRAYS, REMAINDERS, REPLIES, unpack_replies
from flox.client.groups.requests import GroupTerms, SumTerms
from flox.controller.dispatch.attempt import Attempt
from flox.core.arguments import is_finite_number
from flox.core.config import Config
from flox.core.errors import WeightsError
from flox.core.messages import Reply
from flox.core.weight_checks import check_finite, check_structure
from flox.core.weights import (
    Weights,
    is_integral,
    section,
    size_in_bytes,
    split_extras,
    widened,
    working_dtype,
)
from flox.display.watcher import TaskKey
from flox.transfer.encoded import EncodedWeights


@dataclass(eq=False, kw_only=True)
class GroupAttempt(Attempt):
    """One try at the task that carries `members`. If it sums, its value is their `PartialMean`."""

    members: Sequence[Attempt]
    terms: GroupTerms
    #: Set if it sums.
    sum_terms: SumTerms | None
    #: What an error calls the end of the round.
    cutoff_name: str
    _ended: list[Attempt] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        kind = self.operation.kind
        self._keys = [TaskKey(own.member.name, kind, own.member.share) for own in self.members]

    @property
    def keys(self) -> Sequence[TaskKey]:
        return self._keys

    @property
    def configs(self) -> Sequence[Config]:
        return [member.task.request.config for member in self.members]

    @property
    def overtime(self) -> float:
        return 0.0 if self.clock_started is None else self.terms.overtime

    def successor(self) -> GroupAttempt:
        retries = max(self.terms.retries - (not self.outcome.preempted), 0)
        terms = replace(self.terms, retries=retries, first_attempt=self.number + 1)
        plain = super().successor()
        plain.task = replace(
            plain.task, request=replace(plain.task.request, group_terms=vars(terms))
        )
        return GroupAttempt(
            **vars(plain),
            members=[replace(member) for member in self.members],
            terms=terms,
            sum_terms=self.sum_terms,
            cutoff_name=self.cutoff_name,
        )

    def accept(self) -> None:
        try:
            weights, extras = split_extras(self.arrays())
            replies = unpack_replies(extras.get(REPLIES), len(self.members), self.terms.retries + 1)
            summed = {name: extras[name] for name in self.model.weights if name in extras}
            if self.sum_terms:
                updates = sum(own[-1].status == "ok" for own in replies if own)
                each = size_in_bytes(self.model.weights) + size_in_bytes(summed)
                self.bytes_saved += max(updates - 1, 0) * each
            self._end_members(list(map(self._as_recorded, replies)))
            if self.sum_terms:
                self.value = self._mean(
                    self.sum_terms, weights, summed, section(extras, REMAINDERS)
                )
            else:
                self._accept_members(extras)
        except WeightsError as error:
            raise WeightsError(f"the reply of its group cannot be used: {error}") from None

    def by_endpoint(self) -> Sequence[Attempt]:
        reply = self.reply
        if not self._ended:  # What befell the task has befallen each member.
            self._end_members([[replace(reply, result={})]] * len(self.members))
        for member in self._ended if reply.status != "ok" else ():
            if member.reply.status == "ok":
                member.reject(reply.error, reply.status)
        return self._ended

    def release(self) -> None:
        super().release()
        for member in self._ended:
            member.release()

    def _start_of_change(self) -> Weights:
        return widened(self.model.weights)

    @property
    def _cutoff(self) -> str:
        clock = self.reply.result.get("clock")
        received = time.time() - (time.monotonic() - self.ended)
        if is_finite_number(clock) and (lead := clock - received) >= 1:
            return f"{self.cutoff_name} (its machine's clock is {lead:.0f} s or more ahead)"
        return self.cutoff_name

    def _as_recorded(self, replies: list[Reply]) -> list[Reply]:
        """A member's replies, with the last in the words that a task of its own would get."""
        if not replies:
            return [Reply("skipped", f"not started by {self._cutoff}")]
        if replies[-1].status == "aborted" and self.terms.cutoff:
            replies[-1] = Reply("timeout", f"no result by {self._cutoff}")
        elif replies[-1].status == "missed":
            replies[-1] = Reply("rejected", "the member asked for a model that its group had")
        return replies

    def _end_members(self, replies: Sequence[Sequence[Reply]]) -> None:
        """Make an attempt of each reply. The members share the task's times, id and bytes."""
        count, copy = len(replies), self.model.broadcast.size if self.task.model else 0
        saved, overheads = (self.bytes_saved + (count - 1) * copy) // count, self.overheads()
        task_id = self.backend_task_id or self.task.request.task_id
        sent = _shares(self.outcome.bytes_sent, count)
        received = _shares(self.outcome.bytes_received, count)
        for member, own, out, back in zip(self.members, replies, sent, received, strict=True):
            member.submitted, member.submit_timestamp = self.submitted, self.submit_timestamp
            member.ended, member.receive_timestamp = self.ended, self.receive_timestamp
            member.backend_task_id, member.group_overheads = task_id, overheads
            member.number, member.retried, member.bytes_saved = self.number, self.retried, saved
            for reply in own[:-1]:
                self._ended.append(replace(member, outcome=Outcome(reply), retried=True))
                member.number += 1
            member.outcome = Outcome(own[-1], None, out, back)
            self._ended.append(member)

    def _accept_members(self, arrays: Weights) -> None:
        for number, member in enumerate(self.members):
            if member.reply.status == "ok":
                if (own := arrays.get(f"{OWN_ARRAYS}/{number}")) is not None:
                    member.outcome = replace(member.outcome, update=EncodedWeights(bytearray(own)))
                try:
                    member.accept()
                except WeightsError as error:
                    member.reject(str(error))

    def _mean(
        self, terms: SumTerms, weights: Weights, extras_sum: Weights, remainders: Weights
    ) -> PartialMean | None:
        """The sum, if it rests on just the rows of the members that succeeded, and any did."""
        rows, extras_weight = dict[str, int](), 0
        for number, member in enumerate(self.members):
            if (reply := member.outcome.reply).status == "ok":
                member.value = update = member.operation.accept(reply.result, {}, {})
                update.samples_count = min(update.samples_count, member.most_samples)
                rows[member.member.label] = update.samples_count
                extras_weight += terms.extras_weight(number, update.samples_count)
        total = sum(rows.values())
        if (claimed := self.reply.result.get("samples_count")) != total:
            raise WeightsError(f"its sum counts {claimed!r:.40} rows, and its members {total}")
        if not total:
            return None
        model = self.model.weights
        check_structure(weights, _widened_structure(model))
        for name, rest in remainders.items():
            fits = name in model and is_integral(model[name]) and rest.shape == model[name].shape
            if not (fits and rest.dtype.kind == "u" and rest.max(initial=0) < total):
                raise WeightsError(f"the remainder of tensor {name!r:.200} does not fit its sum")
        bound, extras = max(check_finite(weights), check_finite(extras_sum)), None
        if extras_weight:
            extras = {
                name: np.asarray(x / extras_weight, x.dtype) for name, x in extras_sum.items()
            }
        return PartialMean(
            weights, total, extras=extras, bound=bound, remainders=remainders, rows=rows
        )


def _shares(total: int, count: int) -> list[int]:
    each, left = divmod(total, count)
    return [each + 1] * left + [each] * (count - left)


def _widened_structure(model: Weights) -> Weights:
    """Tensors like those of a sum, whose floats have their working dtypes. They take no memory."""
    return {
        name: x if is_integral(x) else np.broadcast_to(working_dtype(x).type(), x.shape)
        for name, x in model.items()
    }
