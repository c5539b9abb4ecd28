"""Cutting one data set into a folder for each endpoint."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from flox.core.errors import DataError
from flox.core.weights import Array
from flox.datasets.arrays import as_features, as_rows, check_same_length
from flox.datasets.listing import listed
from flox.datasets.mapped import WatchedFiles
from flox.datasets.npy import write_rows
from flox.datasets.npz import write_npz_rows
from flox.datasets.partitions import partition
from flox.datasets.sparse import is_sparse, write_sparse_rows

TEST_FOLDER = "test"


def split(
    x: Any,
    y: Any,
    output_dir: str | os.PathLike[str],
    *,
    endpoints: int,
    method: str = "iid",
    alpha: float = 0.5,
    shards_per_endpoint: int = 2,
    test_fraction: float = 0.0,
    seed: int = 0,
) -> list[Path]:
    """Split one data set into `site-0/`, `site-1/`, ..., a folder for each endpoint.

    Each row is used once, and no endpoint is left empty. After an error, nothing is left behind.

    Args:
        x: The features: an array, a dict of arrays or a sparse matrix. It may be memory-mapped.
        y: The labels or targets, one for each row of `x`.
        output_dir: Where the folders go. One that holds an earlier split is refused.
        endpoints: The number of folders.
        method: "iid" for equal random shares, or "dirichlet" or "shards" for uneven classes.
        alpha: For "dirichlet". The smaller it is, the more unevenly each class is shared out.
        shards_per_endpoint: For "shards": how many slices of the rows, sorted by label, each gets.
        test_fraction: The share of the rows that is first held out, in `test/`.
        seed: The same seed gives the same files.

    Returns:
        The endpoints' folders, in order.
    """
    sources = WatchedFiles((x, y))
    labels = as_rows(y, "y")
    features = _checked_features(x, labels)
    rows = partition(labels, endpoints, method, alpha, shards_per_endpoint, test_fraction, seed)
    sites = {f"site-{index}": share for index, share in enumerate(rows.endpoints)}
    output = Path(output_dir).expanduser()
    with (
        staged_split(output, r"site-\d+", with_test=len(rows.test) > 0) as staging,
        sources.unchanged(),
    ):
        for name, share in sites.items():
            _write(staging / name, "train", features, labels, share)
        if len(rows.test):
            _write(staging / TEST_FOLDER, "test", features, labels, rows.test)
    return [output / name for name in sites]


@contextmanager
def staged_split(output: Path, sites: str, *, with_test: bool) -> Iterator[Path]:
    """Where to write a split's folders. `sites` is the pattern of an earlier split's names."""
    try:
        _refuse_earlier_split(output, sites, with_test=with_test)
        with _all_or_nothing(output) as staging:
            yield staging
    except OSError as error:
        raise DataError(f"cannot write to {output}: {error.strerror or error}") from error


def _checked_features(x: Any, labels: Array) -> Any:
    if not (isinstance(x, Mapping) and x):
        features = as_features(x)
        check_same_length(features, labels)
        return features
    arrays = {str(key): as_rows(values, "x") for key, values in x.items()}
    for array in arrays.values():
        check_same_length(array, labels)
    return arrays


def _refuse_earlier_split(output: Path, sites: str, *, with_test: bool) -> None:
    names = sorted(path.name for path in output.iterdir()) if output.exists() else []
    taken = [n for n in names if re.fullmatch(sites, n) or (with_test and n == TEST_FOLDER)]
    if taken:
        raise DataError(
            f"{output} already holds {listed(taken)}, and a split never overwrites or mixes "
            "with another. Choose another folder, or delete those."
        )


@contextmanager
def _all_or_nothing(output: Path) -> Iterator[Path]:
    """A hidden folder whose entries move into `output` if the block succeeds, and vanish if not."""
    with ExitStack() as undo:
        for folder in reversed([output, *output.parents]):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, folder)
        with tempfile.TemporaryDirectory(prefix=".splitting-", dir=output) as staging:
            yield Path(staging)
            for entry in sorted(Path(staging).iterdir()):
                undo.callback(shutil.rmtree, entry.rename(output / entry.name))
        undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _write(folder: Path, suffix: str, x: Any, y: Array, rows: Array) -> None:
    folder.mkdir()
    for part, values in (("x", x), ("y", y)):
        if isinstance(values, dict):
            write_npz_rows(folder / f"{part}_{suffix}.npz", values, rows)
        elif is_sparse(values):
            write_sparse_rows(folder / f"{part}_{suffix}.npz", values, rows)
        else:
            with (folder / f"{part}_{suffix}.npy").open("wb") as file:
                write_rows(file, values, rows)
