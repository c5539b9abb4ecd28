"""Telling a file's format from its first bytes, since its suffix may be wrong."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Literal

from flox.core.errors import DataError

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # The second starts an archive with no members.

_HEAD_BYTES = 512
_CONVERT = "Load it yourself and write it with numpy.save."
_UNPACK = "Unpack it first."

# The first bytes of files that get mistaken for arrays, with what they are and what to do.
_LOOKALIKES: list[tuple[bytes | tuple[bytes, ...], str, str]] = [
    (b"version https://git-lfs", "a Git LFS pointer", "Fetch the data with `git lfs pull`."),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle, never unpickled", _CONVERT),
    (b"\x89HDF\r\n\x1a\n", "an HDF5 file", _CONVERT),
    (b"MATLAB ", "a MATLAB file", _CONVERT),
    (b"PAR1", "a Parquet file", _CONVERT),
    (b"\x1f\x8b", "a gzip file", _UNPACK),
    (b"\xfd7zXZ\x00", "an xz file", _UNPACK),
    (b"\x28\xb5\x2f\xfd", "a Zstandard file", _UNPACK),
]


def file_format(path: Path) -> Literal["npy", "npz"]:
    """Which of NumPy's formats the file has. If neither, the error says what it looks like."""
    with path.open("rb", buffering=0) as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(NPY_MAGIC):
        return "npy"
    if head.startswith(ZIP_MAGICS):
        return "npz"
    if not head:
        raise DataError(f"{path} is empty (0 bytes), so it is not a .npy file, or a truncated one")
    if any(magic.startswith(head) for magic in (NPY_MAGIC, *ZIP_MAGICS)):
        raise DataError(f"{path} is truncated: it ends inside its header")
    raise DataError(f"{path} is not a .npy or .npz file{_guess(head)}")


def _guess(head: bytes) -> str:
    for magic, kind, advice in _LOOKALIKES:
        if head.startswith(magic):
            return f": it looks like {kind}. {advice}"
    if not _is_text(head):
        return ". Write it with numpy.save."
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return ": it looks like a web page. Did a download fail?"
    return f": it looks like {'CSV text' if b',' in head else 'text'}. {_CONVERT}"


def _is_text(head: bytes) -> bool:
    try:
        # Incremental, because the head may end inside a character.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError:
        return False
    return "".join(text.split()).isprintable()
