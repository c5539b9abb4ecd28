"""SciPy's sparse matrices as features. SciPy is imported only for a file that holds one."""

from __future__ import annotations

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from flox.core.errors import DataError


def is_sparse(value: object) -> bool:
    scipy_sparse = sys.modules.get("scipy.sparse")
    return scipy_sparse is not None and bool(scipy_sparse.issparse(value))


def are_sparse_keys(keys: Collection[str]) -> bool:
    """Whether an archive with these keys was written by `scipy.sparse.save_npz`."""
    own = {"format", "shape", "data"}
    indices = {"indices", "indptr", "row", "col", "coords", "offsets", "_is_array"}
    return own < set(keys) <= own | indices


def read_sparse(path: Path) -> Any:
    """The matrix in the format that it was saved in, which takes no more memory than the file."""
    try:
        from scipy import sparse
    except ImportError:
        raise DataError(
            f"{path} holds a SciPy sparse matrix, but SciPy is not installed here. "
            "Install scipy, or save matrix.toarray() with numpy.save."
        ) from None
    try:
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):  # An index out of range would crash the process.
            matrix.check_format(full_check=True)
    except (ValueError, TypeError, KeyError, AttributeError, NotImplementedError, OverflowError):
        raise DataError(f"{path} holds a damaged SciPy sparse matrix. Save it again.") from None
    if len(matrix.shape) != 2 or not matrix.shape[0]:
        raise DataError(f"{path} holds a sparse matrix of shape {matrix.shape}, not rows")
    return matrix


def write_sparse_rows(path: Path, matrix: Any, rows: Any) -> None:
    from scipy import sparse

    sparse.save_npz(path, matrix[rows], compressed=False)
