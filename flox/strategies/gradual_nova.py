"""FedNova's correction for unequal steps, paid out over several rounds.

FedNova stretches the change of an endpoint that took few steps as if more would have gone on in
the same line. Along the steep directions of a loss they would not, so with very unequal steps
it overshoots, and from a mean stretch of 2 it diverges. Spread out, the correction is stable,
and all of it still arrives, so the run ends where FedNova would.
"""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from flox.core.trainer import Update
from flox.core.weights import Weights
from flox.strategies.changes import ChangeFold
from flox.strategies.protocols import Aggregator
from flox.strategies.unrounded import PreciseFold, Unrounded

#: The stretch beyond 1 that one round may apply. Up to that, this is FedNova exactly.
_SAFE_EXCESS = 0.25
#: So that a round without the slowest endpoint does not pay out all that is owed at once.
_RATE_GROWTH = 1.25


class GradualNova(PreciseFold):
    def __init__(
        self, aggregator: Aggregator, model: Weights, trained: Set[str], state: Weights
    ) -> None:
        super().__init__(model)
        self.state = state
        self._trained = [name for name in model if name in trained]
        self._normalized = ChangeFold(aggregator, model, trained, per_step=True)
        self._plain = ChangeFold(aggregator, model, trained, per_step=False)

    def add(self, update: Update, start: Weights, staleness: int) -> None:
        self._normalized.add(update, start, staleness)
        self._plain.add(update, start, staleness)

    def unrounded(self) -> Unrounded:
        """The aggregate. `state` is replaced by the next."""
        aggregate, normalized = self._plain.unrounded(), self._normalized.unrounded().offsets
        safe_rate = _SAFE_EXCESS / max(self._normalized.stretch - 1, _SAFE_EXCESS)
        rate = min(safe_rate, _RATE_GROWTH * float(self.state.get("rate", 1)))
        state = {"rate": np.array(rate)}
        for name in self._trained:
            plain = aggregate.offsets[name]
            owed = self.state.get(f"owed/{name}", 0) + (normalized[name] - plain)
            plain += rate * owed
            state[f"owed/{name}"] = (1 - rate) * owed
        self.state = state
        return aggregate
