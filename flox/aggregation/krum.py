"""The one update that lies closest to the others (Blanchard et al., 2017)."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from flox.aggregation.base import Fold, note_begun
from flox.aggregation.stack import SLICE_VALUES, Stack
from flox.aggregation.unrounded import PreciseFold, Unrounded
from flox.core.arguments import whole_number
from flox.core.trainer import Update
from flox.core.weights import Array, Weights, is_integral

#: Distances are worked out from products, and lose their digits below this share of one.
_LEAST_TRUSTED = 1e-8


@dataclass(frozen=True)
class Krum:
    """Picks, of n updates, the one with the least squared distance to its n - faulty - 2 nearest.

    Args:
        faulty: How many bad updates it withstands. A round needs faulty + 3 updates.
    """

    faulty: int = 1

    takes_either: ClassVar[bool] = True
    takes_short_floats: ClassVar[bool] = True

    def __post_init__(self) -> None:
        whole_number("faulty", self.faulty, minimum=0)

    @property
    def min_updates(self) -> int:
        """The fewest updates that a round needs."""
        return int(self.faulty) + 3

    def begin(self, model: Weights) -> Fold:
        """Start on the updates that were trained from `model`."""
        note_begun(self)
        return _KrumFold(model, int(self.faulty))


class _KrumFold(PreciseFold):
    def __init__(self, model: Weights, faulty: int) -> None:
        super().__init__(model)
        self._faulty = faulty
        self._stack = Stack(model)

    def _add(self, update: Update) -> None:
        self._stack.add(update.weights)

    def _unrounded(self) -> Unrounded:
        with closing(self._stack), np.errstate(all="ignore"):
            best, is_sure = self._best(self._model)
            if not is_sure:  # The updates lie far closer to each other than to the model.
                best, _ = self._best(best)
            return Unrounded(best)

    def _best(self, origin: Weights) -> tuple[Weights, bool]:
        count = self._stack.count
        height, nearest = max(1, SLICE_VALUES // count), count - self._faulty - 2
        # The products are the only array of updates x updates. The rest goes by bands of rows.
        bands = [slice(start, start + height) for start in range(0, count, height)]
        products, scores = self._products(origin, bands), np.empty(count)
        squares = products.diagonal()
        for band in bands:
            distances = squares[band, None] + squares - 2 * products[band]
            distances[~np.isfinite(distances)] = np.inf
            np.fill_diagonal(distances[:, band], np.inf)
            distances.sort(axis=1)
            scores[band] = distances[:, :nearest].sum(axis=1)
        best = int(scores.argmin())
        return self._stack.weights(best), scores[best] >= _LEAST_TRUSTED * nearest * squares[best]

    def _products(self, origin: Weights, bands: list[slice]) -> Array:
        products = np.zeros((self._stack.count, self._stack.count))
        for name, tensor in origin.items():
            if is_integral(tensor):  # A counter of batches would outweigh the whole model.
                continue
            for stretch, rows in self._stack.slices(name):
                changes = rows.astype(np.float64)
                changes -= tensor.reshape(-1)[stretch].astype(np.float64)
                for band in bands:
                    products[band] += changes[band] @ changes.T
        return products
