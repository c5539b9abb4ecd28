"""Cox regression with Efron's rule for ties. Each site is a stratum, so no time leaves it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flox.analysis.base import Ask
from flox.analysis.models.design import design_blocks, pool_columns, width_of
from flox.analysis.models.estimability import Wording
from flox.analysis.models.exposure import EffectiveRows
from flox.analysis.models.likelihood import Derivatives, Likelihood
from flox.analysis.models.newton import maximize
from flox.analysis.models.outcomes import EventValue, event_among, events_in, never_negative
from flox.analysis.rows import Rows
from flox.core.errors import StudyError
from flox.core.weights import Array

#: Hazards are held relative to exp of a multiple of this, so that even their squares are finite.
_SHIFT = 200


class RiskSets:
    """The rows that are at risk of some event, latest first.

    They are in groups, one for each time of an event. Its risk set is its own group and all before.
    """

    def __init__(self, durations: Array, is_event: Array) -> None:
        times, ties = np.unique(-durations[is_event], return_counts=True)
        groups = np.searchsorted(times, -durations)
        #: Their places among the site's rows.
        self.order = np.argsort(groups, kind="stable")[: np.count_nonzero(groups < len(times))]
        self.groups, self.is_event = groups[self.order], is_event[self.order]
        self.starts = np.searchsorted(self.groups, np.arange(len(times)))
        #: For each event: its group, and the share of the tied events that Efron's rule removes.
        self.of_event = self.groups[self.is_event]
        earlier = np.arange(len(self.of_event)) - (np.cumsum(ties) - ties)[self.of_event]
        self.removed = earlier / ties[self.of_event]

    def sums(self, values: Array, shifts: Array) -> tuple[Array, Array]:
        """The sums of the rows' values over each risk set, and over its events."""
        entering = np.add.reduceat(values, self.starts)
        return _running_sums(entering, shifts), np.add.reduceat(values * self.is_event, self.starts)

    def by_group(self, of_events: Array) -> Array:
        return np.bincount(self.of_event, of_events)


def _running_sums(values: Array, shifts: Array) -> Array:
    """Cumulative sums, where each value and each sum is in units of exp of its rising shift."""
    sums = np.empty_like(values)
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(shifts)) + 1), len(values)]):
        carried = sums[start - 1] * np.exp(shifts[start - 1] - shifts[start]) if start else 0
        sums[start:end] = carried + np.cumsum(values[start:end])
    return sums


@dataclass(frozen=True, kw_only=True)
class CoxLikelihood(Likelihood):
    has_constant = False

    duration: str
    event: str
    event_value: EventValue = None

    @property
    def needs(self) -> Sequence[str]:
        return [self.duration, self.event, *(feature["column"] for feature in self.features)]

    def _derivatives(self, rows: Rows, points: Array, basis: Array) -> list[Derivatives]:
        durations = never_negative(rows, self.duration, "durations")
        is_event = events_in(rows, self.event, self.event_value)
        self._check(rows, [], {self.event: is_event})
        if not is_event.any():
            return []
        # The sums hold nothing of the rows that were censored before the first event.
        choice = "at risk", self.duration, self.event, self.event_value
        self._check(rows.where(choice, lambda: durations >= durations[is_event].min()), [], {})
        sets = RiskSets(durations, is_event)
        matrix = np.empty((width_of(self.features), rows.count))
        for span, block in design_blocks(rows, self.features, constant=False):
            matrix[:, span] = block
        matrix = matrix[:, sets.order]
        # A stratum may be centred as it likes. In two steps, a constant becomes exactly zero.
        matrix -= matrix[:, :1].copy()
        matrix -= matrix.mean(axis=1, keepdims=True)
        predictors, matrix = points @ matrix, basis.T @ matrix
        return [_efron(sets, matrix, each, EffectiveRows(rows.limits)) for each in predictors]


def _efron(
    sets: RiskSets, matrix: Array, predictor: Array, effective: EffectiveRows
) -> Derivatives:
    greatest = np.maximum.accumulate(np.maximum.reduceat(predictor, sets.starts))
    shifts = np.round(greatest / _SHIFT) * _SHIFT
    shifted = predictor - shifts[sets.groups]
    hazards = np.exp(shifted)
    at_risk, tied = sets.sums(hazards, shifts)
    inverse = 1 / (at_risk[sets.of_event] - sets.removed * tied[sets.of_event])
    loss = -(shifted[sets.is_event] + np.log(inverse)).sum()

    # The events that the model expects of each row are its weight in score and information.
    baseline = _running_sums(sets.by_group(inverse)[::-1], -shifts[::-1])[::-1]
    spared = sets.by_group(sets.removed * inverse)[sets.groups] * sets.is_event
    expected = hazards * (baseline[sets.groups] - spared)
    effective.add(expected)
    information = (matrix * expected) @ matrix.T

    # Less, for each event, the outer product of its risk set's mean.
    at_risk, tied = np.stack([sets.sums(hazards * row, shifts) for row in matrix], axis=1)
    plain, mixed, squared = (sets.by_group(sets.removed**n * inverse**2) for n in range(3))
    information -= (at_risk * plain - tied * mixed) @ at_risk.T
    information -= (tied * squared - at_risk * mixed) @ tied.T
    return Derivatives(loss, matrix @ (sets.is_event - expected), information, [effective])


class CoxFit(NamedTuple):
    names: list[str]
    coefficients: Array
    covariance: Array
    events: int
    left_out: int


def fit_cox(
    ask: Ask,
    duration: str,
    event: str,
    features: Sequence[str],
    categorical: Sequence[str],
    event_value: EventValue,
) -> CoxFit:
    coded = [*categorical, *[event] * (event_value is not None)]
    columns = pool_columns(ask, [event, *features], coded, event, [duration])
    design, names = columns.design(features)
    if (levels := columns.levels[event]) is None:
        share = columns.mean(event)
    else:
        share = columns.share(event, event_among(event, levels, event_value, least=1))
    if not share:
        raise StudyError(f"the column {event!r} has no event at any site")
    events = share * columns.sums.rows
    model = CoxLikelihood(features=design, duration=duration, event=event, event_value=event_value)
    wording = Wording(
        names,
        "constant within each site that has events, and each site has a baseline hazard of its own",
        "it decides which of the rows at risk has the next event",
    )
    found = maximize(ask, model, np.zeros(len(names)), events, wording)
    covariance = found.root @ found.root.T
    return CoxFit(names, found.coefficients, covariance, round(events), columns.left_out)
