"""Checks for the arguments of a study's methods, before any site is asked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from flox.analysis.descriptive.groups import MAX_BINS
from flox.analysis.models.glm import FAMILIES, INTERCEPT
from flox.core.arguments import real_number, whole_number
from flox.core.errors import SettingsError
from flox.tables.table import column_key


def column_name(argument: str, name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise SettingsError(f"{argument} must be the name of a column, not {name!r:.80}")
    return str(name)


def optional_name(argument: str, name: object) -> str | None:
    return None if name is None else column_name(argument, name)


def column_names(argument: str, names: object) -> list[str]:
    """One name or several, each once."""
    is_many = isinstance(names, Iterable) and not isinstance(names, str)
    listed = [column_name(argument, name) for name in (names if is_many else [names])]  # type: ignore[attr-defined]
    keys = list(map(column_key, listed))
    if twice := [name for name, key in zip(listed, keys, strict=True) if keys.count(key) > 1]:
        raise SettingsError(f"{argument} has the column {twice[0]!r} twice")
    return listed


def shares(q: Any) -> list[float]:
    """Quantiles. Those at 0 and 1 would be single rows' values."""
    return [
        real_number("q", each, above=0, below=1) for each in (q if isinstance(q, Iterable) else [q])
    ]


def bins_or_edges(bins: Any) -> int | list[float]:
    if isinstance(bins, Integral):
        return whole_number("bins", bins, limit=MAX_BINS)
    edges = list(bins) if isinstance(bins, Iterable) else []
    are_numbers = len(edges) > 1 and all(isinstance(edge, Real) for edge in edges)
    if not are_numbers or not all(low < high for low, high in pairwise(edges)):
        raise SettingsError(
            f"bins must be a whole number, or two or more rising edges, not {bins!r:.80}"
        )
    whole_number("the number of bins", len(edges) - 1, limit=MAX_BINS)
    return list(map(float, edges))


def time_bins(bins: Any) -> int | list[float]:
    checked = bins_or_edges(bins)
    if isinstance(checked, list) and not 0 <= checked[0] < checked[-1] < math.inf:
        raise SettingsError(f"the edges of bins must be finite and not negative, not {bins!r:.80}")
    return checked


def model_columns(outcomes: dict[str, Any], features: Any, categorical: Any) -> dict[str, Any]:
    """The checked arguments of a regression. Its `outcomes` are columns, by argument."""
    named = {argument: column_name(argument, name) for argument, name in outcomes.items()}
    listed, coded = column_names("features", features), column_names("categorical", categorical)
    column_names("the model", [*named.values(), *listed])
    by_key = {column_key(name): name for name in listed}
    if others := [name for name in coded if column_key(name) not in by_key]:
        raise SettingsError(f"categorical has {others[0]!r}, which is not among the features")
    if INTERCEPT in listed:
        raise SettingsError(f"{INTERCEPT!r} is the name of a model's constant, not of a feature")
    return {**named, "features": listed, "categorical": [by_key[column_key(n)] for n in coded]}


def glm_family(family: object, event_value: object) -> str:
    if not isinstance(family, str) or family not in FAMILIES:
        choices = ", ".join(map(repr, FAMILIES))
        raise SettingsError(f"family must be one of {choices}, not {family!r:.80}")
    if event_value is not None and family != "binomial":
        raise SettingsError(f"event_value is for a binomial target, not a {family} one")
    return family


def text_or_number(argument: str, value: Any) -> str | float | None:
    """A cell's value, if one is given. True and false are 1 and 0, as in a table."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str):
        return value
    return int(value) if isinstance(value, int) else real_number(argument, value)
