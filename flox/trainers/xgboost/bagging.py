"""Adding the sites' new trees to the model."""

from __future__ import annotations

from flox.core.errors import WeightsError
from flox.core.trainer import Update
from flox.core.weights import Weights, copy_of
from flox.trainers.xgboost.forest import Forest
from flox.trainers.xgboost.leaves import PooledLeaves
from flox.trainers.xgboost.parameters import TreeParameters

#: With at most 25 bytes a node, an update of this size stays within what any strategy takes.
MAX_UPDATE_NODES = 2**19


class TreeBagging:
    """The aggregator for trees. A round adds the mean of what the sites' new trees predict.

    Every site corrects the same error, so the plain sum of their trees would overshoot by the
    number of sites. Each site's leaves are therefore scaled by its share of the round's rows.
    They last for one round, and are then replaced by `PooledLeaves`.
    """

    one_update_per_endpoint = False

    def __init__(self, parameters: TreeParameters) -> None:
        self._parameters = parameters

    def begin(self, model: Weights) -> _BaggingFold:
        return _BaggingFold(self._parameters.checked_model(model), self._parameters)


class _BaggingFold:
    def __init__(self, model: Forest, parameters: TreeParameters) -> None:
        self._model = model
        self._max_depth = parameters.max_depth
        self._leaves = PooledLeaves(model, parameters)
        self._additions: list[Forest] = []
        self._rows: list[int] = []

    def add(self, update: Update) -> None:
        weights = copy_of(update.weights)  # The reply's memory is used again.
        trees = Forest.from_weights(weights, max_nodes=MAX_UPDATE_NODES, max_depth=self._max_depth)
        for name in ("objective", "outputs", "features", "base_score"):
            if getattr(trees, name) != getattr(self._model, name):
                raise WeightsError(f"the trees and the model differ in their {name}")
        if len(trees.columns["round_trees"]) != 1:
            raise WeightsError("an update must hold the new trees of one round")
        if update.extras:
            self._leaves.add(update.extras, update.samples_count)
        self._additions.append(trees)
        self._rows.append(update.samples_count)

    def result(self) -> Weights:
        total = sum(self._rows)
        shares = [rows / total for rows in self._rows]
        return self._leaves.model().extended(self._additions, shares).as_weights()
