"""Trees as plain arrays: their format, and the checks that they pass before anything reads them.

A tree lists its nodes level by level, so the children of its k-th split are its nodes 2k + 1 and
2k + 2. With no indices stored, no input can hold a cycle or a node with two parents.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flox.core.errors import WeightsError
from flox.core.weight_checks import check_finite, check_structure
from flox.core.weights import GROWING, Array, Weights, as_weights

FORMAT_VERSION = 1
#: A model stores the place of its objective in this list, so new ones go at the end.
OBJECTIVES = ("reg:squarederror", "binary:logistic", "multi:softprob", "multi:softmax")
#: The feature of a node that is no split.
LEAF = -1

#: XGBoost goes through a tree by recursion.
MAX_DEPTH = 256
MAX_CLASSES = 10_000
MAX_FEATURES = 2**24
#: Each task writes the whole model out for XGBoost, which takes about 400 bytes a node.
MAX_NODES = 2**23
#: The leaves of all the trees that a model can have then still add up within float32.
MAX_LEAF = 1e30

_HEADER = ("format_version", "objective", "outputs", "features")
NODE_COLUMNS = {
    "feature": np.int32,
    "value": np.float32,  # A split sends what is less than this to the left. A leaf adds it.
    "missing_goes_left": np.uint8,
    "gain": np.float32,
    "cover": np.float32,
}
_COLUMNS = {"round_trees": np.int32, "tree_nodes": np.int32, "tree_output": np.int32} | NODE_COLUMNS


@dataclass(frozen=True)
class Forest:
    """A model, or the trees that one site adds to it.

    `columns` has an entry for each round, tree or node: the round's number of trees, the tree's
    number of nodes and the class that it scores, and the `NODE_COLUMNS`.
    """

    objective: str
    #: The scores of a row: one for each class of a multi-class model, and otherwise one.
    outputs: int
    features: int
    base_score: float
    columns: Weights

    @classmethod
    def from_weights(
        cls, weights: Weights, *, max_nodes: int = MAX_NODES, max_depth: int = MAX_DEPTH
    ) -> Forest:
        """Raises `WeightsError` unless the arrays are sound trees within the limits."""
        weights = as_weights(weights)
        version = weights.get("format_version", FORMAT_VERSION)
        if not np.array_equal(version, FORMAT_VERSION):
            raise WeightsError(f"this flox cannot read trees of format {version!s:.20}")
        check_structure(weights, cls(OBJECTIVES[0], 1, 1, 0, {}).as_weights(), may_grow=True)
        columns = {name: weights[GROWING + name] for name in _COLUMNS}
        if (nodes := max(map(len, columns.values()))) > max_nodes:
            raise WeightsError(f"the trees have {nodes:,} nodes; the limit is {max_nodes:,}")
        check_finite(weights)
        _check_range("the objective", weights["objective"], 0, len(OBJECTIVES) - 1)
        _check_range("the number of classes", weights["outputs"], 1, MAX_CLASSES)
        _check_range("the number of features", weights["features"], 1, MAX_FEATURES)
        objective, outputs, features = (int(weights[name]) for name in _HEADER[1:])
        forest = cls(
            OBJECTIVES[objective], outputs, features, float(weights["base_score"]), columns
        )
        forest._check_values()
        forest._check_shapes(max_depth)
        return forest

    def as_weights(self) -> Weights:
        header = FORMAT_VERSION, OBJECTIVES.index(self.objective), self.outputs, self.features
        return {
            **{name: np.array(n, np.int64) for name, n in zip(_HEADER, header, strict=True)},
            "base_score": np.array(self.base_score, np.float32),
            **{
                GROWING + name: np.asarray(self.columns.get(name, ()), dtype)
                for name, dtype in _COLUMNS.items()
            },
        }

    def extended(self, additions: Sequence[Forest], shares: Sequence[float]) -> Forest:
        """The model with one more round: the trees of `additions`, whose leaves are scaled."""
        parts = [self.columns]
        for addition, share in zip(additions, shares, strict=True):
            value, is_leaf = addition.columns["value"], addition.columns["feature"] == LEAF
            parts.append(addition.columns | {"value": np.where(is_leaf, value * share, value)})
        columns = {name: np.concatenate([part[name] for part in parts]) for name in _COLUMNS}
        added = sum(len(addition.columns["tree_nodes"]) for addition in additions)
        columns["round_trees"] = np.append(self.columns["round_trees"], added)
        if len(columns["value"]) > MAX_NODES:
            raise WeightsError(f"the trees would have more than the limit of {MAX_NODES:,} nodes")
        return Forest(self.objective, self.outputs, self.features, self.base_score, columns)

    def last_round(self) -> Forest:
        """The trees of the last round alone, or none if there is no round."""
        columns, rounds = self.columns, self.columns["round_trees"]
        trees = slice(rounds[:-1].sum(), None)
        nodes = slice(columns["tree_nodes"][: trees.start].sum(), None)
        last = {name: columns[name][nodes if name in NODE_COLUMNS else trees] for name in _COLUMNS}
        return replace(self, columns=last | {"round_trees": rounds[-1:]})

    def _check_values(self) -> None:
        columns = self.columns
        _check_range("a round's number of trees", columns["round_trees"], 1, MAX_NODES)
        _check_range("a tree's number of nodes", columns["tree_nodes"], 1, MAX_NODES)
        trees, nodes = (columns[name].sum(dtype=np.int64) for name in ("round_trees", "tree_nodes"))
        lengths = dict.fromkeys(("tree_nodes", "tree_output"), trees)
        for name, length in (lengths | dict.fromkeys(NODE_COLUMNS, nodes)).items():
            if len(columns[name]) != length:
                raise WeightsError(f"{name} has {len(columns[name]):,} entries, not {length:,}")
        _check_range("a tree's class", columns["tree_output"], 0, self.outputs - 1)
        _check_range("a split's feature", columns["feature"], LEAF, self.features - 1)
        _check_range("the side of missing values", columns["missing_goes_left"], 0, 1)
        _check_range("a node's cover", columns["cover"], 0, np.inf)
        _check_range("a leaf", columns["value"][columns["feature"] == LEAF], -MAX_LEAF, MAX_LEAF)

    def _check_shapes(self, max_depth: int) -> None:
        """Go down all trees at once, a level at a time. Each must end exactly at its last node."""
        sizes = self.columns["tree_nodes"].astype(np.int64)
        starts = np.cumsum(sizes) - sizes
        splits_before = np.append(0, np.cumsum(self.columns["feature"] != LEAF))
        reached = np.ones_like(sizes)
        for _ in range(max_depth + 1):
            below = 1 + 2 * (splits_before[starts + reached] - splits_before[starts])
            if (below > sizes).any():
                raise WeightsError("a tree has a split whose children are missing")
            if (below == reached).all():
                break
            reached = below
        else:
            raise WeightsError(f"a tree is deeper than the limit of {max_depth}")
        if (reached < sizes).any():
            raise WeightsError("a tree has nodes that no split leads to")


def _check_range(what: str, values: Array, least: float, most: float) -> None:
    if ((values < least) | (values > most)).any():
        raise WeightsError(f"{what} is outside the range from {least:,} to {most:,}")
