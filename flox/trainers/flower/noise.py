"""Keeping a client's differential privacy secret from the controller, which knows the task's seed.

Flower's `LocalDpMod` and Opacus draw from the global generators. Under that seed, whoever has an
update could draw the same noise and subtract it.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from flox.core.errors import SettingsError
from flox.trainers.flower.process import patch

_PACKAGES = ("flwr.", "opacus.")
#: Their functions that draw noise, and the sampler whose batches must be secret too.
_DRAWING = ("add_gaussian_noise_inplace", "_generate_noise", "UniformWithReplacementSampler")


@contextmanager
def secret_noise() -> Iterator[None]:
    """For the block, seed the global generators from the system before each of those draws."""
    had_opacus = "opacus" in sys.modules
    with ExitStack() as undo:
        # Each module that has imported a function by name holds a reference of its own.
        for module in [m for name, m in sys.modules.copy().items() if name.startswith(_PACKAGES)]:
            for name in getattr(module, "__dict__", {}).keys() & _DRAWING:
                found = getattr(module, name)
                owner, method = (found, "__iter__") if isinstance(found, type) else (module, name)
                patch(owner, method, _unseeded(getattr(owner, method)), undo)
        yield
    if "opacus" in sys.modules and not had_opacus:
        raise SettingsError(
            "the client imported opacus while it ran, too late to keep its noise secret from the "
            "controller, so its result was not sent. Import opacus at the top of the module"
        )


def _unseeded(draw: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(draw)
    def unseeded(*arguments: Any, **options: Any) -> Any:
        if "torch" in sys.modules:
            from flox.trainers.torch.global_state import seed_secretly

            seed_secretly()
        else:
            np.random.seed(np.frombuffer(os.urandom(16), np.uint32))
        return draw(*arguments, **options)

    return unseeded
