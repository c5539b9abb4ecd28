"""What may leave the site: nothing from too few rows, and only through its own noise."""

from __future__ import annotations

import math
from collections.abc import Set
from typing import Any

import numpy as np

from flox.client.pacing import plan_trial
from flox.client.policy.rules import SitePrivacy
from flox.client.probe import described
from flox.core.arguments import is_finite_number
from flox.core.config import BALANCE_KEY, DEFAULT_BATCH_SIZE, Config
from flox.core.errors import PolicyError
from flox.core.messages import plain_json
from flox.core.weights import (
    Array,
    Weights,
    blocks,
    check_structure,
    is_integral,
    largest_finite,
    moved,
    split_extras,
)
from flox.privacy.mechanism import add_noise, buffer_complaint, clipped_change


def check_request(min_samples: int, config: Config) -> None:
    if (config.get("num_samples") or min_samples) < min_samples:
        raise _too_few(min_samples, "num_samples is less")
    steps, batch_size = config.get("local_steps"), config.get("batch_size") or DEFAULT_BATCH_SIZE
    if steps and steps * batch_size < min_samples and BALANCE_KEY not in config:
        raise _too_few(min_samples, f"local_steps {steps} and batch_size {batch_size} use fewer")


def hold_steps(min_samples: int, config: Config) -> None:
    """Make the config such that the steps use as many rows as `check_request` took them to."""
    plan_trial(config)
    if steps := config.get("local_steps"):
        config["batch_size"] = config.get("batch_size") or DEFAULT_BATCH_SIZE
        config["local_steps"] = max(steps, math.ceil(min_samples / config["batch_size"]))
    if BALANCE_KEY in config:
        config[BALANCE_KEY] = "planned"


def check_loaded(min_samples: int, shares: int, data: Any) -> None:
    """Before a trainer can complain of the data. A stream's rows are known only afterwards."""
    if (rows := described(data)["samples_count"]) is not None:
        check_result(min_samples, {"samples_count": rows // shares})


def check_result(min_samples: int, result: dict[str, Any]) -> None:
    rows = plain_json(result.get("samples_count"))
    if not is_finite_number(rows) or rows < min_samples:
        raise _too_few(min_samples, "this task has fewer")


def privacy_columns(privacy: SitePrivacy) -> dict[str, float]:
    """For tasks.csv. Only the settings: whether an update was clipped would tell of the data."""
    return {"site_clip_norm": privacy.clip_norm, "site_noise_multiplier": privacy.noise_multiplier}


def private_result(result: dict[str, Any], privacy: SitePrivacy) -> dict[str, Any]:
    """A training task's result, less the exact counts behind its metrics."""
    kept = {key: v for key, v in result.items() if key not in ("denominators", "update_counts")}
    return kept | privacy_columns(privacy)


def privatized(
    update: Weights,
    start: Weights,
    buffers: Set[str],
    privacy: SitePrivacy,
    seed: int | None = None,
) -> Weights:
    """`start`, with its trained tensors moved by the update's clipped change and by noise.

    `seed` serves only the rounding, which need not be secret.
    """
    weights, extras = split_extras(update)
    if extras:
        raise PolicyError("privacy", "the update has extras, which would leave without noise")
    check_structure(weights, start)
    trained = {n: w for n, w in start.items() if n not in buffers and not is_integral(w)}
    if complaint := buffer_complaint(start, weights, trained):
        raise PolicyError("privacy", complaint)
    released, rng = dict(start), np.random.default_rng(seed)
    for name, change in clipped_change(start, weights, trained, privacy.clip_norm).items():
        # The task chose `start`. Rounding to it comes after the noise, so it can reveal nothing.
        add_noise(change, privacy.noise_multiplier * privacy.clip_norm)
        released[name] = _rounded_at_random(start[name], change, rng)
    return released


def _rounded_at_random(start: Array, change: Array, rng: np.random.Generator) -> Array:
    """Their sum, rounded up or down with the odds that make it right on average.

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


def _too_few(min_samples: int, cause: str) -> PolicyError:
    return PolicyError("min_samples", f"a result must rest on {min_samples:,} rows, and {cause}")
