"""The controller's half of a run, without endpoints, so that thousands of updates are quick."""

from fractions import Fraction

import ml_dtypes
import numpy as np

import flox
from flox.core.errors import WeightsError
from flox.runs.checkpoints import Checkpoint
from flox.strategies.server_step import ServerStep

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
BALANCED = flox.Synchronous(balance=True)
ASYNCHRONOUS = flox.Asynchronous(buffer_size=5)


class Server:
    def __init__(self, strategy, model, schedule=None, buffers=()):
        self.latest = Checkpoint(0, model)
        self._strategy = strategy
        self._fold_type = (schedule or flox.Synchronous()).fold_type(strategy)
        self._buffers = set(buffers)

    @property
    def model(self):
        return self.latest.weights

    def open(self):
        number, state = self.latest.round + 1, self.latest.strategy_state
        return ServerStep(self._strategy, number, self.model, state, self._buffers)

    def play(self, updates, stale=None):
        """Return why each rejected update was, by place. `stale` gives some a start and an age."""
        step, rejected = self.open(), {}
        step.begin(self._fold_type, selected=len(updates))
        for place, update in enumerate(updates):
            try:
                step.add(str(place), update, *(stale or {}).get(place, (self.model, 0)))
            except WeightsError as error:
                rejected[place] = str(error)
        weights, state = step.result()
        self.latest = Checkpoint(self.latest.round + 1, weights, strategy_state=state)
        return rejected

    def shifted(self, change, count=1, steps=1, **options):
        weights = {n: np.asarray(w.astype(float) + change, w.dtype) for n, w in self.model.items()}
        return flox.Update(weights, count, steps=steps, **options)


def last_place(dtype):
    """A unit in the last place of numbers from 1 to 2."""
    return float(ml_dtypes.finfo(dtype).eps)


def exact_mean(values, counts):
    return sum(Fraction(float(v)) * n for v, n in zip(values, counts, strict=True)) / sum(counts)


def bits(weights):
    return {name: (w.dtype, w.shape, w.tobytes()) for name, w in weights.items()}
