"""What one task takes from the budget of a site's `privacy` rule."""

from __future__ import annotations

from contextvars import Context
from typing import Any

from flox.client.guard import task_names
from flox.client.operations.base import TaskInputs
from flox.client.policy.rules import Policy, SitePrivacy
from flox.core.dpsgd import DPSGD
from flox.core.errors import PolicyError
from flox.privacy.accounting import NoisySteps


class SiteSpending:
    """Under the level "endpoint" a release declares its noise, and under "record" the trainer does.

    Without a `privacy` rule, it does nothing.
    """

    def __init__(self, policy: Policy, line_id: str) -> None:
        self._rule, self._budget = policy.privacy, policy.budget()
        self._about: dict[str, Any] = {"id": line_id}
        self._is_masked = False
        self._told: dict[str, Any] | None = None

    def admit(self, noise: NoisySteps | None) -> None:
        if self._budget and noise:
            self._budget.check([noise])

    def prepare(self, inputs: TaskInputs, noise: NoisySteps | None) -> None:
        if not (self._rule and self._budget):
            return
        task = inputs.task
        task.is_private = True
        self._about |= task_names(inputs.request)
        self._is_masked = inputs.request.masking is not None
        if noise:
            self._budget.planned.append(noise)
            # Ordinary training can fail because of one row, so failing must not be a free question.
            task.on_data_loaded.append(lambda _: Context().run(self.charge))
        elif self._rule.level == "record" and "trainer" in inputs.objects:
            _require(inputs.record_privacy, self._rule)
            self._budget.check([])
            task.privacy_budgets.append(self._budget.plan)

    def charge(self) -> dict[str, Any]:
        """Put the task in the ledger, unless that is done. Return the entries for its result."""
        if not (self._rule and self._budget and self._budget.planned):
            return {}
        if self._told is None:
            # Only the settings: whether an update was clipped would tell of the data.
            epsilon = self._budget.charge(self._about, is_masked=self._is_masked)
            self._told = self._rule.settings() | {"epsilon": epsilon}
            self._told["privacy_level"] = self._told.pop("level")
        return {f"site_{name}": value for name, value in self._told.items() if value is not None}


def _require(dpsgd: DPSGD | None, rule: SitePrivacy) -> None:
    if dpsgd is None:
        cause = "at the level 'record', the trainer must be a TorchTrainer(privacy=DPSGD(...))"
    elif dpsgd.noise_multiplier < (rule.noise_multiplier or 0):
        cause = f"DPSGD's noise_multiplier must be at least {rule.noise_multiplier:g}"
    elif rule.clip_norm and dpsgd.clip_norm > rule.clip_norm:
        cause = f"DPSGD's clip_norm must be at most {rule.clip_norm:g}"
    else:
        return
    raise PolicyError("privacy", cause)
