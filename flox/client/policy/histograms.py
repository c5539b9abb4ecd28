"""Histograms of scores, which come so close to single rows' scores that a site must allow them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flox.core.config import Config
from flox.core.errors import PolicyError
from flox.core.messages import Kind
from flox.core.metrics.auc import HISTOGRAM_PREFIX


def check_request(kind: Kind, config: Config) -> None:
    """Without `evaluate`, `auc` is meant for the controller's own test data."""
    if config.get("auc") and (kind == "evaluate" or (kind == "probe" and config.get("evaluate"))):
        raise _refusal("`auc: true`")


def released(kind: Kind, result: dict[str, Any]) -> dict[str, Any]:
    """An evaluation with a histogram is refused. An update leaves without it."""
    kept = dict(result)
    for key in ("counts", "update_counts"):
        if isinstance(counts := result.get(key), Mapping):
            kept[key] = {k: n for k, n in counts.items() if not str(k).startswith(HISTOGRAM_PREFIX)}
            if kind == "evaluate" and len(kept[key]) < len(counts):
                raise _refusal("a metric of this trainer, such as an AUC,")
    return kept


def _refusal(culprit: str) -> PolicyError:
    return PolicyError(
        "allow_auc",
        f"{culprit} needs a histogram of the scores, which comes close to those of single rows. "
        "Evaluate without it, or ask the site to set `allow_auc: true`",
    )
