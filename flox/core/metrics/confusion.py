"""Precision, recall and F1, from counts that can be summed over batches and endpoints."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from flox.core.weights import Array

#: Beyond this, as for a language model's vocabulary, the counts would outgrow a reply.
MAX_COUNTED_CLASSES = 5_000
KINDS = ("true_positives", "false_positives", "false_negatives")


class Confusion:
    """The true positives, false positives and false negatives of each of a model's classes."""

    def __init__(self, classes: int) -> None:
        self._table = np.zeros((3, classes if classes <= MAX_COUNTED_CLASSES else 0), np.int64)

    def add(self, predicted: Array, labels: Array) -> None:
        """Count predictions against labels. Both are flat arrays of class numbers."""
        if classes := self._table.shape[1]:
            right = predicted == labels
            tallied = labels[right], predicted[~right], labels[~right]
            self._table += [np.bincount(part.astype(int), minlength=classes) for part in tallied]

    def counts(self) -> dict[str, float]:
        return {
            f"{kind}/{label}": count
            for kind, row in zip(KINDS, self._table.tolist(), strict=True)
            for label, count in enumerate(row)
        }


def is_count_of_a_class(name: str) -> bool:
    return name.startswith(tuple(f"{kind}/" for kind in KINDS))


def precision_recall_f1(counts: Mapping[str, float]) -> dict[str, float]:
    """The three scores of the second class of two, or else their means over the classes seen.

    Counts without a class, such as `true_positives` alone, are taken as they are. As in
    scikit-learn, a ratio of nothing is 0.
    """
    suffixes = [name.removeprefix(KINDS[0]) for name in counts if name.startswith(KINDS[0])]
    if sorted(suffixes) == ["/0", "/1"]:
        suffixes = ["/1"]
    table = np.array([[counts.get(kind + suffix, 0) for kind in KINDS] for suffix in suffixes])
    if not len(table):
        return {}
    hits, false_alarms, misses = (table[table.any(axis=1)] if table.any() else table).T
    fractions = {
        "precision": (hits, hits + false_alarms),
        "recall": (hits, hits + misses),
        "f1": (2 * hits, 2 * hits + false_alarms + misses),
    }
    return {
        name: float(np.mean(part / np.where(whole > 0, whole, 1)))
        for name, (part, whole) in fractions.items()
    }
