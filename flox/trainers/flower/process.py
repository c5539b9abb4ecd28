"""A Flower client is written for a process of its own. This lends it the worker's."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import numpy as np

from flox.client.generators import repeatable, turn
from flox.core.config import Config
from flox.trainers.flower.children import free_to_start_children
from flox.trainers.settings import setting

T = TypeVar("T")


@contextmanager
def process_to_itself(config: Config) -> Iterator[Callable[[], None]]:
    """Seed the global generators for the block, and give a function that does so again."""
    # Clients draw from global generators and keep models in globals, so threads take turns.
    with turn, free_to_start_children(), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            undo.callback(torch.set_num_threads, torch.get_num_threads())
        prepare = partial(_prepare, setting(config, "seed", 0), config.get("threads"))
        prepare()
        yield prepare


def call_seeded(function: Callable[[], T], seed: int) -> T:
    """Inside `process_to_itself`: `repeatable`, also for Keras and a GPU."""

    def prepared() -> T:
        _prepare(seed, None)
        return function()

    return repeatable(prepared, seed)


def _prepare(seed: int, threads: int | None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
        if threads:
            torch.set_num_threads(threads)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(seed)
    elif tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(seed)
