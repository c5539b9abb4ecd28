"""What one task takes from the budget of a site's `privacy` rule."""

from __future__ import annotations

from typing import Any

from flox.client.operations.base import TaskInputs
from flox.client.policy.rules import Policy, SitePrivacy
from flox.core.dpsgd import DPSGD
from flox.core.errors import PolicyError
from flox.privacy.accounting import NoisySteps


class SiteSpending:
    """Under the level "endpoint" a release declares its noise, and under "record" the trainer does.

    Without a `privacy` rule, it does nothing.
    """

    def __init__(self, policy: Policy) -> None:
        self._rule, self._budget = policy.privacy, policy.budget()

    def admit(self, noise: NoisySteps | None) -> None:
        if self._budget and noise:
            self._budget.check([noise])

    def prepare(self, inputs: TaskInputs) -> None:
        if (
            self._rule
            and self._budget
            and self._rule.level == "record"
            and "trainer" in inputs.objects
        ):
            _require(inputs.record_privacy, self._rule)
            self._budget.check([])
            inputs.task.privacy_budgets.append(self._budget.plan)

    def plan(self, noise: NoisySteps | None) -> None:
        if self._budget and noise:
            self._budget.planned.append(noise)

    def charge(self, about: dict[str, Any]) -> dict[str, Any]:
        """Put the task in the ledger. Return the entries for its result."""
        if not (self._rule and self._budget and self._budget.planned):
            return {}
        # Only the settings: whether an update was clipped would tell of the data.
        told = self._rule.settings() | {"epsilon": self._budget.charge(about)}
        told["privacy_level"] = told.pop("level")
        return {f"site_{name}": value for name, value in told.items() if value is not None}


def _require(dpsgd: DPSGD | None, rule: SitePrivacy) -> None:
    if dpsgd is None:
        cause = (
            "it is at the level 'record', so the trainer must be a TorchTrainer(privacy=DPSGD(...))"
        )
    elif dpsgd.noise_multiplier < (rule.noise_multiplier or 0):
        cause = f"DPSGD's noise_multiplier must be at least {rule.noise_multiplier:g}"
    elif rule.clip_norm and dpsgd.clip_norm > rule.clip_norm:
        cause = f"DPSGD's clip_norm must be at most {rule.clip_norm:g}"
    else:
        return
    raise PolicyError("privacy", cause)
