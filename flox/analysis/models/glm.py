"""Generalized linear models with their canonical links: linear, logistic and Poisson regression."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flox.analysis.base import Ask
from flox.analysis.models.design import PooledColumns, design_blocks, pool_columns
from flox.analysis.models.estimability import Wording
from flox.analysis.models.exposure import EffectiveRows
from flox.analysis.models.likelihood import Derivatives, Likelihood
from flox.analysis.models.newton import maximize
from flox.analysis.models.outcomes import EventValue, event_among, events_in, never_negative
from flox.analysis.rows import Rows
from flox.core.errors import StudyError
from flox.core.weights import Array

INTERCEPT = "Intercept"
#: With a greater factor, a rescaled score would be mostly rounding error.
_MOST_RESCALING = 1e8


class RowTerms(NamedTuple):
    """What some rows add to a likelihood."""

    loss: float
    residuals: Array
    variances: Array
    #: What else weighs the rows in the score.
    means: Sequence[Array] = ()


def _gaussian(predictor: Array, target: Array) -> RowTerms:
    residuals = target - predictor
    return RowTerms(residuals @ residuals / 2, residuals, np.ones(len(target)))


def _binomial(predictor: Array, is_event: Array) -> RowTerms:
    # Each chance is found apart, since one minus the other would round a small one to zero.
    odds = np.exp(np.clip(predictor, -700, 700))
    no = 1 / (1 + odds)
    yes = odds * no
    loss = -np.log(np.where(is_event, yes, no)).sum()
    return RowTerms(loss, np.where(is_event, no, -yes), yes * no, (yes, no))


def _poisson(predictor: Array, target: Array) -> RowTerms:
    means = np.exp(predictor)
    return RowTerms(means.sum() - target @ predictor, target - means, means)


FAMILIES: dict[str, Callable[[Array, Array], RowTerms]] = {
    "gaussian": _gaussian,
    "binomial": _binomial,
    "poisson": _poisson,
}


@dataclass(frozen=True, kw_only=True)
class GlmLikelihood(Likelihood):
    has_constant = True

    family: str
    target: str
    event_value: EventValue = None
    #: What is subtracted from a gaussian target.
    centre: float = 0

    @property
    def needs(self) -> Sequence[str]:
        return [self.target, *(feature["column"] for feature in self.features)]

    @property
    def is_quadratic(self) -> bool:
        return self.family == "gaussian"

    def improved(
        self, point: Array, found: Derivatives, basis: Array, weight: float
    ) -> tuple[Array, Derivatives]:
        """A Poisson model's intercept scales all means alike, so its best value follows at once."""
        intercept = np.linalg.solve(basis, np.eye(len(point))[0])
        fitted = found.information @ intercept
        total = fitted @ intercept
        if (
            self.family != "poisson"
            or not total / _MOST_RESCALING < weight < total * _MOST_RESCALING
        ):
            return point, found
        factor = weight / total
        loss = found.loss + weight - total - weight * math.log(factor)
        scaled = Derivatives(loss, found.score + (1 - factor) * fitted, factor * found.information)
        return np.append(point[0] + math.log(factor), point[1:]), scaled

    def _derivatives(self, rows: Rows, points: Array, basis: Array) -> list[Derivatives]:
        target, terms_of = self._checked_target(rows), FAMILIES[self.family]
        found = [
            Derivatives(0, 0 * basis[0], 0 * basis, [EffectiveRows(rows.limits) for _ in range(3)])
            for _ in points
        ]
        for span, block in design_blocks(rows, self.features, constant=True):
            directed = block if self.basis is None else basis.T @ block
            for sums, predictor in zip(found, points @ block, strict=True):
                terms = terms_of(predictor, target[span])
                weighted = directed * np.sqrt(terms.variances)
                sums.loss += terms.loss
                sums.score += directed @ terms.residuals
                sums.information += weighted @ weighted.T
                weights = terms.variances, *terms.means
                sums.weights = sums.weights[: len(weights)]
                for effective, each in zip(sums.weights, weights, strict=True):
                    effective.add(each)
        return found

    def _checked_target(self, rows: Rows) -> Array:
        if self.family == "binomial":
            target = events_in(rows, self.target, self.event_value)
            self._check(rows, [], {self.target: target})
            return target
        if self.family == "poisson":
            target = never_negative(rows, self.target, "counts")
        else:
            target = rows.numbers(self.target) - self.centre
        self._check(rows, [self.target], {})
        return target


class GlmFit(NamedTuple):
    names: list[str]
    coefficients: Array
    covariance: Array
    scale: float
    left_out: int
    event_value: EventValue


def fit_glm(
    ask: Ask,
    target: str,
    features: Sequence[str],
    family: str,
    categorical: Sequence[str],
    event_value: EventValue,
) -> GlmFit:
    coded = [*categorical, *[target] * (event_value is not None)]
    event = target if family == "binomial" else None
    columns = pool_columns(ask, [target, *features], coded, event)
    design, names = columns.design(features)
    mean, event_value = _target_mean(columns, target, family, event_value)
    names = [INTERCEPT, *names]
    rows, start = columns.sums.rows, np.zeros(len(names))
    if family == "binomial":
        start[0], variance = math.log(mean / (1 - mean)), mean * (1 - mean)
    else:
        start[0], variance = (math.log(mean), mean) if family == "poisson" else (0, 1)
    centre = mean if family == "gaussian" else 0
    model = GlmLikelihood(
        features=design, family=family, target=target, event_value=event_value, centre=centre
    )
    kinds = "zeros from its other counts" if family == "poisson" else "two values from each other"
    wording = Wording(names, "constant", f"it sets apart the target's {kinds}")
    found = maximize(ask, model, start, rows * variance, wording)
    scale = max(2 * found.loss, 0) / (rows - len(start)) if family == "gaussian" else 1.0
    uncentred = np.eye(len(start))
    uncentred[0, 1:] = [-each for feature in design for each in feature["centres"]]
    coefficients, root = uncentred @ found.coefficients, uncentred @ found.root
    coefficients[0] += centre
    covariance = scale * root @ root.T
    return GlmFit(names, coefficients, covariance, scale, columns.left_out, event_value)


def _target_mean(
    columns: PooledColumns, target: str, family: str, event_value: EventValue
) -> tuple[float, EventValue]:
    """The target's mean, and the value that counts as an event if it has categories."""
    if (levels := columns.levels[target]) is not None:
        if family != "binomial":
            raise StudyError(f"the target {target!r} of a {family} model must hold numbers")
        given = levels[-1] if event_value is None else event_value
        event_value = event_among(target, levels, given)
        return columns.share(target, event_value), event_value
    mean = columns.mean(target)
    if family == "binomial" and not 0 < mean < 1:
        raise StudyError(f"the target {target!r} has the same value in every row")
    if family == "poisson" and not mean > 0:
        raise StudyError(
            f"the target {target!r} of a poisson model must hold counts, which are never "
            "negative and not all zero"
        )
    return mean, None
