"""What the encoding of a model's features needs to know of each column: its scale and its sort."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flox.analysis.base import Ask, Statistic
from flox.analysis.limits import Limits
from flox.analysis.rows import Rows
from flox.core.weights import Array
from flox.tables.table import Kind

#: Whole numbers with at most this many values are taken for classes, as the digits are.
FEW_VALUES = 10
#: Measurements are taken to repeat if this many equal pairs are to be expected among them.
_EXPECTED_PAIRS = 10
_SIGNS = ("missing", "fractions", "many", "repeats", "serial")
#: Rounding hides the order of summing, so the same rows in another order give the same scale.
_DIGITS = 9


class FeatureProfile(NamedTuple):
    kind: Kind
    has_missing: bool
    #: Whether it holds only whole numbers, and whether each site has few of them.
    is_whole: bool
    has_few_values: bool
    #: Whether its whole numbers lie close together and yet never repeat, as row numbers do.
    is_serial: bool
    centre: float
    #: The standard deviation. It is 0 if no site could show a spread.
    scale: float


@dataclass(frozen=True)
class FeatureSums(Statistic):
    """For each column, a few yes-or-no signs, and the sums of its differences from `centres`."""

    columns: Sequence[str]
    #: With them, the squares of the differences are summed too, and the signs are left out.
    centres: Sequence[float] | None = None

    def compute(self, rows: Rows) -> dict[str, Array]:
        sums = np.zeros((len(self.columns), 3))
        signs = np.zeros((len(self.columns), len(_SIGNS)), np.int32)
        for place, name in enumerate(self.columns):
            has_value = rows.has_value(name)
            signs[place, 0] = not has_value.all()
            count = int(has_value.sum())
            if rows.column(name).kind != "number" or count < rows.limits.min_cell_count:
                continue
            values = rows.numbers(name)[has_value]
            if not self.centres:
                signs[place, 1:] = _signs_of(values)
            values = _shown(values, rows.limits) - (self.centres[place] if self.centres else 0)
            if len(values):
                squares = np.square(values).mean() if self.centres else 0
                sums[place] = count, count * values.mean(), count * squares
        return {"sums": sums, "signs": signs}


def _signs_of(values: Array) -> list[bool]:
    if (values % 1).any():
        return [True, True, False, False]
    distinct = np.unique(values)
    repeats = len(distinct) < len(values)
    pairs = len(values) ** 2 / 2 / (distinct[-1] - distinct[0] + 1)
    return [False, len(distinct) > FEW_VALUES, repeats, not repeats and pairs > _EXPECTED_PAIRS]


def _shown(values: Array, limits: Limits) -> Array:
    """The values, or where their sums would expose a few rows, each common value once."""
    if not limits.moments_expose(values):
        return values
    distinct, counts = np.unique(values, return_counts=True)
    return np.asarray(distinct[counts >= limits.min_cell_count])


def profile_features(ask: Ask, columns: Sequence[str]) -> dict[str, FeatureProfile]:
    """It takes two passes, since squares about zero would lose a small spread of large values."""
    first = ask(FeatureSums(list(columns)))
    counts = np.maximum(first["sums"][:, 0], 1)
    centres = first["sums"][:, 1] / counts
    _, shifts, squares = ask(FeatureSums(list(columns), centres.tolist()))["sums"].T / counts
    scales = np.sqrt(np.maximum(squares - shifts**2, 0))
    profiles = {}
    for place, name in enumerate(columns):
        signs = dict(zip(_SIGNS, (first["signs"][place] > 0).tolist(), strict=True))
        centre, scale = _rounded(float(centres[place] + shifts[place]), float(scales[place]))
        profiles[name] = FeatureProfile(
            first.kind(name),
            has_missing=signs["missing"],
            is_whole=not signs["fractions"],
            has_few_values=not signs["many"],
            is_serial=signs["serial"] and not signs["repeats"] and not signs["fractions"],
            centre=centre,
            scale=scale,
        )
    return profiles


def _rounded(centre: float, scale: float) -> tuple[float, float]:
    if scale <= math.ulp(centre):
        return centre, 0.0
    decimals = _DIGITS - 1 - math.floor(math.log10(scale))
    return round(centre, decimals) + 0.0, round(scale, decimals)
