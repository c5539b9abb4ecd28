"""FedNova's correction for unequal steps, paid out over several rounds.

FedNova stretches the change of an endpoint that took few steps as if more would have gone on in
the same line. Along the steep directions of a loss they would not, so with very unequal steps
it overshoots, and from a mean stretch of 2 it diverges. Spread out, the correction is stable,
and all of it still arrives, so the run ends where FedNova would.
"""

from __future__ import annotations

from collections.abc import Callable, Set

import numpy as np

from flox.aggregation.base import Aggregator
from flox.aggregation.changes import ChangeFold
from flox.aggregation.unrounded import PreciseFold, Unrounded
from flox.core.trainer import Update
from flox.core.weights import Weights

#: The stretch beyond 1 that one round may apply. Up to that, this is FedNova exactly.
_SAFE_EXCESS = 0.25
#: So that a round without the slowest endpoint does not pay out all that is owed at once.
_RATE_GROWTH = 1.25


class GradualNova(PreciseFold):
    def __init__(
        self,
        aggregator: Aggregator,
        model: Weights,
        trained: Set[str],
        state: Weights,
        has_room: Callable[[Weights], bool] = lambda _: True,
    ) -> None:
        super().__init__(model)
        self.state = state
        self.is_cut = False
        self._has_room = has_room
        self._trained = [name for name in model if name in trained]
        self._normalized = ChangeFold(aggregator, model, trained, has_room, per_step=True)
        self._plain = ChangeFold(aggregator, model, trained, has_room, per_step=False)

    def add(self, update: Update, start: Weights, staleness: int) -> None:
        self._normalized.add(update, start, staleness)
        self._plain.add(update, start, staleness)

    def unrounded(self) -> Unrounded:
        """The aggregate. `state` is replaced by the next."""
        aggregate, normalized = self._plain.unrounded(), self._normalized.unrounded().offsets
        plain = {name: aggregate.offsets[name] for name in self._trained}
        earlier = {
            n: self.state.get(f"owed/{n}", np.zeros(d.shape, d.dtype)) for n, d in plain.items()
        }
        owed = {name: earlier[name] + (normalized[name] - d) for name, d in plain.items()}
        stretch = self._normalized.stretch
        # All that is owed will be paid, so there must be room for it now.
        fits = stretch <= 1 or all(self._has_room({n: d + owed[n]}) for n, d in plain.items())
        if self._normalized.is_cut or not fits:
            self.is_cut, owed, stretch = True, earlier, 1.0
        safe_rate = _SAFE_EXCESS / max(stretch - 1, _SAFE_EXCESS)
        rate = min(safe_rate, _RATE_GROWTH * float(self.state.get("rate", 1)))
        state = {"rate": np.array(rate)}
        for name, change in plain.items():
            change += rate * owed[name]
            state[f"owed/{name}"] = (1 - rate) * owed[name]
        self.state = state
        return aggregate
