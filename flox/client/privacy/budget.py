"""Holding an endpoint's releases within a limit on epsilon."""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias

from flox.client.privacy.ledger import Charge, EndpointLedger, LedgerError
from flox.core.errors import MissingExtraError, PolicyError
from flox.privacy.accounting import NoisySteps, epsilon_of

#: What the noise hides: an endpoint's whole update, or one row.
Level: TypeAlias = Literal["endpoint", "record"]


@dataclass
class EndpointBudget:
    """A ledger with its limit, and what one task is about to add to it."""

    ledger: EndpointLedger
    level: Level
    delta: float
    max_epsilon: float | None
    #: Makes the error from the name of a setting and a cause.
    refusal: Callable[[str, str], PolicyError] = PolicyError
    planned: list[NoisySteps] = field(default_factory=list)

    def epsilon(self, charges: Iterable[Charge], more: Iterable[NoisySteps] = ()) -> float:
        """The epsilon at this budget's level, also of what was released under the other."""
        noise = [*(steps for charge in charges for steps in charge.noise), *more]
        if self.level == "record":
            # As sampled steps, so that one accountant counts all, and epsilon never falls.
            steps = (
                each if each.sample_rate else for_one_row(each)._replace(sample_rate=1.0)
                for each in noise
            )
            return epsilon_of(steps, self.delta)
        if any(steps.sample_rate is not None for steps in noise):
            return math.inf  # DP-SGD hides each row, but not what all of them have in common.
        return epsilon_of(noise, self.delta)

    def check(self, noise: Sequence[NoisySteps]) -> None:
        """Raise if the noise could not be charged now, so that no work is done in vain."""
        self._add([], {}, partial(self._approve, noise))

    def plan(self, steps: NoisySteps) -> None:
        self.planned.append(steps)
        # In a context of its own, so that the ledger does not pass for a file of the task's.
        Context().run(self.check, self.planned)

    def charge(self, about: dict[str, Any], *, is_masked: bool = False) -> float | None:
        """Put what was planned in the ledger. Return the epsilon so far, if it can be counted."""
        self._add(self.planned, about, partial(self._approve, self.planned))
        epsilon = self.spent()
        if epsilon and is_masked and self.level == "record":  # All its digits would give the rows.
            return float(decimal.Context(2, decimal.ROUND_CEILING).create_decimal(epsilon))
        return epsilon

    def spent(self) -> float | None:
        try:
            return (
                epsilon if math.isfinite(epsilon := self.epsilon(self.ledger.charges())) else None
            )
        except (LedgerError, MissingExtraError):
            return None

    def _add(
        self,
        noise: Sequence[NoisySteps],
        about: dict[str, Any],
        approve: Callable[[list[Charge]], None],
    ) -> None:
        try:
            self.ledger.add(noise, about, approve)
        except LedgerError as error:
            raise self.refusal("ledger", str(error)) from None
        except MissingExtraError as error:
            raise self.refusal("max_epsilon", str(error)) from None

    def _approve(self, noise: Sequence[NoisySteps], charges: list[Charge]) -> None:
        if self.max_epsilon is None or (after := self.epsilon(charges, noise)) <= self.max_epsilon:
            return
        if math.isinf(before := self.epsilon(charges)):
            cause = f"the ledger has updates that had no noise at the level {self.level!r}"
        else:
            cause = f"this task would raise epsilon from {before:.4g} to {after:.4g}"
        state = "is spent" if charges else "is too small for one task"
        raise self.refusal(
            "max_epsilon",
            f"the privacy budget {state}: {cause}, and max_epsilon is {self.max_epsilon:g}",
        )


def for_one_row(update: NoisySteps) -> NoisySteps:
    """One row can turn a clipped update around, which moves it by twice the clipping norm."""
    return update._replace(noise_multiplier=update.noise_multiplier / 2)
