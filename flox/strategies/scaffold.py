"""Control variates against client drift (Karimireddy et al., 2020)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flox.aggregation.weighted_mean import PartialMean
from flox.core.config import Config
from flox.core.correction import Correction, GradientRule
from flox.core.errors import WeightsError
from flox.core.trainer import Update, is_within, overrides
from flox.core.weight_checks import check_structure, exceeds
from flox.core.weights import (
    BLOCK_ELEMENTS,
    Weights,
    as_section,
    in_blocks,
    largest_finite,
    new_tensors,
    section,
    working_dtype,
)
from flox.strategies.fedavg import FedAvg


@dataclass(frozen=True)
class Scaffold(FedAvg):
    """FedAvg in which endpoint i steps along its gradient + c - c_i, and c is the mean c_i.

    The mean is weighted by each endpoint's first sample count, so that the run heads for the
    same optimum as FedAvg. With equal counts it is the paper's.

    Args:
        aggregator: Combines a round's updates into one.
    """

    extra_copies = 5  # The variate that is sent, and its sum in float64 before and after.
    extras_are_gradients = True

    @property
    def takes_partial_means(self) -> bool:
        return not any(overrides(self, Scaffold, method) for method in ("observe", "check_update"))

    def config(self) -> Config:
        return {"flox_control_variates": ControlVariates()}

    def extras(self, model: Weights, state: Weights, endpoint_count: int) -> Weights:
        # An endpoint not yet heard from has c_i = 0, and is taken to be of average size.
        if not (sums := section(state, "sum")):
            return {name: np.zeros(x.shape, working_dtype(x)) for name, x in model.items()}
        counts = [float(count) for count in section(state, "samples").values()]
        total = sum(counts) * max(1, endpoint_count / len(counts))
        variates = new_tensors(model, working_dtype)
        for name, variate in variates.items():
            for mean, part in in_blocks(variate, sums[name]):
                mean[:] = part / total
        return variates

    def extras_weights(self, endpoints: Sequence[str], state: Weights) -> list[int | None]:
        firsts = section(state, "samples")
        return [int(firsts[name]) if name in firsts else None for name in endpoints]

    def check_update(self, update: Update, start: Weights) -> None:
        check_variates(update, start)

    def observe(self, endpoint: str, update: Update, start: Weights, state: Weights) -> None:
        rows = update.rows if isinstance(update, PartialMean) else {endpoint: update.samples_count}
        count = sum(float(state.setdefault(f"samples/{e}", np.array(n))) for e, n in rows.items())
        changes = as_section("sum", update.extras or {})
        # In float64, since an error in these sums stays for the rest of the run. A checkpoint's
        # sums are read-only, so the round's first update writes new ones.
        fresh = {k: a for k, a in changes.items() if k not in state or not state[k].flags.writeable}
        sums = new_tensors(fresh, lambda _: np.dtype("float64"))
        buffer = np.empty(BLOCK_ELEMENTS)
        for key, change in changes.items():
            earlier = state[key] if key in state else np.zeros(change.shape)
            state[key] = sums.get(key, earlier)
            for total, old, part in in_blocks(state[key], earlier, change):
                term = buffer[: part.size]
                term[:] = part
                term *= count
                np.add(old, term, out=total)

    def restart_endpoints(self, state: Weights) -> Weights:
        return {n: a for n, a in state.items() if not n.startswith(("sum/", "samples/"))}


@dataclass(frozen=True)
class ControlVariates(GradientRule):
    """The endpoint's half of Scaffold. It keeps c_i, and sends back the change in it."""

    has_state = True

    def prepare(self, correction: Correction, extras: Weights, kept: Weights) -> None:
        correction.offsets = {name: np.asarray(c - kept.get(name, 0)) for name, c in extras.items()}

    def finish(
        self, correction: Correction, steps: object, kept: Weights
    ) -> tuple[Weights, Weights]:
        """Make the round's mean gradient c_i. Under plain SGD, that is the paper's option II."""
        if not correction.offsets:  # No tensor is trained.
            return {}, kept
        if not correction.gradient_sums or not isinstance(steps, int | np.integer) or steps < 1:
            raise WeightsError(
                "Scaffold needs the trainer to fill current_task().correction.gradient_sums, and "
                "to return flox.Update(..., steps=...)"
            )
        sums = correction.gradient_sums
        new = {
            name: np.asarray(np.asarray(sums.get(name, 0 * like), like.dtype) / steps, like.dtype)
            for name, like in correction.offsets.items()
        }
        check_structure(new, correction.offsets)
        change = {name: np.asarray(c - kept.get(name, 0)) for name, c in new.items()}
        # What the controller makes of the rounded change, or the two would drift apart for good.
        return change, {name: np.asarray(kept.get(name, 0) + c) for name, c in change.items()}


def check_variates(update: Update, start: Weights) -> None:
    """Raise `WeightsError` unless the extras can change the variates of the tensors in `start`."""
    if update.extras:
        try:
            variates = {
                n: np.broadcast_to(working_dtype(x).type(), x.shape) for n, x in start.items()
            }
            check_structure(update.extras, variates, model_name="strategy")
        except WeightsError as error:
            raise WeightsError(f"extras: {error}") from None
    # c goes into every endpoint's gradients, which have the model's dtype and may be squared.
    for name, change in (update.extras or {}).items():
        like = start[name]
        most = min(largest_finite(like.dtype), math.sqrt(largest_finite(working_dtype(like))))
        if not is_within(update, most) and exceeds(change, most):
            raise WeightsError(
                f"the control variate of tensor {name!r} changes by more than {most:.3g}, "
                "which would overflow the other endpoints' training"
            )
