"""What FedProx and Scaffold add to the gradients of an endpoint's training."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from flox.client.state.endpoint_state import EndpointState
from flox.core.config import PROXIMAL_KEY, VARIATES_KEY, Config
from flox.core.errors import WeightsError
from flox.core.weights import Weights, check_structure


@dataclass
class Correction:
    """Before each step, add `mu * (w - w at the start) + offsets[name]` to the gradient of w.

    Where there are `offsets`, also fill `gradient_sums`: for each of their names, the sum over
    all steps of the gradient as it was before the correction.
    """

    mu: float = 0.0
    offsets: Weights = field(default_factory=dict)
    gradient_sums: Weights = field(default_factory=dict)


def correction_for(config: Config, extras: Weights, state: EndpointState) -> Correction | None:
    if config.get(VARIATES_KEY):
        own = state.parts["strategy"]
        offsets = {name: np.asarray(c - own.get(name, 0)) for name, c in extras.items()}
        return Correction(config.get(PROXIMAL_KEY, 0.0), offsets)
    return Correction(config[PROXIMAL_KEY]) if PROXIMAL_KEY in config else None


def renew_variates(correction: Correction, steps: object, state: EndpointState) -> Weights:
    """Make the round's mean gradient this endpoint's control variate. Return the change.

    Under plain SGD that is option II of the Scaffold paper. It holds for other optimizers too.
    """
    if not correction.gradient_sums or not isinstance(steps, int | np.integer) or steps < 1:
        raise WeightsError(
            "Scaffold needs the trainer to fill current_task().correction.gradient_sums, and "
            "to return flox.Update(..., steps=...)"
        )
    old, sums = state.parts["strategy"], correction.gradient_sums
    new = {
        name: np.asarray(np.asarray(sums.get(name, 0 * like), like.dtype) / steps, like.dtype)
        for name, like in correction.offsets.items()
    }
    check_structure(new, correction.offsets)
    change = {name: np.asarray(c - old.get(name, 0)) for name, c in new.items()}
    # What the controller makes of the rounded change, or the two would drift apart for good.
    state.parts["strategy"] = {name: np.asarray(old.get(name, 0) + c) for name, c in change.items()}
    return change
