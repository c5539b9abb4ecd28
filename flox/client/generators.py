"""The random generators that a whole process shares, from which users' code draws."""

from __future__ import annotations

import functools
import gc
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from flox.core.errors import FloxError

T = TypeVar("T")

#: Held by whoever seeds them, so that tasks in the threads of one process take turns.
turn = threading.RLock()

_FRAMEWORKS = frozenset({"torch", "keras", "tensorflow"})
_entropy: ContextVar[Callable[[int], int] | None] = ContextVar("flox_entropy", default=None)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators of Python, NumPy and the loaded frameworks. Put them back afterwards."""
    with turn, ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed % 2**64)
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.random.set_seed(seed)  # It has no way to read the seed, or to put it back.
        yield


def repeatable(function: Callable[[], T], seed: int) -> T:
    """Call `function` so that it draws the same numbers in every process, until it returns."""
    _let_numpy_be_seeded()
    while True:
        loaded = _FRAMEWORKS & sys.modules.keys()
        with seeded(seed), _entropy_from(seed):
            result = function()
        # A framework that the function itself imported was not there to be seeded.
        if loaded == _FRAMEWORKS & sys.modules.keys():
            return result


@contextmanager
def _entropy_from(seed: int) -> Iterator[None]:
    """Seed the NumPy generators that are made without a seed, for the length of the block."""
    source, given = random.Random(seed), list[int]()

    def draw(bits: int) -> int:
        given.append(source.getrandbits(bits))
        return given[-1]

    token = _entropy.set(draw)
    try:
        yield
    finally:
        _entropy.reset(token)
        # One that is kept, to augment rows or to add noise, must not repeat itself in each round.
        sequences = _holding(given, np.random.SeedSequence)
        for generator in _holding(sequences, np.random.BitGenerator):
            generator.__init__()


def _holding(values: list[Any], kind: type) -> list[Any]:
    """The objects of `kind` that refer to one of `values`."""
    found = gc.get_referrers(*values) if values else []
    return [each for each in found if issubclass(type(each), kind)]


@functools.cache
def _let_numpy_be_seeded() -> None:
    """Have `default_rng()` without a seed draw one from `_entropy`, where that is set.

    Anywhere else it must stay unpredictable, as for the noise of differential privacy.
    """
    system = random.SystemRandom().getrandbits
    vars(np.random.bit_generator)["randbits"] = lambda bits: (_entropy.get() or system)(bits)
    with _entropy_from(0):
        drawn = np.random.SeedSequence().entropy
    if drawn != random.Random(0).getrandbits(128):
        raise FloxError(
            f"flox cannot seed default_rng() in NumPy {np.__version__}, so the client's data "
            "could differ from task to task. Install a newer flox, or an older NumPy"
        )
