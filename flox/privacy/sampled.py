"""The epsilon of DP-SGD's steps, from Opacus."""

from __future__ import annotations

from flox.core.errors import MissingExtraError


def sampled_epsilon(history: list[tuple[float, float, int]], delta: float) -> float:
    """The epsilon of so many steps at each `(noise_multiplier, sample_rate, steps)`."""
    try:
        from opacus.accountants import PRVAccountant
    except ModuleNotFoundError as error:
        raise MissingExtraError("DPSGD", "dpsgd", error) from error

    accountant = PRVAccountant()
    accountant.history = history
    return float(accountant.get_epsilon(delta))
