"""The results of a study's regressions, with the members that statsmodels gives its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from flox.analysis.base import Ask
from flox.analysis.models.cox import CoxFit, fit_cox
from flox.analysis.models.glm import GlmFit, fit_glm
from flox.analysis.models.outcomes import EventValue
from flox.core.arguments import real_number
from flox.display.wording import counted, number
from flox.runs.cells import one_line
from flox.study.results import ResultFrame, caption, left_out_note

_MODELS = {"gaussian": "Linear", "binomial": "Logistic", "poisson": "Poisson"}


class CoefficientTable(ResultFrame):
    """A frame whose numbers show with their leading digits, however small they are."""

    def __repr__(self) -> str:
        return f"{self.to_string(float_format=number)}\n\n{caption(self.attrs)}"

    def _repr_html_(self) -> str | None:
        with pd.option_context("display.float_format", number, "display.max_rows", None):
            return super()._repr_html_()


class RegressionResult:
    """A fitted model. Tests and intervals use the normal distribution.

    Attributes:
        params: The coefficients, by name.
        bse: Their standard errors.
        tvalues: Each coefficient over its standard error, which `summary` calls z.
        pvalues: The two-sided p-values.
        attrs: The `sites`, `rows` and `rows_by_site` that it rests on, and the `rows_left_out`.
    """

    def __init__(self, fit: GlmFit | CoxFit, description: str) -> None:
        self.params = pd.Series(fit.coefficients, fit.names)
        self.bse = pd.Series(np.sqrt(np.diag(fit.covariance)), fit.names)
        self.tvalues = self.params / self.bse
        self.pvalues = self.tvalues.map(lambda z: math.erfc(abs(z) / math.sqrt(2)))
        notes = [*left_out_note(fit.left_out), description]
        self.attrs: dict[str, Any] = {"notes": notes, "rows_left_out": fit.left_out}
        self._covariance = fit.covariance

    @property
    def nobs(self) -> int:
        """The number of rows that the model was fitted to."""
        return int(self.attrs["rows"])

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the coefficients."""
        return pd.DataFrame(self._covariance, self.params.index, self.params.index, copy=True)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the bounds of the 1 - `alpha` confidence intervals, in the columns 0 and 1."""
        half = -NormalDist().inv_cdf(real_number("alpha", alpha, above=0, below=1) / 2) * self.bse
        return pd.DataFrame({0: self.params - half, 1: self.params + half})

    def summary(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the table of coefficients, with 1 - `alpha` confidence intervals."""
        table = CoefficientTable(self._columns(alpha))
        table.index = pd.Index(map(one_line, table.index))
        table.attrs = dict(self.attrs)
        return table

    def to_frame(self) -> pd.DataFrame:
        """Return the table of `summary` as a plain frame."""
        return pd.DataFrame(self._columns(0.05)).rename_axis("term")

    def _columns(self, alpha: float) -> dict[str, pd.Series]:
        bounds = self.conf_int(alpha)
        tests = {"coef": self.params, "std err": self.bse, "z": self.tvalues, "p": self.pvalues}
        return tests | {"lower": bounds[0], "upper": bounds[1]}

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_()  # type: ignore[no-any-return]


class GlmResult(RegressionResult):
    """A fitted generalized linear model, with all that a `RegressionResult` has.

    Attributes:
        scale: The residual variance of a gaussian model, and otherwise 1.
        event_value: The value whose odds a binomial model gives, if the target is not 0 and 1.
    """

    def __init__(self, fit: GlmFit, description: str) -> None:
        super().__init__(fit, description)
        self.scale, self.event_value = float(fit.scale), fit.event_value


class CoxResult(RegressionResult):
    """A fitted Cox model, with all that a `RegressionResult` has.

    Attributes:
        hazard_ratios: The exponentials of `params`.
        events: The number of events.
    """

    def __init__(self, fit: CoxFit, description: str) -> None:
        super().__init__(fit, description)
        self.hazard_ratios, self.events = _exp(self.params), fit.events

    def _columns(self, alpha: float) -> dict[str, pd.Series]:
        columns = super()._columns(alpha)
        ratios = {"hazard ratio": "coef", "ratio lower": "lower", "ratio upper": "upper"}
        return columns | {name: _exp(columns[source]) for name, source in ratios.items()}


def _exp(values: pd.Series) -> pd.Series:
    with np.errstate(over="ignore"):
        return np.exp(values)


def glm(
    ask: Ask,
    target: str,
    features: Sequence[str],
    family: str,
    categorical: Sequence[str],
    event_value: EventValue,
) -> GlmResult:
    fit = fit_glm(ask, target, features, family, categorical, event_value)
    event = "" if fit.event_value is None else f" being {fit.event_value!r}"
    return GlmResult(fit, f"{_MODELS[family]} regression of {target}{event}.")


def cox(
    ask: Ask,
    duration: str,
    event: str,
    features: Sequence[str],
    categorical: Sequence[str],
    event_value: EventValue,
) -> CoxResult:
    fit = fit_cox(ask, duration, event, features, categorical, event_value)
    events = counted(fit.events, "event")
    return CoxResult(fit, f"Cox regression of {duration}, stratified by site, with {events}.")
