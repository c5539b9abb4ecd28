"""A language model's perplexity, which is the exponential of the loss over all tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

COUNTS = _LOSS, _TOKENS, _DIVERGED = "flox/token_loss", "flox/tokens", "flox/tokens_without_loss"


def token_counts(total_loss: float, tokens: float) -> dict[str, float]:
    """The counts for `tokens` whose cross-entropies, in nats, add up to `total_loss`."""
    if not math.isfinite(total_loss):  # Counts must be finite.
        return {_DIVERGED: tokens}
    return {_LOSS: total_loss, _TOKENS: tokens}


def perplexity(counts: Mapping[str, float]) -> dict[str, float]:
    if counts.get(_DIVERGED):
        return {"perplexity": math.nan}
    if not counts.get(_TOKENS):
        return {}
    with np.errstate(over="ignore"):
        return {"perplexity": float(np.exp(counts[_LOSS] / counts[_TOKENS]))}
