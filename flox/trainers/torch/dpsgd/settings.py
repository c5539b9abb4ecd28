"""The `privacy` argument of `TorchTrainer`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

from flox.core.dpsgd import DPSGD
from flox.core.errors import SettingsError


def checked_privacy(privacy: object) -> DPSGD | None:
    """The settings, which a federation file gives as a mapping."""
    if privacy is None or isinstance(privacy, DPSGD):
        return privacy
    if not isinstance(privacy, Mapping):
        raise SettingsError(
            f"privacy must be a DPSGD(clip_norm, noise_multiplier), not {privacy!r:.80}"
        )
    try:
        inspect.signature(DPSGD).bind(**privacy)
    except TypeError as error:
        keys = ", ".join(inspect.signature(DPSGD).parameters)
        raise SettingsError(f"privacy: {error}. Its keys are {keys}") from None
    return DPSGD(**privacy)
