"""The clipping and noise that a site gives an update before it leaves."""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from flox.client.policy.rules import SitePrivacy
from flox.core.disclosure import confidential
from flox.core.errors import PolicyError, WeightsError
from flox.core.weight_checks import check_structure
from flox.core.weights import Array, Weights, blocks, largest_finite, moved, trained_tensors
from flox.privacy.mechanism import add_noise, changed_buffers_error, clipped_change


def privatized(
    weights: Weights,
    start: Weights,
    buffers: Set[str],
    privacy: SitePrivacy,
    seed: int | None = None,
) -> Weights:
    """`start`, with its trained tensors moved by the update's clipped change and by noise.

    `seed` serves only the rounding, which need not be secret.
    """
    assert privacy.clip_norm is not None and privacy.noise_multiplier is not None
    check_structure(weights, start)
    trained = trained_tensors(start, buffers)
    if error := changed_buffers_error(start, weights, trained):
        raise PolicyError("privacy", error)
    released, rng = dict(start), np.random.default_rng(seed)
    try:
        changes = clipped_change(start, weights, trained, privacy.clip_norm)
    except WeightsError as error:  # Weights can be chosen such that just one row overflows.
        confidential(f"{error}, so only noise was sent")
        changes = clipped_change(start, start, trained, privacy.clip_norm)
    for name, change in changes.items():
        # The task chose `start`. Rounding to it comes after the noise, so it can reveal nothing.
        add_noise(change, privacy.noise_multiplier * privacy.clip_norm)
        released[name] = _rounded_at_random(start[name], change, rng)
    return released


def _rounded_at_random(start: Array, change: Array, rng: np.random.Generator) -> Array:
    """`start + change`, rounded up or down with the odds that make it right on average.

    A clipped change is often under half a unit in the last place, and the nearest value is `start`.
    """
    result, most = np.empty(start.size, start.dtype), largest_finite(start.dtype)
    starts, changes = start.reshape(-1), change.reshape(-1)
    for block in blocks(start.size):
        with np.errstate(all="ignore"):
            exact = moved(starts[block].astype(np.float64), changes[block]).clip(-most, most)
            nearest = exact.astype(start.dtype)
            error = exact - nearest.astype(np.float64)
            other = np.nextafter(nearest, np.copysign(most, error).astype(start.dtype))
            gap = other.astype(np.float64) - nearest.astype(np.float64)
            result[block] = np.where(rng.random(exact.size) < error / gap, other, nearest)
    return result.reshape(start.shape)
