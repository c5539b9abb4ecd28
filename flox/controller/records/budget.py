"""The privacy that a run may still spend."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from flox.core.errors import warn
from flox.privacy.accounting import PrivacyCost
from flox.runs.cells import Row
from flox.runs.ledger import Ledger


class PrivacyBudget:
    """Charges each round's `cost` to the run's ledger. With no cost, there is no ledger."""

    def __init__(self, cost: PrivacyCost | None, folder: Path, rounds_done: int) -> None:
        self._cost = cost
        if cost:
            self._ledger = Ledger(folder, rounds_done=rounds_done)

    def allows(self, round_number: int) -> bool:
        """Whether that round may run. If not, the user is warned."""
        cost = self._cost
        if cost is None or cost.max_epsilon is None:
            return True
        spent = self._ledger.releases
        if (epsilon := cost.epsilon(spent + Counter([cost.noise_multiplier]))) > cost.max_epsilon:
            warn(
                f"the run stops before round {round_number}, which would raise epsilon from "
                f"{cost.epsilon(spent):.4g} to {epsilon:.4g}: max_epsilon is {cost.max_epsilon:g}"
            )
        return epsilon <= cost.max_epsilon

    def charge(self) -> Row:
        """Record a release, before anyone sees the model. Return the round's `epsilon` column."""
        if self._cost is None:
            return {}
        self._ledger.charge(self._cost.noise_multiplier)
        return {"epsilon": self._cost.epsilon(self._ledger.releases)}
