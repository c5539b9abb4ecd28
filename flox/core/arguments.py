"""Checks for the arguments that users give, with errors that name the setting."""

from __future__ import annotations

import math
import sys
from numbers import Real
from typing import Any, TypeGuard

from flox.core.errors import SettingsError


def whole_number(name: str, value: Any, *, minimum: int = 1, limit: float = math.inf) -> int:
    """`value` as an int. `1e3` counts as whole; `True` does not."""
    if _is_number(value) and value % 1 == 0 and value >= minimum:
        if value > limit:
            raise SettingsError(f"{name} is {_told(value)}, which is past the limit of {limit:,}")
        return int(value)
    raise SettingsError(f"{name} must be a whole number of at least {minimum}, not {_told(value)}")


def real_number(
    name: str,
    value: Any,
    *,
    minimum: float = -math.inf,
    above: float = -math.inf,
    below: float = math.inf,
) -> float:
    """`value` as a finite float within the bounds."""
    if _is_number(value) and value >= minimum and above < value < below:
        return float(value)
    bounds = {"of at least": minimum, "above": above, "below": below}
    told = " and".join(f" {words} {at:g}" for words, at in bounds.items() if math.isfinite(at))
    raise SettingsError(f"{name} must be a number{told}, not {_told(value)}")


def boolean(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise SettingsError(f"{name} must be true or false, not {_told(value)}")


def check_kind(name: str, value: object, kind: Any, wanted: str, *, optional: bool = True) -> None:
    """Raise unless `value` is an instance of `kind`, which `wanted` puts into words."""
    if isinstance(value, type):
        raise SettingsError(f"{name} must be an instance, not a class: write {value.__name__}(...)")
    if not isinstance(value, kind) and not (optional and value is None):
        raise SettingsError(f"{name} must be {wanted}, not {value!r:.80}")


def is_finite_number(value: object) -> TypeGuard[float]:
    """Whether a value, such as one from an endpoint's JSON, is a finite number."""
    return isinstance(value, (int, float)) and abs(value) <= sys.float_info.max


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and bool(-math.inf < value < math.inf)


def _told(value: object) -> str:
    if isinstance(value, int) and abs(value) >= 10**80:  # Python may refuse to print it.
        return "a number of over 80 digits"
    return f"the text {value!r:.80}" if isinstance(value, str) else f"{value!r:.80}"
