"""The epsilon of DP-SGD's steps, from Opacus, in bounded time and memory.

A controller chooses the steps that a site must count, so no choice may stall the site's workers.
Every shortcut here gives a larger epsilon, never a smaller one.
"""

from __future__ import annotations

import functools
import importlib
import logging
import math
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from flox.core.errors import MissingExtraError
from flox.core.weights import Array

#: A noise multiplier, a sample rate, and a number of steps.
Entry: TypeAlias = tuple[float, float, int]

#: Each distinct entry costs tens of milliseconds. Beyond these, similar ones are counted as one.
_MOST_ENTRIES = 64
#: The most points in the PRV accountant's grid, and in the grids of all the entries together.
_MOST_POINTS, _MOST_POINTS_IN_ALL = 2**21, 2**23
#: Opacus's default for the error that it adds to epsilon, and the most for which its proof holds.
_USUAL_ERROR, _MOST_ERROR = 0.01, 1.0
#: The PRV accountant takes the exponential of epsilon, which overflows a little beyond this.
_MOST_EPSILON = 650
#: Below these, the rounding in its Fourier transforms is no longer small against delta.
_LEAST_DELTA, _LEAST_DELTA_A_STEP = 1e-12, 1e-14
#: Beyond these, Opacus's series overflow or lose their digits.
_LEAST_NOISE, _MOST_NOISE, _LEAST_RATE, _MOST_STEPS = 1e-6, 1e4, 1e-12, 10**12
#: With more noise, its series for an order that is no whole number can take seconds.
_MOST_NOISE_FOR_FRACTIONS = 5
_ORDERS = (1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256)


def sampled_epsilon(history: Iterable[Entry], delta: float) -> float:
    """The epsilon of so many steps at each `(noise_multiplier, sample_rate, steps)`.

    It is that of Opacus's PRV accountant, or where that cannot be had, a Rényi bound.
    """
    entries = [entry for entry in history if entry[1] and entry[2]]
    if not entries:
        return 0.0
    if any(noise < _LEAST_NOISE or steps > _MOST_STEPS for noise, _, steps in entries):
        return math.inf
    return _epsilon(_few(entries), delta)


def import_opacus() -> None:
    """Import Opacus, without the handler that it adds to the root logger."""
    handlers = None if "opacus" in sys.modules else list(logging.root.handlers)
    try:
        importlib.import_module("opacus")
    except ModuleNotFoundError as error:
        raise MissingExtraError("DPSGD", "dpsgd", error) from error
    finally:
        if handlers is not None:
            logging.root.handlers[:] = handlers


def _few(entries: list[Entry]) -> tuple[Entry, ...]:
    """At most `_MOST_ENTRIES` entries that together cost at least as much as the given ones."""
    steps_at: Counter[tuple[float, float]] = Counter()
    for noise, rate, steps in entries:
        steps_at[min(noise, _MOST_NOISE), min(max(rate, _LEAST_RATE), 1.0)] += steps
    merged = few = [(noise, rate, steps) for (noise, rate), steps in steps_at.items()]
    width = 0.001
    while len(few) > _MOST_ENTRIES:
        cells: dict[tuple[float, float], list[Entry]] = defaultdict(list)
        for entry in merged:
            cells[math.log(entry[0]) // width, math.log(entry[1]) // width].append(entry)
        columns = (zip(*cell, strict=True) for cell in cells.values())
        few = [(min(noises), max(rates), sum(counts)) for noises, rates, counts in columns]
        width *= 1.25
    return tuple(sorted(few))


@functools.lru_cache(maxsize=256)  # A task asks for what the one before it had asked for.
def _epsilon(entries: tuple[Entry, ...], delta: float) -> float:
    import_opacus()
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        with suppress(ArithmeticError, RuntimeError, ValueError):
            if (found := _prv_epsilon(entries, delta)) < _MOST_EPSILON:
                return max(found, 0.0)
        return _renyi_bound(entries, delta)


def _prv_epsilon(entries: tuple[Entry, ...], delta: float) -> float:
    """What `PRVAccountant.get_epsilon` computes, on a coarser grid if its own would be too large.

    It is infinite where the method does not hold.
    """
    from opacus.accountants.analysis import prv
    from scipy.fft import next_fast_len

    counts, delta_error = [steps for *_, steps in entries], delta / 1000
    if delta < max(_LEAST_DELTA, _LEAST_DELTA_A_STEP * sum(counts)):
        return math.inf
    # The range and spacing of the grid are those of Gopi, Lee and Wutschitz (2021), as in Opacus.
    singles = (_renyi_bound([(*e[:2], 1)], delta_error / (8 * sum(counts))) for e in entries)
    reach = 3 + max(_renyi_bound(entries, delta_error / 4), *singles)
    error_per_spacing = math.sqrt(sum(counts) * math.log(12 / delta_error) / 2)
    points = min(_MOST_POINTS, _MOST_POINTS_IN_ALL // len(entries))
    error = max(_USUAL_ERROR, error_per_spacing * 2 * reach / points)
    if error >= _MOST_ERROR:
        return math.inf
    spacing = error / error_per_spacing
    half = next_fast_len(math.ceil(reach / spacing) + 1, real=True)  # Others need far more memory.
    grid = prv.Domain((1 - half) * spacing, half * spacing, 2 * half)
    exact = (prv.PoissonSubsampledGaussianPRV(rate, noise) for noise, rate, _ in entries)
    cut = (prv.TruncatedPrivacyRandomVariable(each, grid.t_min, grid.t_max) for each in exact)
    composed = prv.compose_heterogeneous([prv.discretize(each, grid) for each in cut], counts)
    upper = float(composed.compute_epsilon(delta, delta_error, error)[2])
    return upper if error == _USUAL_ERROR else min(upper, _renyi_bound(entries, delta))


def _renyi_bound(entries: Iterable[Entry], delta: float) -> float:
    from opacus.accountants.analysis.rdp import get_privacy_spent

    total = sum(steps * _divergences(noise, rate) for noise, rate, steps in entries)
    return max(float(get_privacy_spent(orders=_ORDERS, rdp=total, delta=delta)[0]), 0.0)


@functools.lru_cache(maxsize=256)
def _divergences(noise: float, rate: float) -> Array:
    """A bound on one step's Rényi divergence at each order. It grows with the order."""
    from opacus.accountants.analysis.rdp import compute_rdp

    are_quick = noise < _MOST_NOISE_FOR_FRACTIONS or rate == 1
    orders = _ORDERS if are_quick else list(map(math.ceil, _ORDERS))
    return np.asarray(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=orders))
