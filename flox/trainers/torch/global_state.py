"""Setting and restoring PyTorch's process-wide state: random generators, threads and defaults."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from flox.client import generators
from flox.core.arguments import whole_number
from flox.core.config import Config
from flox.trainers.settings import setting

#: The size of the Mersenne Twister's state, in words.
_TWISTER_WORDS = 624
#: Where PyTorch's saved state holds those words, at 8 bytes each. Checkpoints fix this layout.
_TWISTER_BYTES = slice(24, 24 + 8 * _TWISTER_WORDS)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed PyTorch, and the generators that data sets augment with. Put them back afterwards."""
    with generators.seeded(seed), seeded_gpus(seed, device):
        yield


def seed_secretly() -> None:
    """Seed NumPy and PyTorch from the system, for noise that the controller must not know."""
    words = np.frombuffer(os.urandom(8 * _TWISTER_WORDS), np.uint32).reshape(2, -1)
    np.random.seed(words[0])
    torch.seed()
    # The CPU's generator keeps only 32 bits of a seed, which can be searched.
    state = torch.get_rng_state()
    state[_TWISTER_BYTES] = torch.from_numpy(words[1].astype(np.uint64).view(np.uint8))
    torch.set_rng_state(state)


@contextmanager
def seeded_gpus(seed: int, device: torch.device | None = None) -> Iterator[None]:
    with generators.turn, ExitStack() as undo:
        if torch.backends.cuda.is_built():
            _seed_cuda(seed % 2**64, undo)
        if device is not None and device.type == "mps":
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed % 2**64)
        yield


def _seed_cuda(seed: int, undo: ExitStack) -> None:
    """Seed every GPU without starting CUDA. `model_fn` may use one whatever the task's device."""
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:  # It has no state yet, only the seed that `torch.manual_seed` gives all devices.
        undo.callback(torch.cuda.manual_seed_all, torch.initial_seed())
    torch.cuda.manual_seed_all(seed)


@contextmanager
def repeatable_cudnn() -> Iterator[None]:
    """Make cuDNN deterministic, unless the user has chosen speed by setting `benchmark`."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic
    cudnn.deterministic = before or not cudnn.benchmark
    try:
        yield
    finally:
        cudnn.deterministic = before


@contextmanager
def limited_threads(config: Config) -> Iterator[None]:
    with generators.turn:
        before = torch.get_num_threads()
        torch.set_num_threads(whole_number("threads", setting(config, "threads", before)))
        try:
            yield
        finally:
            torch.set_num_threads(before)


@contextmanager
def enabling_grad() -> Iterator[None]:
    """Enable gradients whatever the caller's mode, and restore the default dtype afterwards."""
    with generators.turn, torch.inference_mode(False), torch.enable_grad():
        before = torch.get_default_dtype()
        try:
            yield
        finally:
            torch.set_default_dtype(before)
