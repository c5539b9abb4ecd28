"""Adding up what noisy releases cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from flox.core.errors import MissingExtraError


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
        try:
            from dp_accounting import GaussianDpEvent, rdp
        except ModuleNotFoundError as error:
            raise MissingExtraError("PrivateMean", "privacy", error) from error

        accountant = rdp.RdpAccountant()
        for noise_multiplier, count in releases.items():
            accountant.compose(GaussianDpEvent(noise_multiplier), count)
        return float(accountant.get_epsilon(self.delta))
