"""The area under the ROC curve, from histograms that can be summed over endpoints."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt

from flox.core.errors import ArrayError
from flox.core.weights import Array

#: Counts with this prefix come close to single rows' scores, so a site's policy may refuse them.
HISTOGRAM_PREFIX = "flox/histogram/"
_PREFIXES = (f"{HISTOGRAM_PREFIX}logit/0/", f"{HISTOGRAM_PREFIX}logit/1/")

#: Bins for each class. They hold equal shares of its rows, so whatever the scores are, no row
#: moves past more than one part in `BINS` of the others, and the AUC is off by at most that.
BINS = 4096
# Logits are binned finely each time this many have gathered, which bounds the memory.
_BUFFERED = 1 << 21
_FINE_BINS = 8 * BINS


class LogitHistogram:
    """The scores that a model gave to the rows of two classes. Its `counts()` give `auc`."""

    def __init__(self) -> None:
        self._classes = (_Bins(), _Bins())

    def add(self, logits: npt.ArrayLike, labels: npt.ArrayLike) -> None:
        """Count a batch of rows.

        Args:
            logits: Each row's score for class 1. Probabilities would round to 0 and 1.
            labels: Each row's class, 0 or 1.
        """
        with np.errstate(over="ignore"):
            scores, classes = np.asarray(logits, np.float32).ravel(), np.ravel(labels)
        if len(scores) != len(classes):
            raise ArrayError(
                "y", f"auc needs one score for each label, not {len(scores)} for {len(classes)}"
            )
        if not np.isin(classes, (0, 1)).all():
            raise ArrayError("y", "auc needs two classes, labelled 0 and 1")
        for label, bins in enumerate(self._classes):
            bins.add(scores[classes == label])

    def counts(self) -> dict[str, float]:
        """Return the histogram, to be added to `Evaluation.counts`."""
        return {
            f"{prefix}{logit!s}": int(count)
            for prefix, bins in zip(_PREFIXES, self._classes, strict=True)
            for logit, count in zip(*bins.result(), strict=True)
        }


def has_logits(counts: Mapping[str, float]) -> bool:
    return any(name.startswith(_PREFIXES) for name in counts)


def on_fixed_bins(counts: Mapping[str, float]) -> dict[str, float]:
    """The counts with each logit cut to 9 significant bits, so that all sites share their bins."""
    binned: dict[str, float] = defaultdict(int)
    for name, count in counts.items():
        if name.startswith(_PREFIXES):
            prefix, _, logit = name.rpartition("/")
            fraction, exponent = np.frexp(float(logit))
            name = f"{prefix}/{np.ldexp(np.round(fraction * 512) / 512, exponent):.4g}"
        binned[name] += count
    return binned


def auc(counts: Mapping[str, float]) -> dict[str, float]:
    """The AUC, in which ties count half as in scikit-learn. One class alone has none."""
    (negative, negatives), (positive, positives) = (_read(counts, prefix) for prefix in _PREFIXES)
    if not (negatives.sum() > 0 and positives.sum() > 0):
        return {}
    if np.isnan(negative).any() or np.isnan(positive).any():
        return {"auc": math.nan}
    below = np.concatenate([[0], np.cumsum(negatives)])
    under, up_to = (below[np.searchsorted(negative, positive, side)] for side in ("left", "right"))
    return {"auc": float(positives @ (under + up_to) / (2 * below[-1] * positives.sum()))}


def _read(counts: Mapping[str, float], prefix: str) -> tuple[Array, Array]:
    """One class's logits in rising order, and the count at each."""
    pairs = [(float(k[len(prefix) :]), n) for k, n in counts.items() if k.startswith(prefix)]
    table = np.array(pairs, np.float64).reshape(-1, 2)
    logits, rows = table[np.argsort(table[:, 0])].T
    return logits, rows


class _Bins:
    """One class's logits."""

    def __init__(self) -> None:
        self._binned: list[tuple[Array, Array]] = []
        self._buffer: list[Array] = [np.empty(0, np.float32)]
        self._buffered = 0

    def add(self, logits: Array) -> None:
        self._buffer.append(logits)
        self._buffered += len(logits)
        if self._buffered >= _BUFFERED:
            self._binned.append(_equal_bins(*self._buffer_counted(), _FINE_BINS))
            self._buffer, self._buffered = [np.empty(0, np.float32)], 0

    def result(self) -> tuple[Array, Array]:
        parts = [*self._binned, self._buffer_counted()]
        logits, position = np.unique(np.concatenate([p[0] for p in parts]), return_inverse=True)
        rows = np.bincount(position, np.concatenate([p[1] for p in parts]))
        return _equal_bins(logits, rows, BINS)

    def _buffer_counted(self) -> tuple[Array, Array]:
        return np.unique(np.concatenate(self._buffer), return_counts=True)


def _equal_bins(logits: Array, rows: Array, bins: int) -> tuple[Array, Array]:
    """Sorted `logits` with their `rows`, as at most `bins` bins, each named by its median."""
    if len(logits) <= bins:
        return logits, rows
    ranks = np.cumsum(rows)
    edges = np.linspace(0, ranks[-1], bins + 1).round()
    medians = np.searchsorted(ranks, (edges[:-1] + edges[1:]) / 2)
    if np.isnan(logits[-1]):
        medians[-1] = len(logits) - 1  # Even one NaN must show.
    kept, position = np.unique(medians, return_inverse=True)
    return logits[kept], np.bincount(position, np.diff(edges))
