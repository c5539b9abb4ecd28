"""Checks for the arguments of a study's methods, before any site is asked."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

from flox.analysis.descriptive.groups import MAX_BINS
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
