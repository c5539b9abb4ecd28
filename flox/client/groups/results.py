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
from flox.core.weights import Weights, as_section, trained_tensors, with_extras
from flox.strategies.fedavg import FedAvg
from flox.strategies.overflow import OverflowCheck
from flox.transfer.encoded import EncodedWeights


class GroupResult:
    """The members' replies, each with any arrays of its own, for the controller to check."""

    def __init__(self) -> None:
        self._replies: list[list[Reply]] = []
        self._extras: Weights = {}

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

    def output(self) -> Output:
        return Output({}, with_extras({}, self._extras | {REPLIES: pack_replies(self._replies)}))

    def _take(self, number: int, result: dict[str, Any], update: EncodedWeights | None) -> None:
        if update:
            with update.file() as file:
                self._extras[f"{OWN_ARRAYS}/{number}"] = np.frombuffer(file.read(), np.uint8)


class GroupSum(GroupResult):
    """The members' replies, and the mean of the updates that pass the controller's checks."""

    def __init__(
        self, operations: Sequence[Operation[Update]], model: Weights, terms: SumTerms
    ) -> None:
        super().__init__()
        self._operations = operations
        self._model = model
        self._terms = terms
        self._fold = mean_fold(model)
        self._samples = 0
        self._trained = {} if terms.buffers is None else trained_tensors(model, set(terms.buffers))
        self._overflow = OverflowCheck(FedAvg(), self._trained)

    def output(self) -> Output:
        mean = self._fold.partial_mean() if self._samples else PartialMean({}, 0)
        extras = as_section(REMAINDERS, mean.remainders) | {REPLIES: pack_replies(self._replies)}
        return Output({"samples_count": self._samples}, with_extras(mean.weights, extras))

    def _take(self, number: int, result: dict[str, Any], update: EncodedWeights | None) -> None:
        if update is None:
            raise WeightsError("the result came without weights")
        checked = self._operations[number].accept(result, update.open(), self._model)
        checked.extras = None  # No strategy that reads them is used with groups.
        # Once it is in the sum, the controller could only reject the whole group.
        if self._trained and (cause := self._overflow.huge_part(checked, self._trained)):
            raise WeightsError(f"{cause}, which could overflow the strategy's arithmetic")
        checked.samples_count = min(checked.samples_count, self._terms.most_samples[number])
        self._fold.add(checked)
        self._samples += checked.samples_count
