"""Histograms of scores, which come so close to single rows' scores that a site must allow them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flox.core.errors import PolicyError
from flox.core.metrics.auc import HISTOGRAM_PREFIX


def are_in(result: dict[str, Any]) -> bool:
    return any(map(_is_bin, (name for counts in _counts_in(result).values() for name in counts)))


def without(result: dict[str, Any]) -> dict[str, Any]:
    """The result with no histogram among its counts."""
    return result | {
        key: {name: n for name, n in counts.items() if not _is_bin(name)}
        for key, counts in _counts_in(result).items()
    }


def _counts_in(result: dict[str, Any]) -> dict[str, Mapping[Any, Any]]:
    return {k: result[k] for k in ("counts", "update_counts") if isinstance(result.get(k), Mapping)}


def _is_bin(name: object) -> bool:
    return str(name).startswith(HISTOGRAM_PREFIX)


def refusal(culprit: str) -> PolicyError:
    return PolicyError(
        "allow_auc",
        f"{culprit} needs a histogram of the scores, which comes close to those of single rows. "
        "Evaluate without it, or ask the site to set `allow_auc: true`",
    )
