"""Newton's method on the sum of the sites' likelihoods, in few exchanges.

Far from the optimum, one exchange tries several lengths of a step. Each brings its derivatives,
so the next step starts from the best of them at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flox.analysis.base import Ask
from flox.analysis.models.likelihood import Derivatives, Likelihood
from flox.core.errors import StudyError
from flox.core.weights import Array

MAX_STEPS = 40
#: The size of a step is the root mean square of its change to the linear predictor. Standard
#: errors are taken before the last step, and are off by about its size.
_TOLERANCE = 2e-10
#: Steps below this size that no longer shrink are rounding errors.
_ROUNDING = 1e-7
#: Steps above this size, or above this share of the one before, are tried at several lengths.
_FAR, _SLOW = 0.1, 0.25
_LENGTHS = 2.0 ** np.arange(-5, 1)
#: The longest try is so many Newton steps, and has at most this size or so many times the model's.
_MOST_STEPS, _MOST_SIZE = 4, 8
#: A column is collinear if the earlier ones leave less than this share of its sum of squares.
_COLLINEAR = 1e-12
#: The likelihood has no maximum once a direction has only this share of its first information.
_SEPARATED = 1e-10
#: If sites go on withholding their sums, it is for separation where some direction has less than
#: the first of these shares, and all have less than the second.
_NEARLY_SEPARATED = 0.05, 0.7
#: The search ends once the sites have withheld the full step so many times in a row.
_MOST_WITHHELD = 4


class Estimate(NamedTuple):
    coefficients: Array
    #: Its product with its own transpose is the inverse of the information.
    root: Array
    loss: float


class Wording(NamedTuple):
    """How a model's failures are told."""

    #: Of the coefficients.
    names: Sequence[str]
    #: What a feature without information is, such as "constant".
    constant: str
    #: What features do whose coefficients have no finite estimate.
    separation: str


def maximize(
    ask: Ask, model: Likelihood, start: Array, weight: float, wording: Wording
) -> Estimate:
    """The coefficients with the greatest likelihood.

    At `start` no feature has an effect, and the rows have the total `weight`.
    """
    (here,) = _evaluate(ask, replace(model, must_answer=True), [start], None)
    assert here
    _check_rank(here.information, wording, model.has_constant)
    spread, first = np.sqrt(np.diag(here.information)), _inverse_root(here.information)
    to_first = first.T @ here.information
    # A linear model's predictor has the unit of its target, whose variance the loss gives.
    unit = np.sqrt(2 * here.loss if model.is_quadratic and here.loss else weight)

    def size_of(change: Array) -> float:
        return float(np.linalg.norm(to_first @ change) / unit)

    def check_separation(least_share: float, most_share: float = np.inf) -> None:
        directions, growths, _ = np.linalg.svd(to_first @ basis)
        if growths[0] ** -2 < least_share and growths[-1] ** -2 < most_share:
            parts = (first @ directions[:, 0] * spread)[model.has_constant :]
            named = _listed(wording.names[model.has_constant :], parts)
            raise StudyError(
                f"there is separation by {named}: {wording.separation}, wholly or so nearly that "
                "no coefficient can be estimated. Leave out the feature, or merge its categories"
            )

    point, basis, last_size, longest, withheld = start, np.eye(len(start)), np.inf, np.inf, 0
    for _ in range(MAX_STEPS):
        if here:
            root = _inverse_root(here.information)
            basis, score, loss = basis @ root, root.T @ here.score, here.loss
            check_separation(_SEPARATED)
            step, longest = basis @ score, np.inf
            size = size_of(step)
            if point is not start and (size < _TOLERANCE or _SLOW * last_size < size < _ROUNDING):
                return Estimate(point + step, basis, loss - score @ score / 2)
            is_far = not model.is_quadratic and size > min(_FAR, _SLOW * last_size)
            last_size = size
        lengths = np.ones(1)
        if is_far or not here:
            most_size = max(_MOST_SIZE, _MOST_STEPS * size_of(point - start))
            lengths = _LENGTHS * min(_MOST_STEPS, most_size / max(size, _TOLERANCE), longest)
        points = [point + length * step for length in lengths]
        found = _evaluate(ask, model, points, basis)
        refused = [points[n] for n, each in enumerate(found) if not each and lengths[n] <= 1]
        withheld = withheld + 1 if refused else 0
        if withheld == _MOST_WITHHELD:
            check_separation(*_NEARLY_SEPARATED)
            _evaluate(ask, replace(model, must_answer=True), refused[:1], basis)
        for number, each in enumerate(found):
            if each and is_far:
                points[number], found[number] = model.improved(points[number], each, basis, weight)
        best = _best(found, score, loss)
        here, point = (None, point) if best is None else (found[best], points[best])
        longest = lengths[0] / 2
    raise StudyError(
        f"the fit did not converge in {MAX_STEPS} steps. Look for features with extreme values, "
        "or that are almost collinear"
    )


def _evaluate(
    ask: Ask, model: Likelihood, points: Sequence[Array], basis: Array | None
) -> list[Derivatives | None]:
    """The pooled derivatives at each point, or None where a site withholds its part."""
    directions = None if basis is None else basis.tolist()
    sums = ask(replace(model, points=[point.tolist() for point in points], basis=directions))
    parts = zip(sums["withheld"], sums["loss"], sums["score"], sums["information"], strict=True)
    return [None if is_withheld else Derivatives(*found) for is_withheld, *found in parts]


def _best(found: Sequence[Derivatives | None], direction: Array, loss: float) -> int | None:
    """The best of the tries along a step, if any is better than its start, which has `loss`.

    The loss is convex, so it falls as long as its slope does. Slopes are the more precise.
    """
    best = None
    for number, each in enumerate(found):
        if each is None:
            continue
        slope = each.score @ direction
        if slope < 0:
            is_level = -slope < 0.01 * (direction @ direction)
            return number if each.loss <= loss or (is_level and len(found) == 1) else best
        best, loss = number, each.loss
    return best


def _inverse_root(information: Array) -> Array:
    """A matrix `root` for which `root.T @ information @ root` is the identity."""
    spread = np.sqrt(np.maximum(np.diag(information), np.finfo(float).eps ** 8))
    values, vectors = np.linalg.eigh(information / spread / spread[:, None])
    # Under separation, rounding may leave a direction with no information at all.
    return np.asarray(vectors / np.sqrt(np.maximum(values, np.finfo(float).eps)) / spread[:, None])


def _check_rank(information: Array, wording: Wording, has_constant: bool) -> None:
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


def _listed(names: Sequence[str], parts: Array, least: float = 0.2) -> str:
    """The names whose part is at least a share `least` of the greatest."""
    chosen = np.flatnonzero(np.abs(parts) >= least * np.abs(parts).max())
    listed = ", ".join(repr(names[place]) for place in chosen[:20])
    return listed + " and others" * (len(chosen) > 20)
