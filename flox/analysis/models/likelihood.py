"""A site's part of a model's likelihood and its derivatives, at several sets of coefficients."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from flox.analysis.base import Statistic
from flox.analysis.models.design import Feature, width_of
from flox.analysis.models.exposure import EffectiveRows, check_columns, check_size, refusal
from flox.analysis.rows import Rows
from flox.core.errors import ProtocolError, TableError
from flox.core.weights import Array

MAX_POINTS = 8


@dataclass
class Derivatives:
    """At one point: the negative log likelihood, less a constant, with score and information."""

    loss: float
    score: Array
    information: Array
    #: One for each way in which the sums weigh the rows.
    weights: Sequence[EffectiveRows] = ()

    @property
    def are_finite(self) -> bool:
        return all(np.isfinite(part).all() for part in (self.loss, self.score, self.information))


@dataclass(frozen=True, kw_only=True)
class Likelihood(Statistic):
    """`Derivatives` at each point. Where they would rest on a few rows, they are withheld."""

    has_constant: ClassVar[bool]

    features: Sequence[Feature]
    #: Each is a set of coefficients of the centred features.
    points: Sequence[Sequence[float]] = ()
    #: Its columns are the directions of the derivatives. A good choice keeps them precise.
    basis: Sequence[Sequence[float]] | None = None
    #: Whether a site that would withhold a point fails instead, so that it is named.
    must_answer: bool = False

    @property
    def is_quadratic(self) -> bool:
        """Whether one Newton step reaches the optimum, but for rounding."""
        return False

    def improved(
        self, point: Array, found: Derivatives, basis: Array, weight: float
    ) -> tuple[Array, Derivatives]:
        """A better point with its derivatives, if the pooled ones at `point` give one.

        At the optimum of a model that can do this, the rows have the total `weight`.
        """
        return point, found

    def compute(self, rows: Rows) -> dict[str, Array]:
        width, count = self.has_constant + width_of(self.features), len(self.points)
        check_size(rows, width)
        points = np.array(self.points, float)
        basis = np.eye(width) if self.basis is None else np.array(self.basis, float)
        if count > MAX_POINTS or (points.shape, basis.shape) != ((count, width), (width, width)):
            raise ProtocolError("the coefficients do not fit the model's features")
        sent: dict[str, Array] = {
            "loss": np.zeros(count),
            "score": np.zeros((count, width)),
            "information": np.zeros((count, width, width)),
            "withheld": np.zeros(count, np.int32),
        }
        with np.errstate(all="ignore"):
            found = self._derivatives(rows, points, basis) if rows.count else []
        for number, at_point in enumerate(found):
            if at_point.are_finite and not any(each.are_too_few for each in at_point.weights):
                for name in ("loss", "score", "information"):
                    sent[name][number] = getattr(at_point, name)
            elif not self.must_answer:
                sent["withheld"][number] = 1
            elif at_point.are_finite:
                raise refusal(
                    rows.limits,
                    "the fit puts most of the weight on",
                    "Look for a feature with extreme values, and take its logarithm or filter "
                    "them out, or for one that all but decides the outcome",
                )
            else:
                raise TableError("the model's sums overflow. Rescale its largest columns")
        return sent

    @abstractmethod
    def _derivatives(self, rows: Rows, points: Array, basis: Array) -> Sequence[Derivatives]:
        """Call `_check` first. There are rows, but a site that adds nothing may give no points."""

    def _check(self, rows: Rows, outcomes: Sequence[str], events: Mapping[str, Array]) -> None:
        """Refuse the features beside these outcomes, which are numbers, and these events."""
        numbers = [*(each["column"] for each in self.features if each["levels"] is None), *outcomes]
        categorical = [each["column"] for each in self.features if each["levels"] is not None]

        def passes() -> bool:
            check_columns(rows, numbers, categorical, events)
            return True

        # A column of two values has the same crosstabs whichever of them is the event.
        rows.remembered(("model", json.dumps([numbers, categorical, list(events)])), passes)
