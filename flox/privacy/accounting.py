"""Adding up what noisy releases cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from flox.core.errors import MissingExtraError


class NoisySteps(NamedTuple):
    """Uses of the Gaussian mechanism: a whole update with noise, or the steps of DP-SGD."""

    noise_multiplier: float
    steps: int = 1
    #: The chance of each row to be in a step's secret sample. None where nothing is sampled.
    sample_rate: float | None = None


@dataclass(frozen=True)
class PrivacyCost:
    """The noise in one Gaussian release, and the budget that all of them must stay within."""

    noise_multiplier: float
    delta: float
    max_epsilon: float | None

    def epsilon(self, releases: Mapping[float, int]) -> float:
        """The epsilon of so many releases at each noise multiplier.

        Sampling earns no credit, because the run records who was selected.
        """
        return epsilon_of((NoisySteps(*entry) for entry in releases.items()), self.delta)


def epsilon_of(spent: Iterable[NoisySteps], delta: float) -> float:
    """The epsilon of all the steps together. It is infinite if any of them had no noise."""
    totals: Counter[tuple[float, float | None]] = Counter()
    for noise_multiplier, steps, sample_rate in spent:
        totals[noise_multiplier, sample_rate] += steps
    merged = [NoisySteps(noise, steps, rate) for (noise, rate), steps in totals.items() if steps]
    if not merged:
        return 0.0
    if all(each.sample_rate is None for each in merged):
        return _renyi_epsilon(merged, delta)
    from flox.privacy.sampled import sampled_epsilon

    return sampled_epsilon([(noise, rate or 1.0, steps) for noise, steps, rate in merged], delta)


def _renyi_epsilon(spent: list[NoisySteps], delta: float) -> float:
    try:
        from dp_accounting import GaussianDpEvent, rdp
    except ModuleNotFoundError as error:
        raise MissingExtraError("Counting epsilon", "privacy", error) from error

    accountant = rdp.RdpAccountant()
    for each in spent:
        accountant.compose(GaussianDpEvent(each.noise_multiplier), each.steps)
    return float(accountant.get_epsilon(delta))
