"""Assigning row numbers to endpoints. Each row is used once, and no endpoint is left empty."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

import numpy as np

from flox.core.arguments import real_number, whole_number
from flox.core.errors import ArrayError, DataError, SettingsError, suggest
from flox.core.weights import Array
from flox.datasets.classes import one_label_per_row

METHODS = ("iid", "dirichlet", "shards")
MAX_ENDPOINTS = 100_000
#: "dirichlet" draws one for each class at each endpoint.
MAX_PROPORTIONS = 20_000_000


@dataclass(frozen=True, eq=False)
class Partition:
    """Row numbers in ascending order: those of each endpoint, and those held out."""

    endpoints: list[Array]
    test: Array


def partition(
    y: Array,
    endpoints: int,
    method: str = "iid",
    alpha: float = 0.5,
    shards_per_endpoint: int = 2,
    test_fraction: float = 0.0,
    seed: int = 0,
) -> Partition:
    """Decide where each row goes. The arguments are those of `flox.datasets.split`."""
    endpoints = whole_number("endpoints", endpoints)
    alpha = real_number("alpha", alpha, above=0)
    shards_per_endpoint = whole_number("shards_per_endpoint", shards_per_endpoint)
    test_fraction = real_number("test_fraction", test_fraction, minimum=0, below=1)
    if method not in METHODS:
        raise SettingsError(f"unknown method {method!r}. {suggest(method, METHODS)}")
    rng = np.random.default_rng(whole_number("seed", seed, minimum=0))

    test_rows = max(1, round(len(y) * test_fraction)) if test_fraction else 0
    test, train = np.split(rng.permutation(len(y)), [test_rows])
    if endpoints > len(train):
        held_out = f" (after {len(test)} are held out for testing)" if len(test) else ""
        raise DataError(
            f"cannot split {len(train)} rows{held_out} over {endpoints} endpoints: "
            "each endpoint needs at least one row"
        )
    whole_number("endpoints", endpoints, limit=MAX_ENDPOINTS)
    if method == "iid":
        shares = np.array_split(train, endpoints)
    elif method == "dirichlet":
        shares = _dirichlet(_by_class(train, y, method), endpoints, alpha, rng)
    else:
        shares = _shards(_by_class(train, y, method), endpoints, shards_per_endpoint, rng)
    _fill_empty(shares)
    return Partition([np.sort(share) for share in shares], np.sort(test))


def _by_class(rows: Array, y: Array, method: str) -> list[Array]:
    """`rows` grouped by class, each group in the order it had."""
    try:
        labels = one_label_per_row(y)[rows]
    except ArrayError as error:
        cause = f"method {method!r} needs classes (only 'iid' does not), and {error.cause}"
        raise ArrayError("y", cause, error.example) from None
    _, sizes = np.unique(labels, return_counts=True)
    return np.split(rows[np.argsort(labels, kind="stable")], np.cumsum(sizes)[:-1])


def _dirichlet(
    classes: list[Array], endpoints: int, alpha: float, rng: np.random.Generator
) -> list[Array]:
    """Share each class out in proportions drawn from Dirichlet(alpha)."""
    if len(classes) * endpoints > MAX_PROPORTIONS:
        raise ArrayError(
            "y",
            f"{len(classes):,} classes times {endpoints:,} endpoints is past the limit of "
            f"{MAX_PROPORTIONS:,} for method 'dirichlet'. Use 'shards' or 'iid'",
        )
    proportions = _proportions((len(classes), endpoints), alpha, rng)
    owners = np.concatenate(
        [
            np.repeat(np.arange(endpoints), rng.multinomial(len(rows), shares))
            for rows, shares in zip(classes, proportions, strict=True)
        ]
    )
    by_owner = np.concatenate(classes)[np.argsort(owners, kind="stable")]
    return np.split(by_owner, np.cumsum(np.bincount(owners, minlength=endpoints))[:-1])


def _proportions(shape: tuple[int, int], alpha: float, rng: np.random.Generator) -> Array:
    """Rows drawn from Dirichlet(alpha). At a tiny alpha, NumPy 1.24's own draw never returns."""
    # Gamma(alpha) is Gamma(alpha + 1) * Uniform ** (1 / alpha); its logarithm cannot underflow.
    logs = np.log(rng.gamma(alpha + 1, size=shape))
    logs -= rng.exponential(size=shape) / max(alpha, 1e-300)
    gammas = np.exp(logs - logs.max(axis=1, keepdims=True))
    proportions: Array = gammas / gammas.sum(axis=1, keepdims=True)
    return proportions


def _shards(
    classes: list[Array], endpoints: int, per_endpoint: int, rng: np.random.Generator
) -> list[Array]:
    """Cut the rows, sorted by label, into equal shards, and assign these at random."""
    rows = np.concatenate(classes)
    per_endpoint = min(per_endpoint, len(rows) // endpoints)  # No shard may be empty.
    shards = np.array_split(rows, endpoints * per_endpoint)
    assigned = rng.permutation(len(shards)).reshape(endpoints, per_endpoint)
    return [np.concatenate([shards[shard] for shard in own]) for own in assigned]


def _fill_empty(shares: list[Array]) -> None:
    """Move a row of the largest share to each empty one. Drawing anew might never end."""
    by_size = sorted((-len(share), index) for index, share in enumerate(shares))
    for empty in [index for index, share in enumerate(shares) if not len(share)]:
        negated_size, largest = by_size[0]
        shares[empty], shares[largest] = shares[largest][-1:], shares[largest][:-1]
        heapq.heapreplace(by_size, (negated_size + 1, largest))
