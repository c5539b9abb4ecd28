"""Setting the leaves of the last round's trees from the rows of all sites.

A site's own leaves follow its own rows, and pull the model apart where the sites differ. So in the
next round each site sums the gradients and hessians of its rows in every one of those leaves, and
the controller gives each leaf the value that XGBoost would give it on the pooled rows.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import xgboost

from flox.core.errors import WeightsError
from flox.core.weight_checks import check_finite, check_structure
from flox.core.weights import Array, Weights
from flox.trainers.xgboost.boosters import booster_of
from flox.trainers.xgboost.data import TreeData
from flox.trainers.xgboost.forest import LEAF, MAX_LEAF, Forest
from flox.trainers.xgboost.parameters import TreeParameters, fewest_rows

#: Rows go through the trees in batches of this many pairs of a row and a tree, about 100 MB.
_BATCH_PAIRS = 2**21


def leaf_sums(
    model: Forest, rows: TreeData, margins: Array, parameters: TreeParameters, threads: int
) -> Array:
    """The gradient and the hessian in each node of the last round, as they were before that round.

    `margins` are the rows' raw scores under the whole model. A split's sums are 0.
    """
    trees = model.last_round()
    sizes, outputs, values = (trees.columns[n] for n in ("tree_nodes", "tree_output", "value"))
    booster, starts = booster_of(trees, threads), np.cumsum(sizes) - sizes
    adds_to = outputs[:, None] == np.arange(model.outputs)
    margins, sums = margins.reshape(rows.count, -1), np.zeros((2, len(values)))
    counts = np.zeros(len(values), np.int64)
    size = max(1, _BATCH_PAIRS // len(sizes))
    for batch in (slice(start, start + size) for start in range(0, rows.count, size)):
        leaves = booster.predict(xgboost.DMatrix(rows.x[batch], nthread=threads), pred_leaf=True)
        nodes = starts + leaves.reshape(-1, len(sizes)).astype(np.int64)
        counts += np.bincount(nodes.ravel(), minlength=len(counts))
        before = margins[batch] - values[nodes].astype(np.float64) @ adds_to
        for total, of_rows in zip(sums, parameters.derivatives(before, rows.y[batch]), strict=True):
            total += np.bincount(nodes.ravel(), of_rows[:, outputs].ravel(), len(total))
    # Whoever asks for large leaves does not want the sums of a few rows to leave either.
    sums[:, sums[1] < parameters.number("min_child_weight", default=0)] = 0
    sums[:, counts < fewest_rows()] = 0
    return sums.astype(np.float32)


class PooledLeaves:
    """Adds up the sites' `leaf_sums`, which come in an update's extras with the round's rate."""

    def __init__(self, model: Forest, parameters: TreeParameters) -> None:
        self._model, self._parameters = model, parameters
        self._trees = model.last_round().columns
        self._sums = np.zeros((2, len(self._trees["value"])))
        self._rates: list[float] = []
        self._rows: list[int] = []

    def add(self, extras: Weights, rows: int) -> None:
        """Raises `WeightsError`, and changes nothing, unless the sums are sound."""
        like = {"leaf_sums": self._sums.astype(np.float32), "rate": np.zeros((), np.float32)}
        check_structure(extras, like)
        check_finite(extras)
        if (extras["leaf_sums"][1] < 0).any() or not 0 <= extras["rate"] <= 1:
            raise WeightsError("a leaf's hessian is negative, or the rate is not from 0 to 1")
        self._sums += extras["leaf_sums"]
        self._rates.append(float(extras["rate"]))
        self._rows.append(rows)

    def model(self) -> Forest:
        """The model with those leaves. Its last trees share one step, in proportion to cover."""
        if not self._rates:
            return self._model
        trees, sizes = self._trees, self._trees["tree_nodes"]
        covers, outputs = trees["cover"][np.cumsum(sizes) - sizes], trees["tree_output"]
        shares = covers / np.bincount(outputs, covers)[outputs].clip(np.finfo(np.float32).tiny)
        rate = np.average(self._rates, weights=self._rows)
        leaves = rate * shares.repeat(sizes) * self._parameters.leaf_values(*self._sums)
        values = self._model.columns["value"].copy()
        is_leaf = trees["feature"] == LEAF
        values[-len(leaves) :][is_leaf] = leaves[is_leaf].clip(-MAX_LEAF, MAX_LEAF)
        return replace(self._model, columns=self._model.columns | {"value": values})
