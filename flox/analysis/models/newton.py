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
from flox.analysis.models.estimability import Wording, check_rank, separation_error
from flox.analysis.models.likelihood import Derivatives, Likelihood
from flox.core.errors import StudyError
from flox.core.weights import Array

MAX_STEPS = 40


class Estimate(NamedTuple):
    coefficients: Array
    #: Its product with its own transpose is the inverse of the information.
    root: Array
    loss: float


class _Step(NamedTuple):
    """A full Newton step from a point."""

    point: Array
    loss: float
    #: Directions in which the information at the point is the identity, and the score in them.
    basis: Array
    score: Array

    @property
    def change(self) -> Array:
        return self.basis @ self.score


def maximize(
    ask: Ask, model: Likelihood, start: Array, weight: float, wording: Wording
) -> Estimate:
    """The coefficients with the greatest likelihood.

    At `start` no feature has an effect, and the rows have the total `weight`.
    """
    (at_start,) = _evaluate(ask, replace(model, must_answer=True), [start], None)
    assert at_start
    check_rank(at_start.information, wording, model.has_constant)
    null = _NullModel(model, start, at_start, weight, wording)
    search = _LineSearch(ask, model, null)
    step, last_size = _step_from(start, at_start, np.eye(len(start))), np.inf
    while True:
        null.check_separation(step.basis)
        size = null.size_of(step.change)
        if search.exchanges and _has_converged(size, last_size):
            loss = step.loss - step.score @ step.score / 2
            return Estimate(step.point + step.change, step.basis, loss)
        point, found = search.along(step, not model.is_quadratic and _is_far(size, last_size))
        step, last_size = _step_from(point, found, step.basis), size


def _step_from(point: Array, found: Derivatives, basis: Array) -> _Step:
    """`found` has the derivatives at the point, in the directions of `basis`."""
    root = _inverse_root(found.information)
    return _Step(point, found.loss, basis @ root, root.T @ found.score)


#: Standard errors are taken before the last step, and are off by about its size.
_TOLERANCE = 2e-10
#: Steps below this size that shrink slowly are rounding errors.
_ROUNDING = 1e-7
#: A step shrinks slowly if it has more than this share of the size of the one before.
_SLOW = 0.25
#: Above this size, the full step may be far from the best one.
_FAR = 0.1


def _has_converged(size: float, last_size: float) -> bool:
    return size < _TOLERANCE or _SLOW * last_size < size < _ROUNDING


def _is_far(size: float, last_size: float) -> bool:
    return size > min(_FAR, _SLOW * last_size)


class _NullModel:
    """The model in which no feature has an effect. Its information is the scale for later steps."""

    #: The likelihood has no maximum once a direction has only this share of that information.
    _SEPARATED = 1e-10
    #: If sites go on withholding their sums, it is for separation where some direction has less
    #: than the first of these shares, and all have less than the second.
    _NEARLY_SEPARATED = 0.05, 0.7

    def __init__(
        self, model: Likelihood, point: Array, found: Derivatives, weight: float, wording: Wording
    ) -> None:
        self.point, self.weight = point, weight
        self._wording, self._has_constant = wording, model.has_constant
        self._spread = np.sqrt(np.diag(found.information))
        self._basis = _inverse_root(found.information)
        self._to_basis = self._basis.T @ found.information
        # A linear model's predictor has the unit of its target, whose variance the loss gives.
        self._unit = np.sqrt(2 * found.loss if model.is_quadratic and found.loss else weight)

    def size_of(self, change: Array) -> float:
        """The root mean square of what a change of coefficients does to the linear predictor."""
        return float(np.linalg.norm(self._to_basis @ change) / self._unit)

    def check_separation(self, basis: Array, *, is_withheld: bool = False) -> None:
        """Raise if too little information is left at the step that has this `basis`."""
        least, most = self._NEARLY_SEPARATED if is_withheld else (self._SEPARATED, np.inf)
        directions, growths, _ = np.linalg.svd(self._to_basis @ basis)
        if growths[0] ** -2 < least and growths[-1] ** -2 < most:
            parts = self._basis @ directions[:, 0] * self._spread
            raise separation_error(parts, self._wording, self._has_constant)


class _LineSearch:
    """Finds how far to go along each step of one fit, and ends a fit that gets nowhere."""

    #: The tries of one exchange, as shares of the longest.
    _SHARES = 2.0 ** np.arange(-5, 1)
    #: The longest is so many full steps, and has at most this size or so many times the model's.
    _MOST_STEPS, _MOST_SIZE = 4, 8
    #: The fit ends once the sites have withheld a full or shorter step so many times in a row.
    _MOST_WITHHELD = 4

    def __init__(self, ask: Ask, model: Likelihood, null: _NullModel) -> None:
        self._ask, self._model, self._null = ask, model, null
        self.exchanges = self._withheld = 0

    def along(self, step: _Step, is_far: bool) -> tuple[Array, Derivatives]:
        """A better point in the step's direction, with its derivatives in the step's basis."""
        lengths = self._lengths(step, np.inf) if is_far else np.ones(1)
        while True:
            points, found = self._try(step, lengths)
            for n, each in enumerate(found):
                if each and is_far:
                    points[n], found[n] = self._model.improved(
                        points[n], each, step.basis, self._null.weight
                    )
            best = _best(found, step.score, step.loss)
            if best is not None and (at_best := found[best]):
                return points[best], at_best
            lengths = self._lengths(step, lengths[0] / 2)

    def _lengths(self, step: _Step, longest: float) -> Array:
        """The lengths to try in one exchange, in full steps."""
        size = max(self._null.size_of(step.change), _TOLERANCE)
        model_size = self._null.size_of(step.point - self._null.point)
        most_size = max(self._MOST_SIZE, self._MOST_STEPS * model_size)
        return self._SHARES * min(self._MOST_STEPS, most_size / size, longest)

    def _try(self, step: _Step, lengths: Array) -> tuple[list[Array], list[Derivatives | None]]:
        points = [step.point + length * step.change for length in lengths]
        found = _evaluate(self._ask, self._model, points, step.basis)
        self.exchanges += 1
        refused = [points[n] for n, each in enumerate(found) if not each and lengths[n] <= 1]
        self._withheld = self._withheld + 1 if refused else 0
        if self._withheld == self._MOST_WITHHELD:
            self._null.check_separation(step.basis, is_withheld=True)
            # The sites that withheld it now fail, and so are named.
            _evaluate(self._ask, replace(self._model, must_answer=True), refused[:1], step.basis)
        if self.exchanges == MAX_STEPS:
            raise StudyError(
                f"the fit did not converge in {MAX_STEPS} steps. Look for features with extreme "
                "values, or that are almost collinear"
            )
        return points, found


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
