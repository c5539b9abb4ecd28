"""Refusing a run for which the controller has too little memory, before the system kills it."""

from __future__ import annotations

from collections.abc import Set

from flox.aggregation.base import held_by
from flox.controller.setup.compatibility import Combination
from flox.core.errors import SettingsError
from flox.core.system.allocation import free_memory, has_free_memory
from flox.core.weights import Weights, size_in_bytes, trained_tensors, working_dtype
from flox.display.wording import size
from flox.runs.checkpoints import Checkpoint


def check_room_for_rounds(parts: Combination, start: Checkpoint, buffers: Set[str]) -> None:
    """Raise unless what rounds add to the checkpoint `start` fits. It counts the least."""
    trained = trained_tensors(start.weights, buffers).values()
    one_sum = sum(a.size * working_dtype(a).itemsize for a in trained)
    strategy = parts.strategy
    users = strategy, parts.fold_type, strategy.aggregator, *held_by(strategy.aggregator)
    copies = 1 + sum(getattr(user, "extra_copies", 0) for user in users)
    # Short floats need their next values beside the sum, and remainders in float32.
    for_short_floats = sum(3 * a.nbytes for a in trained if a.itemsize == 2)
    needed = copies * one_sum + for_short_floats - size_in_bytes(start.strategy_state)
    needed += size_in_bytes(start.weights) if parts.compression else 0  # A decoded update.
    advice = ", or use FedAvg with the default schedule, which needs least" if copies > 1 else ""
    check_room(start.weights, needed, advice)


def check_room(model: Weights, needed: int, advice: str = "") -> None:
    """Raise unless `needed` bytes are free, beside the `model` that is in memory already."""
    if not has_free_memory(needed):
        raise SettingsError(
            f"the model takes {size(size_in_bytes(model))}, and the controller needs at least "
            f"{size(needed)} more to train it, but has {size(free_memory())} free. Give it more "
            f"memory, or share fewer tensors, as with LoRA and share_frozen=False{advice}"
        )
