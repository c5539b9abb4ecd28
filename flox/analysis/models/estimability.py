"""Why a model has no estimate: its features are constant or collinear, or they separate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flox.core.errors import StudyError
from flox.core.weights import Array

#: A column is collinear if the earlier ones leave less than this share of its sum of squares.
_COLLINEAR = 1e-12


class Wording(NamedTuple):
    """How a model's failures are told."""

    #: Of the coefficients.
    names: Sequence[str]
    #: What a feature without information is, such as "constant".
    constant: str
    #: What features do whose coefficients have no finite estimate.
    separation: str


def check_rank(information: Array, wording: Wording, has_constant: bool) -> None:
    """Name the first column that follows from the earlier ones, by Gaussian elimination."""
    spread = np.sqrt(np.maximum(np.diag(information), 0))
    spread[spread == 0] = 1
    scaled = information / spread / spread[:, None]
    left = scaled.copy()
    for place, name in enumerate(wording.names):
        if left[0, 0] < _COLLINEAR:
            parts = np.linalg.solve(scaled[:place, :place], scaled[:place, place])[has_constant:]
            if not (np.abs(parts) > np.sqrt(_COLLINEAR)).any():
                raise StudyError(f"the feature {name!r} is {wording.constant}. Leave it out")
            others = _listed(wording.names[has_constant:place], parts, 1e-5)
            raise StudyError(
                f"the features are collinear: {name!r} follows from {others}. Leave one of them out"
            )
        left = left[1:, 1:] - np.outer(left[0, 1:], left[0, 1:] / left[0, 0])


def separation_error(parts: Array, wording: Wording, has_constant: bool) -> StudyError:
    """`parts` are those of the scaled columns in the direction that has lost its information."""
    named = _listed(wording.names[has_constant:], parts[has_constant:])
    return StudyError(
        f"there is separation by {named}: {wording.separation}, wholly or so nearly that "
        "no coefficient can be estimated. Leave out the feature, or merge its categories"
    )


def _listed(names: Sequence[str], parts: Array, least: float = 0.2) -> str:
    """The names whose part is at least a share `least` of the greatest."""
    chosen = np.flatnonzero(np.abs(parts) >= least * np.abs(parts).max())
    listed = ", ".join(repr(names[place]) for place in chosen[:20])
    return listed + " and others" * (len(chosen) > 20)
