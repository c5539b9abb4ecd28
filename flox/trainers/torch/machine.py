"""What PyTorch keeps for the whole process: devices, threads and random generators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from flox.client import generators
from flox.core.arguments import whole_number
from flox.core.config import Config
from flox.core.errors import SettingsError
from flox.trainers.settings import setting


def choose_device(config: Config, dtype: torch.dtype) -> torch.device:
    """`config["device"]`, or else the best that this machine has for a model of `dtype`."""
    name = setting(config, "device", "auto")
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        suits_mps = torch.backends.mps.is_available() and dtype != torch.float64
        return torch.device("mps" if suits_mps else "cpu")
    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # Each kind of device is missing in a way of its own.
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise SettingsError(
            f"device {name!r} cannot be used on this machine: {cause}. Leave it out, or give "
            "one that is here, such as 'cpu' or 'cuda:0'"
        ) from None


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed PyTorch, and the generators that data sets augment with. Put them back afterwards."""
    with generators.seeded(seed), ExitStack() as undo:
        if torch.backends.cuda.is_built():
            _seed_cuda(seed % 2**64, undo)
        if device is not None and device.type == "mps":
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed % 2**64)
        yield


def _seed_cuda(seed: int, undo: ExitStack) -> None:
    """Whatever the task's device, for `model_fn` may draw on a GPU. This does not start CUDA."""
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:  # It has no state yet, only the seed that `torch.manual_seed` gives all devices.
        undo.callback(torch.cuda.manual_seed_all, torch.initial_seed())
    torch.cuda.manual_seed_all(seed)


@contextmanager
def repeatable_cudnn() -> Iterator[None]:
    """Its usual convolutions add up in any order. Whoever sets `benchmark` has chosen speed."""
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
def own_defaults() -> Iterator[None]:
    """Train whatever the caller's grad mode, and leave the next task PyTorch's default dtype."""
    with generators.turn, torch.inference_mode(False), torch.enable_grad():
        before = torch.get_default_dtype()
        try:
            yield
        finally:
            torch.set_default_dtype(before)
