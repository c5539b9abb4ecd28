"""Gathering the members' outcomes into the group's one reply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flox.aggregation.weighted_mean import PartialMean, mean_fold
from flox.client.groups.members import MemberOutcome
from flox.client.groups.replies import OWN_ARRAYS, REMAINDERS, REPLIES, pack_replies
from flox.client.groups.requests import SumTerms
from flox.client.operations.base import Operation, Output
from flox.core.errors import WeightsError
from flox.core.messages import Reply
from flox.core.trainer import Update
from flox.core.weights import (
    Weights,
    as_section,
    in_blocks,
    trained_tensors,
    with_extras,
    working_dtype,
)
from flox.strategies.fedavg import FedAvg
from flox.strategies.overflow import OverflowCheck
from flox.strategies.scaffold import check_variates
from flox.transfer.encoded import EncodedWeights


class GroupResult:
    """The members' replies, each with any arrays of its own, for the controller to check."""

    def __init__(self) -> None:
        self._replies: list[list[Reply]] = []
        self._beside: Weights = {}

    def add(self, number: int, outcome: MemberOutcome) -> None:
        replies, update = outcome.replies, outcome.update
        try:
            if replies and replies[-1].status == "ok":
                self._take(number, replies[-1].result, update)
        except WeightsError as error:
            replies[-1] = replace(replies[-1], status="rejected", error=str(error))
        finally:
            if update:
                update.discard()
        self._replies.append(replies)

    def succeeded(self) -> list[int]:
        """The numbers of the members whose results it has."""
        return [n for n, own in enumerate(self._replies) if own and own[-1].status == "ok"]

    def output(self) -> Output:
        """What the group has made of its members' arrays. It is asked for once."""
        return Output({}, {})

    def extras_beside(self) -> Weights:
        """What travels beside the `output`, and is never compressed."""
        return self._beside | {REPLIES: pack_replies(self._replies)}

    def _take(self, number: int, result: dict[str, Any], update: EncodedWeights | None) -> None:
        if update:
            with update.file() as file:
                self._beside[f"{OWN_ARRAYS}/{number}"] = np.frombuffer(file.read(), np.uint8)


class GroupSum(GroupResult):
    """The members' replies, and the mean of the updates that pass the controller's checks.

    Their extras travel as a sum, so what compression leaves over of one round's counts for the
    same in the next, whichever members are in that.
    """

    def __init__(
        self, operations: Sequence[Operation[Update]], model: Weights, terms: SumTerms
    ) -> None:
        super().__init__()
        self._operations = operations
        self._model = model
        self._terms = terms
        self._fold = mean_fold(model)
        self._samples = 0
        self._trained = trained_tensors(model, set(terms.buffers))
        self._overflow = OverflowCheck(FedAvg(), self._trained) if terms.checks_overflow else None
        self._extras_sum: Weights = {}

    def output(self) -> Output:
        mean = self._fold.partial_mean() if self._samples else PartialMean({}, 0)
        self._beside |= as_section(REMAINDERS, mean.remainders)
        extras = {n: x.astype(working_dtype(self._model[n])) for n, x in self._extras_sum.items()}
        return Output({"samples_count": self._samples}, with_extras(mean.weights, extras))

    def _take(self, number: int, result: dict[str, Any], update: EncodedWeights | None) -> None:
        if update is None:
            raise WeightsError("the result came without weights")
        checked = self._operations[number].accept(result, update.open(), self._model)
        checked.samples_count = min(checked.samples_count, self._terms.most_samples[number])
        weight = self._terms.extras_weight(number, checked.samples_count)
        checked.extras = checked.extras if weight else None
        # Once it is in the sum, the controller could only reject the whole group.
        check_variates(checked, self._trained)
        if self._overflow and (cause := self._overflow.huge_part(checked, self._trained)):
            raise WeightsError(f"{cause}, which could overflow the strategy's arithmetic")
        self._fold.add(checked)
        self._samples += checked.samples_count
        for name, extra in (checked.extras or {}).items():
            if name not in self._extras_sum:
                self._extras_sum[name] = np.zeros(extra.shape)
            for total, part in in_blocks(self._extras_sum[name], extra):
                total += np.multiply(part, weight, dtype=np.float64)
