"""What `PrivateMean` asks of a run: a budget, and no way for an update around the noise."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from flox.aggregation.base import LearningSelector, Selector
from flox.aggregation.private_mean import PrivateMean, epsilon_of
from flox.controller.schedules.base import Schedule
from flox.core.errors import SettingsError, warn
from flox.core.trainer import overrides
from flox.runs.ledger import Ledger
from flox.strategies.fedavg import FedAvg


class PrivacyBudget:
    def __init__(self, mean: PrivateMean, folder: Path, rounds_done: int) -> None:
        self._mean = mean
        self._ledger = Ledger(folder, rounds_done=rounds_done)

    def allows(self, round_number: int) -> bool:
        """Whether that round may be played. If not, the user is warned."""
        mean = self._mean
        if mean.max_epsilon is None:
            return True
        releases = self._ledger.releases + Counter([mean.noise_multiplier])
        if (epsilon := epsilon_of(releases.items(), mean.delta)) > mean.max_epsilon:
            spent = epsilon_of(self._ledger.releases.items(), mean.delta)
            warn(
                f"the run stops before round {round_number}, which would raise epsilon from "
                f"{spent:.4g} to {epsilon:.4g}: max_epsilon is {mean.max_epsilon:g}"
            )
        return epsilon <= mean.max_epsilon

    def charge(self) -> float:
        """Record a release, before anyone sees the model. Return the epsilon of all so far."""
        self._ledger.charge(float(self._mean.noise_multiplier))
        return epsilon_of(self._ledger.releases.items(), self._mean.delta)


def check_private(
    mean: PrivateMean,
    strategy: FedAvg,
    selector: Selector | None,
    schedule: Schedule,
    *,
    has_shares: bool,
) -> None:
    name = type(strategy).__name__
    leaks = {
        f"{name}, which reads each update": overrides(strategy, FedAvg, "observe"),
        f"{name}, which scales by the endpoints' steps": strategy.normalizes_steps,
        "balance, which scales by the endpoints' steps": schedule.balance,
        "Asynchronous, in which an endpoint may count many times": schedule.buffer_size,
        "tasks_per_endpoint, with which an endpoint counts many times": has_shares,
        f"{type(selector).__name__}, which chooses by what endpoints report": isinstance(
            selector, LearningSelector
        ),
    }
    for leak, is_open in leaks.items():
        if is_open:
            raise SettingsError(f"PrivateMean cannot be used with {leak}: epsilon would not hold")
    first = epsilon_of([(mean.noise_multiplier, 1)], mean.delta)
    if mean.max_epsilon is not None and first > mean.max_epsilon:
        raise SettingsError(
            f"max_epsilon is {mean.max_epsilon:g}, but one round already costs {first:.4g}. "
            "Raise it, or noise_multiplier"
        )
