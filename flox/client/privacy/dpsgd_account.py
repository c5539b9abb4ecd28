"""The account of a trainer's DP-SGD: a ledger for each endpoint in a run and its forks."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from flox.client.context import TaskContext
from flox.client.folders import plain_name, state_roots
from flox.client.privacy.budget import EndpointBudget
from flox.client.privacy.ledger import EndpointLedger
from flox.core.dpsgd import DPSGD
from flox.core.errors import PolicyError
from flox.core.messages import Request
from flox.core.state_versions import DISCARD_KEY, LEDGERS_FOLDER, endpoint_folder, first_run_id


class DPSGDError(PolicyError):
    """The trainer's own privacy settings refuse a task."""

    def __str__(self) -> str:
        return "refused by the trainer's DPSGD ({}): {}".format(*self.args)


class DPSGDAccount:
    """Charges the steps that one task announces. Unlike endpoint state, no resume rewinds that."""

    def __init__(self, dpsgd: DPSGD, request: Request, task: TaskContext) -> None:
        self._dpsgd, self._task, self._is_masked = dpsgd, task, request.masking is not None
        ledger = EndpointLedger(_ledger_path(request))
        self._budget = EndpointBudget(ledger, "record", dpsgd.delta, dpsgd.max_epsilon, DPSGDError)
        task.privacy_budgets.append(self._budget.plan)

    def check(self, *, must_have_trained: bool) -> None:
        """Raise unless the task's work can be charged. Call it before the state is saved."""
        if not self._budget.planned:
            if must_have_trained:
                raise DPSGDError("privacy", "this update did not come from the trainer's `fit`")
            return
        # The run knows its endpoint's state, so this shows a ledger that has been lost.
        known = self._task.stored.parts["privacy"]
        charges = len(self._budget.ledger.charges())
        if charges < known.get("charges", 0):
            raise DPSGDError(
                "ledger",
                f"the ledger has {charges} of this run's {known['charges']} charges. Restore the "
                f"folder {LEDGERS_FOLDER!r} beside the endpoint's state, or add `{DISCARD_KEY}` to "
                "its config to go on with an epsilon that leaves the others out",
            )
        known["charges"] = np.array(charges + 1)

    def charge(self, about: dict[str, Any]) -> dict[str, Any]:
        """Return the entries for the task's result."""
        if not self._budget.planned:
            return {}
        return {
            "epsilon": self._budget.charge(about, is_masked=self._is_masked),
            "delta": self._dpsgd.delta,
            "dpsgd_clip_norm": self._dpsgd.clip_norm,
            "dpsgd_noise_multiplier": self._dpsgd.noise_multiplier,
        }


def _ledger_path(request: Request) -> Path:
    run = plain_name(first_run_id(request.run_id))
    name = Path(LEDGERS_FOLDER, run, f"{endpoint_folder(request.config['endpoint'])}.jsonl")
    places = [root / name for root in state_roots(request.state_dir, request.run_dir)]
    return next(filter(os.path.exists, places), places[0])
